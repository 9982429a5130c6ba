"""The dashboard's URLs."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from duto.dashboard import metrics
from duto.dashboard.source import Source
from duto.errors import DutoError, UsageError

T = TypeVar("T")

MAX_REQUEST_BYTES = 1024 * 1024
_STATIC = Path(__file__).with_name("static")
# Not from `mimetypes`: a Windows registry may call .js plain text, which browsers refuse to run.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


class _DeadAction(Struct, forbid_unknown_fields=True):
    action: Literal["retry", "delete"]
    pipe: str
    ids: list[str] | None = None
    kind: str | None = None
    all: bool = False


class _Pause(Struct):
    filter: str
    paused: bool


class _Scale(Struct):
    filter: str
    workers: int | None


def application(source: Source) -> Starlette:
    async def health(_: Request) -> Response:
        try:
            await source.check_health()
        except DutoError:
            return PlainTextResponse("The broker does not answer.\n", 503)
        return PlainTextResponse("ok\n")

    async def measure(_: Request) -> Response:
        return Response(metrics.render(await source.overview()), media_type=metrics.CONTENT_TYPE)

    async def what_if(request: Request) -> object:
        return await source.what_if(await _read(request, dict[str, int]))

    async def settle_dead(request: Request) -> object:
        asked = await _read(request, _DeadAction)
        if (asked.ids is not None) + (asked.kind is not None) + asked.all != 1:
            raise UsageError("Give one of ids, kind and all.")
        return {"count": await source.settle_dead(asked.action, asked.pipe, asked.ids, asked.kind)}

    async def pause(request: Request) -> None:
        asked = await _read(request, _Pause)
        await source.set_paused(asked.filter, asked.paused)

    async def scale(request: Request) -> None:
        asked = await _read(request, _Scale)
        await source.set_scale(asked.filter, asked.workers)

    routes = [
        Route("/healthz", health),
        Route("/metrics", measure),
        _api("GET", "overview", lambda _: source.overview()),
        _api("GET", "series", lambda _: source.series()),
        _api("GET", "trace", lambda r: source.trace(_given(r, "id"))),
        _api("GET", "dead", lambda r: source.dead_letters(_given(r, "pipe"))),
        _api("GET", "letter", lambda r: source.dead_letter(_given(r, "pipe"), _given(r, "id"))),
        _api("POST", "what-if", what_if),
        _api("POST", "dead", settle_dead),
        _api("POST", "pause", pause),
        _api("POST", "scale", scale),
        _file("/", _STATIC / "index.html"),
        *(_file(f"/static/{p.name}", p) for p in _STATIC.iterdir() if p.suffix in _TYPES),
    ]
    return Starlette(routes=routes, exception_handlers={DutoError: _explain})


def _api(method: str, name: str, answer: Callable[[Request], Awaitable[object]]) -> Route:
    async def endpoint(request: Request) -> Response:
        return Response(msgspec.json.encode(await answer(request)), media_type="application/json")

    return Route(f"/api/{name}", endpoint, methods=[method])


def _file(url: str, path: Path) -> Route:
    async def endpoint(_: Request) -> Response:
        return Response(path.read_bytes(), media_type=_TYPES[path.suffix])

    return Route(url, endpoint)


def _given(request: Request, name: str) -> str:
    return request.query_params.get(name, "")


async def _read(request: Request, type: type[T]) -> T:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_REQUEST_BYTES:
            raise UsageError("The request is larger than 1 MiB. Send fewer ids at a time.")
    try:
        return msgspec.json.decode(body, type=type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"The request cannot be read: {error}.") from None


async def _explain(request: Request, error: Exception) -> Response:
    # These take no input, so even a `UsageError`, such as a missing store, is the broker's.
    takes_input = request.url.path not in ("/metrics", "/api/overview")
    status = 400 if takes_input and isinstance(error, UsageError) else 503
    return PlainTextResponse(str(error).encode(errors="backslashreplace"), status)
