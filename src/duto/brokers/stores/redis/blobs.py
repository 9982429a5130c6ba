"""Binary values on their way to and from the script. See lua/blobs.lua for the other end."""

from collections.abc import Iterable

from duto.model.envelope import MIB


def to_pieces(values: list[bytes]) -> list[bytes]:
    """Join small values, as each argument costs. Large ones stay apart, as each has a limit."""
    if sum(map(len, values)) <= MIB:
        return [b"".join(values)]
    pieces, first, size = [], 0, 0
    for index, value in enumerate(values):
        if size and size + len(value) > MIB:
            pieces.append(b"".join(values[first:index]))
            first, size = index, 0
        size += len(value)
    return [*pieces, b"".join(values[first:])]


def to_named(pieces: list[bytes], sizes: Iterable[tuple[str, int]]) -> dict[str, bytes]:
    joined, start, values = b"".join(pieces), 0, {}
    for name, size in sizes:
        values[name] = joined[start : start + size]
        start += size
    return values
