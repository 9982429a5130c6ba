"""Making bundles and history of many plain calls, with no Python for each where bundles came in."""

import struct
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate, compress, groupby

import msgspec

from duto.model.bundle import MAX_BYTES, MAX_MESSAGES, Bundle, pack_sizes
from duto.model.envelope import as_array
from duto.model.history import PlainSteps
from duto.model.records import Claimed, Delivery
from duto.worker.results import PlainCalls


class _Id(msgspec.Struct, array_like=True, gc=False):
    """An envelope's first field. The rest is skipped."""

    id: str


_decode_ids = msgspec.msgpack.Decoder(list[_Id]).decode


def outputs_of(inputs: Claimed, calls: PlainCalls, pipe: str) -> Iterator[Bundle]:
    """Each output has the priority and the key of its input."""
    start = offset = 0
    for priority, items in groupby(inputs, _priority):
        keys: list[str | None] = []
        for item in items:
            if isinstance(item, Bundle):
                keys += item.keys or [None] * len(item)
            else:
                keys.append(item.envelope.key)
        sizes = calls.sizes[start : start + len(keys)].tolist()
        start += len(keys)
        if 0 in sizes:
            keys, sizes = list(compress(keys, sizes)), list(filter(None, sizes))
        ends = list(accumulate(sizes, initial=offset))
        first, offset = 0, ends[-1]
        while first < len(sizes):
            stop = min(first + MAX_MESSAGES, len(sizes), bisect_left(ends, ends[first] + MAX_BYTES))
            own_keys = keys[first:stop]
            yield Bundle(
                pipe,
                pack_sizes(sizes[first:stop]),
                calls.packed[ends[first] : ends[stop]],
                priority,
                own_keys if own_keys.count(None) < len(own_keys) else None,
            )
            first = stop


def steps_of(inputs: Claimed, calls: PlainCalls, pipe: str | None) -> PlainSteps:
    ids: list[str] = []
    sent_at: list[float] = []
    counts: list[int] = []
    for item in inputs:
        if isinstance(item, Bundle):
            ids += [each.id for each in _decode_ids(as_array(len(item), item.packed))]
            sent_at.append(item.sent_at)
            counts.append(len(item))
        else:
            ids.append(item.envelope.id)
            sent_at.append(item.envelope.sent_at)
            counts.append(1)
    took = struct.pack(f">{len(ids)}f", *calls.took)
    gave = bytes(map(bool, calls.sizes)) if pipe and 0 in calls.sizes else None
    return PlainSteps(ids, sent_at, counts, took, pipe, gave)


def _priority(item: Delivery | Bundle) -> int:
    return item.priority if isinstance(item, Bundle) else item.envelope.priority
