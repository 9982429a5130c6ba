"""Who may ask, and what a browser may do with the answer."""

import base64
import hmac
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from duto.dashboard.address import TOKEN_VARIABLE, is_loopback

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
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

        await (self._refusal(scope) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, is_reading = Headers(scope=scope), scope["method"] in ("GET", "HEAD")
        host = headers.get("host", "").lower()
        name = re.sub(r":\d+$", "", host)
        # With a token any name will do: a page that rebinds its own name to us does not have it.
        if not self._token and name != self._host and not is_loopback(name.strip("[]")):
            return PlainTextResponse(
                f"Open the dashboard as localhost, or set {TOKEN_VARIABLE} to use any name.", 403
            )
        is_link = is_reading and scope["path"] == "/"
        if not is_link and _is_from_another_site(headers, host):
            return PlainTextResponse("The dashboard takes no requests from other sites.", 403)
        # A health probe has no secret, and learns only whether the broker answers.
        is_open = not self._token or scope["path"] == "/healthz"
        if not is_open and not hmac.compare_digest(_credential(headers), self._token or b""):
            return PlainTextResponse(
                f"Give {TOKEN_VARIABLE} as the password, with any user name, or as a Bearer token.",
                401,
                {"www-authenticate": 'Basic realm="Duto", charset="UTF-8"'},
            )
        # No form can send this type, and no other site's script without asking first.
        if not is_reading and not headers.get("content-type", "").startswith("application/json"):
            return PlainTextResponse("Send the request as application/json.", 415)
        return None


def _is_from_another_site(headers: Headers, host: str) -> bool:
    origin = headers.get("origin")
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        return True
    return headers.get("sec-fetch-site", "none") not in ("none", "same-origin")


def _credential(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode("latin-1")
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""
