"""`duto map`."""

from collections.abc import Iterator
from contextlib import closing
from typing import Annotated

import msgspec
from typer import Exit, Option

from duto.api.mapping import MapOptions, Mapper
from duto.cli.apps import App, load
from duto.cli.bodies import Shown, shown
from duto.cli.options import HAS_DEAD_LETTERS, PipeName, Url
from duto.cli.terminal import emit, say
from duto.codecs import Raw
from duto.codecs.files import FileFormat, Source
from duto.errors import JobFailed
from duto.model.envelope import TEXT, Envelope
from duto.model.text import counted, one_line


def map(
    target: App,
    pipe: PipeName,
    file: Annotated[str, Option(metavar="F", help="Rows or lines; - is standard input.")],
    reply: Annotated[str, Option(metavar="PIPE", help="Where the results arrive.")],
    name: Annotated[
        str | None, Option(help="A repeat with this name redoes no finished input.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print each result as JSON.")] = False,
    workers: Annotated[int | None, Option(metavar="N", help="The budget of processes.")] = None,
    file_format: Annotated[FileFormat | None, Option(help="Default: by the file's name.")] = None,
    encoding: Annotated[str, Option(help="The file's encoding.")] = "utf-8",
    url: Url = None,
) -> None:
    """Pass a file's records through a pipeline, and print a result a line, in order.

    Exits 3 if any failed.
    """
    app, plan = load(target, url, "text")
    options = MapOptions(reply, many=True, errors="return", workers=workers, name=name)
    failures = 0
    with Source(file, file_format, encoding) as source:
        mapper = Mapper(app._locator, lambda: plan, pipe, _Bodies(source), options)
        location = app._locator.locate(reply)

        def read(envelope: Envelope) -> Shown:
            return shown(location.with_body(envelope), location.options.format)

        with closing(mapper.results(read)) as results:
            for number, result in enumerate(results, 1):
                if isinstance(result, JobFailed):
                    failures += 1
                    say(f"Record {number:,} failed: {one_line(result.error)}")
                    emit(msgspec.json.encode({"error": result.error}) if as_json else "")
                else:
                    emit(_line(result, as_json))
    if failures:
        say(f"{counted(failures, 'record')} failed. `duto status` shows the dead letters.")
        raise Exit(HAS_DEAD_LETTERS)


class _Bodies:
    """It reads the file once beforehand, so that a fault in it comes before any work."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._count = sum(1 for _ in source)
        for notice in source.skipped:
            say(notice)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Raw]:
        return (Raw(record.body, record.content_type, record.hint) for record in self._source)


def _line(replies: list[Shown], as_json: bool) -> bytes:
    """Text that is not one line is shown as JSON, and several replies as a list."""
    if not replies:
        return b"null" if as_json else b""
    first = replies[0]
    if len(replies) > 1:
        return msgspec.json.encode([reply.as_json for reply in replies])
    if as_json or first.kind != TEXT or b"\n" in first.data or b"\r" in first.data:
        return msgspec.json.encode(first.as_json)
    return first.data
