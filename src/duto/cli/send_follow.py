"""`duto send --follow`."""

from collections.abc import Iterator
from dataclasses import replace

from duto.api.sending import Sender
from duto.brokers import traits_of
from duto.cli.records import prepare, say_sent
from duto.cli.terminal import say
from duto.codecs.files import FileFormat
from duto.codecs.files.following import Follower
from duto.control.locator import Locator
from duto.errors import BrokerUnavailable, UsageError
from duto.model.envelope import Outgoing
from duto.model.message import Message
from duto.model.text import counted
from duto.system.exiting import exit_now
from duto.system.signals import stopping_by

RETRY_SECONDS = 1.0


class _LastingSender(Sender):
    """It outwaits an outage, since a stream cannot be read again."""

    is_stopped = False
    _is_cut_off = _has_said_why = False

    def offer(self, messages: list[Outgoing]) -> float:
        try:
            pause = super().offer(messages)
        except BrokerUnavailable as error:
            if not self._is_cut_off:
                self._is_cut_off = True
                say(f"{error} Trying again.")
            pause = RETRY_SECONDS
        else:
            if self._is_cut_off:
                self._is_cut_off = False
                say("The broker answers again.")
        if pause and self.is_stopped and not self._has_said_why:
            self._has_said_why = True
            why = "the broker" if self._is_cut_off else "room in the pipe"
            say(f"Stopping: what was read waits for {why}. Signal again to give it up.")
        return pause

    def stop(self) -> None:
        """For a signal handler."""
        if self.is_stopped:
            say(f"duto: Gave up what was read and not stored. Sent before this: {self.sent}.")
            exit_now(1)
        self.is_stopped = True


def send_following(
    locator: Locator,
    pipe: str,
    timeout: float | None,
    file: str,
    file_format: FileFormat | None,
    encoding: str,
    settings: Message[None],
    dedupe_by: str | None,
) -> None:
    sender = _LastingSender(locator, pipe, timeout)
    follower = Follower(file, file_format, encoding, say, lambda: sender.is_stopped)
    # These would otherwise be blamed on every record in turn.
    if settings.dedupe is not None:
        raise UsageError("--dedupe would drop every message but the first. Use --dedupe-by FIELD.")
    if dedupe_by and follower.format is FileFormat.lines:
        raise UsageError("Lines have no fields for --dedupe-by. Pass --file-format csv or jsonl.")
    traits_of(sender.url).check(replace(settings, dedupe=dedupe_by and "any"), pipe)
    shared = None if settings == Message(None) else settings

    def messages() -> Iterator[Outgoing]:
        for record in follower:
            try:
                yield prepare(record, sender, shared, dedupe_by)
            except UsageError as error:
                follower.reject(error, record.body[:4004].decode(errors="replace"))

    with stopping_by(sender.stop):
        sender.stream(messages())
    say_sent(sender)
    if follower.rejected:
        raise UsageError(f"Left out {counted(follower.rejected, 'bad record')}, as listed above.")
