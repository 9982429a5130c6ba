"""What `duto send --file` does with a record, whether or not it follows the file."""

from dataclasses import replace

from duto.api.sending import Sender
from duto.cli.terminal import say
from duto.codecs import Raw
from duto.codecs.files import Record, field_of
from duto.errors import UsageError
from duto.model.envelope import Outgoing
from duto.model.message import Message
from duto.model.text import counted


def prepare(
    record: Record, sender: Sender, settings: Message[None] | None, dedupe_by: str | None
) -> Outgoing:
    dedupe = dedupe_by and field_of(record, dedupe_by)
    try:
        own = replace(settings or Message(None), dedupe=dedupe) if dedupe else settings
        return sender.prepare(Raw(record.body, record.content_type, record.hint), own)
    except UsageError as error:
        raise UsageError(f"Line {record.line}: {error}") from None


def say_sent(sender: Sender) -> None:
    repeats = f" Left out {counted(sender.duplicates, 'duplicate')}." if sender.duplicates else ""
    say(f"Sent {counted(sender.sent - sender.duplicates, 'message')}.{repeats}")
