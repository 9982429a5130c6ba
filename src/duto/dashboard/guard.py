"""Who may ask, and what a browser may do with the answer."""

import base64
import hmac
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from duto.dashboard.address import TOKEN_VARIABLE, is_loopback
from duto.dashboard.files import SIGN_IN, SIGN_IN_NEEDS, inline_script_hash

_HEADERS = {
    "content-security-policy": (
        f"default-src 'none'; script-src 'self' '{inline_script_hash()}'; style-src 'self'; "
        "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
    # By this the page tells the dashboard's own words from a proxy's.
    "x-duto": "1",
}


class Guard:
    def __init__(self, app: ASGIApp, host: str, token: str | None) -> None:
        self._app = app
        self._host = host
        self._token = token and token.encode(errors="surrogateescape")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        # A proxy may double a slash. To redirect would need its address, which is unknown here.
        scope["path"] = "/" + scope["path"].strip("/")
        await (self._refusal(scope) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, is_reading = Headers(scope=scope), scope["method"] in ("GET", "HEAD")
        host = headers.get("host", "").lower()
        if not self._may_be_named(host):
            return PlainTextResponse(
                f"Open the dashboard as localhost, or set {TOKEN_VARIABLE} to use any name.", 403
            )
        # The page's own files hold no data, and it needs them to say why the rest is refused.
        is_page = is_reading and (scope["path"] == "/" or scope["path"].startswith("/static/"))
        if not is_page and (reason := self._why_foreign(headers, host)):
            return PlainTextResponse(reason, 403)
        # A health probe has no secret, and learns only whether the broker answers.
        is_open = not self._token or scope["path"] in ("/healthz", *SIGN_IN_NEEDS)
        if not is_open and not hmac.compare_digest(_credential(headers), self._token or b""):
            return _ask_for_token(scope, headers)
        # No form can send this type, and no other site's script without asking first.
        if not is_reading and not headers.get("content-type", "").startswith("application/json"):
            return PlainTextResponse("Send the request as application/json.", 415)
        return None

    def _may_be_named(self, host: str) -> bool:
        # With a token any name will do: a page that rebinds its own name to us does not have it.
        name = re.sub(r":\d+$", "", host)
        return bool(self._token) or name == self._host or is_loopback(name.strip("[]"))

    def _why_foreign(self, headers: Headers, host: str) -> str | None:
        refusal = "The dashboard takes no requests from other sites."
        site, origin = headers.get("sec-fetch-site"), headers.get("origin", "").lower()
        if site not in (None, "none", "same-origin"):
            return refusal
        if "origin" not in headers or origin in (f"http://{host}", f"https://{host}"):
            return None
        # A proxy has changed the host, but the browser itself says that the page is this one.
        if site == "same-origin" and self._may_be_named(origin.partition("://")[2]):
            return None
        return (
            f"{refusal} If you opened it through a proxy, have that pass on the Host header with "
            "its port. In nginx: `proxy_set_header Host $http_host;`. Any name but localhost "
            f"also needs {TOKEN_VARIABLE}."
        )


def _ask_for_token(scope: Scope, headers: Headers) -> Response:
    # Only a Basic challenge brings up the browser's own dialog, which explains nothing.
    quiet = {"www-authenticate": 'Bearer realm="Duto"'}
    is_visit = scope["path"] == "/" and "text/html" in headers.get("accept", "")
    if is_visit and scope["query_string"] != b"basic":
        return HTMLResponse(SIGN_IN.read_bytes(), 401, quiet)
    is_the_page = "x-duto" in headers
    return PlainTextResponse(
        f"Give {TOKEN_VARIABLE} as the password, with any user name, or as a Bearer token.",
        401,
        quiet if is_the_page else {"www-authenticate": 'Basic realm="Duto", charset="UTF-8"'},
    )


def _credential(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode("latin-1")
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""
