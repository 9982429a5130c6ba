"""Naming many messages by a few ranges of their numbers."""

from collections.abc import Iterator


def runs(numbers: list[int]) -> Iterator[tuple[int, int]]:
    """One or more sorted numbers as unbroken ranges, each with its first and last."""
    first = last = numbers[0]
    for number in numbers[1:]:
        if number != last + 1:
            yield first, last
            first = number
        last = number
    yield first, last
