"""Plain messages that were made together, and travel as one until one needs its own state."""

import struct
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from duto.model.envelope import DEFAULT_PRIORITY, Envelope, Outgoing, pack, unpack, unpack_all

MAX_MESSAGES = 250
MAX_BYTES = 128 * 1024
"""Of a bundle. Cutting one copies it, so it is no larger than saves work."""
MAX_MEMBER_BYTES = 16 * 1024
SMALL_CLAIM_RATIO = 4


class Bundle(Struct, array_like=True, omit_defaults=True, gc=False, tag=1):
    """SQLite keeps this as MessagePack, by position: only ever add fields, at the end.

    Its messages are for one pipe, with one priority and the same groups. Each `is_plain`, and
    has not been tried before.
    """

    pipe: str
    sizes: bytes
    """Two for each message, the high one first."""
    packed: bytes
    """The envelopes, one after another."""
    priority: int = DEFAULT_PRIORITY
    keys: list[str | None] | None = None
    """One for each message, if any has a key."""
    groups: list[tuple[str, str]] | None = None
    """For each group that they are in: its join's pipe, and its id."""
    sent_at: float = 0.0
    """Set by the store. It stands for that of each envelope."""
    first: int = 0
    """Set by the store: the receipt of the first message. The others count on from it."""
    strikes: int = 0

    def __len__(self) -> int:
        return len(self.sizes) // 2

    def envelopes(self) -> list[Envelope]:
        envelopes = unpack_all(len(self), self.packed)
        for envelope in envelopes:
            envelope.sent_at = self.sent_at
        return envelopes

    def first_envelope(self) -> Envelope:
        return unpack(self.packed[: int.from_bytes(self.sizes[:2])])

    def slice(self, start: int, stop: int | None = None) -> "Bundle":
        sizes = struct.unpack(f">{len(self)}H", self.sizes)
        offset, kept = sum(sizes[:start]), sizes[start:stop]
        return replace(
            self,
            sizes=pack_sizes(kept),
            packed=self.packed[offset : offset + sum(kept)],
            keys=self.keys and self.keys[start:stop],
            first=self.first + start,
        )


def count_of(items: Sequence[object]) -> int:
    """The messages in a list of bundles and single ones."""
    return len(items) + sum([len(item) - 1 for item in items if type(item) is Bundle])


def pack_sizes(sizes: Sequence[int]) -> bytes:
    return struct.pack(f">{len(sizes)}H", *sizes)


def is_small_claim(limit: int, count: int) -> bool:
    """Whether a claim of this limit has a bundle of this count cut up all at once."""
    return SMALL_CLAIM_RATIO * limit <= count


def is_plain(output: Outgoing) -> bool:
    envelope = output.envelope
    return not (output.delay or output.keep or output.debounce or envelope.original) and not (
        envelope.ttl or envelope.dedupe or envelope.blob or envelope.cost or envelope.error
    )


class Bundler:
    """Gathers outputs into bundles, and keeps the order of each pipe's."""

    def __init__(self) -> None:
        self._items: list[Outgoing | Bundle | _Open] = []
        self._open: dict[str, _Open] = {}

    def add(self, output: Outgoing | Bundle) -> None:
        if isinstance(output, Bundle):
            if len(output) > 1:
                self._add_whole(output)
                return
            output = Outgoing(output.pipe, output.envelopes()[0])
        envelope = output.envelope
        if (
            len(envelope.body) > MAX_MEMBER_BYTES
            or not is_plain(output)
            or len(packed := pack(envelope)) > MAX_MEMBER_BYTES
        ):
            self._add_whole(output)
            return
        groups = [(m.join, m.group) for m in envelope.groups] if envelope.groups else None
        open = self._open.get(output.pipe)
        if open is None or not open.takes(envelope.priority, groups):
            open = self._open[output.pipe] = _Open(output, groups)
            self._items.append(open)
        open.add(packed, envelope.key)

    def _add_whole(self, item: Outgoing | Bundle) -> None:
        self._open.pop(item.pipe, None)
        self._items.append(item)

    def finish(self) -> list[Outgoing | Bundle]:
        return [item.close() if isinstance(item, _Open) else item for item in self._items]


class _Open:
    def __init__(self, first: Outgoing, groups: list[tuple[str, str]] | None) -> None:
        self._first = first
        self._groups = groups
        self._packed = bytearray()
        self._sizes: list[int] = []
        self._keys: list[str | None] = []

    def takes(self, priority: int, groups: list[tuple[str, str]] | None) -> bool:
        has_room = len(self._sizes) < MAX_MESSAGES and len(self._packed) < MAX_BYTES
        return has_room and priority == self._first.envelope.priority and groups == self._groups

    def add(self, packed: bytes, key: str | None) -> None:
        self._packed += packed
        self._sizes.append(len(packed))
        self._keys.append(key)

    def close(self) -> Outgoing | Bundle:
        if len(self._sizes) == 1:
            return self._first
        packed, self._packed = bytes(self._packed), bytearray()
        keys = self._keys if self._keys.count(None) < len(self._keys) else None
        priority = self._first.envelope.priority
        return Bundle(
            self._first.pipe, pack_sizes(self._sizes), packed, priority, keys, self._groups
        )


def bundled(outputs: Iterable[Outgoing | Bundle]) -> list[Outgoing | Bundle]:
    """No bundle that this gives has just one message, which is what a store needs."""
    bundler = Bundler()
    for output in outputs:
        bundler.add(output)
    return bundler.finish()


def one_by_one(outputs: Iterable[Outgoing | Bundle]) -> Iterator[Outgoing]:
    for item in outputs:
        if isinstance(item, Bundle):
            yield from (Outgoing(item.pipe, envelope) for envelope in item.envelopes())
        else:
            yield item
