"""Naming many messages by a few ranges of their numbers."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from duto.model.bundle import Bundle
from duto.model.records import Delivery

Range = tuple[int, int]
"""The first number and the last."""


def runs(numbers: list[int]) -> Iterator[Range]:
    """Numbers as unbroken ranges, in the same order."""
    if not numbers:
        return
    first = last = numbers[0]
    for number in numbers[1:]:
        if number != last + 1:
            yield first, last
            first = number
        last = number
    yield first, last


def ranges_of(claimed: Iterable[Delivery | Bundle]) -> list[Range]:
    """For a store whose receipts are numbers."""
    singles, ranges = [], []
    for item in claimed:
        if isinstance(item, Bundle):
            ranges.append((item.first, item.first + len(item) - 1))
        else:
            singles.append(int(item.receipt))
    return [*ranges, *runs(sorted(singles))]


def ranges_in_order(claimed: Iterable[Delivery | Bundle]) -> list[Range]:
    ranges: list[Range] = []
    for kind, run in groupby(claimed, type):
        items: list[Any] = list(run)
        ranges += ranges_of(items) if kind is Bundle else runs([each.receipt for each in items])
    return ranges
