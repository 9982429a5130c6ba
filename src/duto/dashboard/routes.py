"""The dashboard's URLs."""

import math
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Struct
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from duto.control.corrections import parse_body
from duto.control.dead import Choice
from duto.dashboard import metrics
from duto.dashboard.files import STATIC, TYPES
from duto.dashboard.source import Source
from duto.errors import DutoError, UsageError

T = TypeVar("T")

MAX_REQUEST_BYTES = 1024 * 1024
MOST_PROFILE_SECONDS = 30


class _DeadAction(Struct, forbid_unknown_fields=True):
    action: Literal["retry", "delete"]
    pipe: str
    ids: list[str] | None = None
    kind: str | None = None
    all: bool = False
    match: str = ""
    died_by: float = math.inf
    most: int | None = None
    """With `died_by`, it keeps the action to the letters that were shown."""


class _Correction(Struct, forbid_unknown_fields=True):
    pipe: str
    id: str
    body: str
    json: bool = False


class _Job(Struct):
    id: str


class _Filter(Struct):
    filter: str


class _Profile(_Filter):
    seconds: Annotated[float, msgspec.Meta(gt=0, le=MOST_PROFILE_SECONDS)] = 5.0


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
        choice = Choice(asked.match, asked.kind, asked.died_by)
        which = choice if asked.ids is None else asked.ids
        most = math.inf if asked.most is None else asked.most
        return {"count": await source.settle_dead(asked.action, asked.pipe, which, most)}

    async def list_dead(request: Request) -> object:
        start = _decode(request.query_params.get("start", "0").encode(), int)
        starts = _decode(request.query_params.get("starts", "{}").encode(), dict[str, int])
        pipe, match = _given(request, "pipe"), _given(request, "match")
        return await source.dead_letters(pipe, match, start, starts)

    async def download(request: Request) -> Response:
        # Never its own type, with which a browser might run it.
        headers = {"content-disposition": "attachment"}
        body = await source.dead_body(*_letter(request))
        return Response(body, headers=headers, media_type="application/octet-stream")

    async def correct(request: Request) -> None:
        asked = await _read(request, _Correction)
        await source.correct_dead(asked.pipe, asked.id, parse_body(asked.body, as_json=asked.json))

    async def cancel(request: Request) -> object:
        return {"count": await source.cancel_job((await _read(request, _Job)).id)}

    async def profile(request: Request) -> object:
        asked = await _read(request, _Profile)
        return await source.profile(asked.filter, asked.seconds)

    async def tick(request: Request) -> object:
        return {"id": await source.request_tick((await _read(request, _Filter)).filter)}

    async def reset(request: Request) -> None:
        await source.reset_cursor((await _read(request, _Filter)).filter)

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
        _api("GET", "fleet", lambda _: source.fleet()),
        _api("GET", "runs", lambda _: source.runs()),
        _api("GET", "jobs", lambda _: source.jobs()),
        _api("GET", "job", lambda r: source.job(_given(r, "id"))),
        _api("GET", "keys", lambda r: source.keys(_given(r, "pipe"))),
        _api("GET", "dead", list_dead),
        _api("GET", "letter", lambda r: source.dead_letter(*_letter(r))),
        Route("/api/body", download),
        _api("POST", "letter", correct),
        _api("POST", "cancel", cancel),
        _api("POST", "profile", profile),
        _api("POST", "tick", tick),
        _api("POST", "reset", reset),
        _api("POST", "what-if", what_if),
        _api("POST", "dead", settle_dead),
        _api("POST", "pause", pause),
        _api("POST", "scale", scale),
        _file("/", STATIC / "index.html"),
        *(
            _file(f"/static/{path.relative_to(STATIC).as_posix()}", path)
            for path in STATIC.rglob("*")
            if path.suffix in TYPES
        ),
    ]
    return Starlette(routes=routes, exception_handlers={DutoError: _explain, 404: _not_found})


def _api(method: str, name: str, answer: Callable[[Request], Awaitable[object]]) -> Route:
    async def endpoint(request: Request) -> Response:
        return Response(msgspec.json.encode(await answer(request)), media_type="application/json")

    return Route(f"/api/{name}", endpoint, methods=[method])


def _file(url: str, path: Path) -> Route:
    async def endpoint(_: Request) -> Response:
        return Response(path.read_bytes(), media_type=TYPES[path.suffix])

    return Route(url, endpoint)


def _given(request: Request, name: str) -> str:
    return request.query_params.get(name, "")


def _letter(request: Request) -> tuple[str, str, str]:
    """Its pipe and id, and the search that listed it."""
    return _given(request, "pipe"), _given(request, "id"), _given(request, "match")


async def _read(request: Request, type: type[T]) -> T:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_REQUEST_BYTES:
            raise UsageError("The request is larger than 1 MiB. Send fewer ids at a time.")
    return _decode(body, type)


def _decode(body: bytes, type: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"The request cannot be read: {error}.") from None


async def _explain(request: Request, error: Exception) -> Response:
    # These take no input, so even a `UsageError`, such as a missing store, is the broker's.
    takes_input = request.url.path not in ("/metrics", "/api/overview")
    status = 400 if takes_input and isinstance(error, UsageError) else 503
    return PlainTextResponse(str(error).encode(errors="backslashreplace"), status)


async def _not_found(request: Request, error: Exception) -> Response:
    return PlainTextResponse(
        "The dashboard has no such page. A proxy that serves it under a sub-path must take that "
        "path off. In nginx, end the address of proxy_pass with a slash.",
        404,
    )
