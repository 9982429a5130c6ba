"""`duto send`."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated

import msgspec
import typer
from typer import Option

from duto.api.sending import CHUNK_MESSAGES, Sender
from duto.cli.options import PipeName, Url, connect
from duto.cli.records import prepare, say_sent
from duto.cli.terminal import emit, say
from duto.codecs import Raw
from duto.codecs.files import FileFormat, Source
from duto.codecs.files.formats import format_of, name_of
from duto.control.locator import Locator
from duto.errors import UsageError
from duto.model.checks import check_pipe_name
from duto.model.envelope import JSON, Outgoing
from duto.model.message import Message
from duto.model.text import did_you_mean
from duto.telemetry.progress import progress

OPEN_INPUT_SECONDS = 1.5


def send(
    pipe: PipeName,
    bodies: Annotated[list[str] | None, typer.Argument(metavar="[BODY]...")] = None,
    as_json: Annotated[bool, Option("--json", help="Each BODY is JSON, not text.")] = False,
    file: Annotated[
        str | None, Option(metavar="F", help="Send a file's rows or lines; - is standard input.")
    ] = None,
    follow: Annotated[
        bool, Option("--follow", help="Send the file's records as they arrive, until Ctrl-C.")
    ] = False,
    file_format: Annotated[FileFormat | None, Option(help="Default: by the file's name.")] = None,
    encoding: Annotated[str, Option(help="The file's encoding.")] = "utf-8",
    dedupe_by: Annotated[
        str | None, Option(metavar="FIELD", help="Use this field of each row as its --dedupe.")
    ] = None,
    key: Annotated[str | None, Option(help="For ordered filters.")] = None,
    priority: Annotated[int | None, Option(help="0 to 7; higher goes first. Default: 3.")] = None,
    delay: Annotated[float | None, Option(metavar="SECONDS", help="Hold it this long.")] = None,
    ttl: Annotated[float | None, Option(metavar="SECONDS", help="Expire it after this.")] = None,
    dedupe: Annotated[str | None, Option(help="Drop repeats of this key for 24 hours.")] = None,
    cost: Annotated[float | None, Option(help="What it counts against a rate. Default: 1.")] = None,
    debounce: Annotated[
        float | None, Option(metavar="SECONDS", help="Wait, replacing the last of its --key.")
    ] = None,
    headers: Annotated[
        list[str] | None, Option("--header", "--headers", metavar="NAME=VALUE", help="Repeatable.")
    ] = None,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Give up on a full pipe after this.")
    ] = None,
    url: Url = None,
) -> None:
    """Send each BODY and print its id, or send a file."""
    check_pipe_name(pipe)
    if follow and file is None:
        raise UsageError("--follow needs --file F, or --file - for standard input.")
    if (file is None) == (not bodies):
        raise UsageError("Give either BODY arguments or --file (- reads standard input).")
    if file is None and (file_format or dedupe_by):
        raise UsageError("--file-format and --dedupe-by need --file.")
    if dedupe is not None and dedupe_by is not None:
        raise UsageError("Give --dedupe or --dedupe-by, not both.")
    settings = Message(
        None,
        key=key,
        priority=priority,
        delay=delay,
        ttl=ttl,
        dedupe=dedupe,
        cost=cost,
        debounce=debounce,
        headers=dict(map(_header, headers or ())),
    )
    locator = connect(url, create=True)
    if file is None:
        values = [json_body(body) if as_json else body for body in bodies or ()]
        sender = Sender(locator, pipe, timeout)
        for message in [sender.prepare(value, settings) for value in values]:
            sender.store([message])
            emit(sender.last_id)
    else:
        if as_json and file_format is None and not file.lower().endswith((".json", ".csv", ".tsv")):
            file_format = FileFormat.jsonl
        if follow:
            from duto.cli.send_follow import send_following

            _warn_if_unknown(locator, pipe)
            options = file_format, encoding, settings, dedupe_by
            send_following(locator, pipe, timeout, file, *options)
            return
        with ExitStack() as opened:
            with _explaining_wait(file, file_format or format_of(file)):
                source = opened.enter_context(Source(file, file_format, encoding))
            _send_file(source, Sender(locator, pipe, timeout), settings, dedupe_by)
    _warn_if_unknown(locator, pipe)


def _header(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not (name and separator):
        raise UsageError(f"--header takes NAME=VALUE, not {text!r:.100}.")
    return name, value


def json_body(text: str) -> Raw:
    try:
        return Raw(msgspec.json.format(text.encode(), indent=-1), JSON)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UsageError(
            f"{text!r:.100} is not JSON ({error}). Correct it, or leave out --json to send text."
        ) from None


@contextmanager
def _explaining_wait(file: str, file_format: FileFormat) -> Iterator[None]:
    notice = f"{name_of(file)} is still open, and nothing is sent until it ends."
    if file_format not in (FileFormat.json, FileFormat.raw):
        notice += " Add --follow to send each record as it arrives."
    timer = threading.Timer(OPEN_INPUT_SECONDS, say, [notice])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _send_file(
    source: Source, sender: Sender, settings: Message[None], dedupe_by: str | None
) -> None:
    total = _check(_messages(source, sender, settings, dedupe_by))
    for notice in source.skipped:
        say(notice)
    if settings.dedupe is not None and total > 1:
        raise UsageError("--dedupe would drop every message but the first. Use --dedupe-by FIELD.")

    def with_progress() -> Iterator[Outgoing]:
        for count, message in enumerate(_messages(source, sender, settings, dedupe_by)):
            if not count % 100:
                advance(sender.sent, total, "")
            yield message

    try:
        with progress("Sending") as advance:
            sender.stream(with_progress())
    except KeyboardInterrupt:
        say(f"Interrupted after {sender.sent:,} of {total:,}.")
        raise
    say_sent(sender)


def _check(messages: Iterator[Outgoing]) -> int:
    total = 0
    with progress("Checking") as advance:
        for total, _ in enumerate(messages, 1):
            if not total % CHUNK_MESSAGES:
                advance(total, None, "")
    return total


def _messages(
    source: Source, sender: Sender, settings: Message[None], dedupe_by: str | None
) -> Iterator[Outgoing]:
    shared = None if settings == Message(None) else settings
    return (prepare(record, sender, shared, dedupe_by) for record in source)


def _warn_if_unknown(locator: Locator, pipe: str) -> None:
    specs = locator.catalog().topology.readers.values()
    known = {touched for spec in specs for touched in (spec.pipe, *spec.to)}
    if known and pipe not in known:
        say(
            f"Warning: no known filter reads or writes {pipe!r}."
            + did_you_mean(pipe, known, cutoff=0)
        )
