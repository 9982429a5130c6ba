"""Claimed messages in their order, single or in bundles, counted as messages."""

from collections import deque
from collections.abc import Iterator

from duto.model.bundle import Bundle, count_of
from duto.model.records import Claimed, Delivery


class Backlog:
    def __init__(self, items: Claimed | None = None) -> None:
        self._items: deque[Delivery | Bundle] = deque(items or ())
        self._count = count_of(items or ())

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Delivery | Bundle]:
        return iter(self._items)

    def add(self, items: Claimed) -> None:
        self._items += items
        self._count += count_of(items)

    def add_first(self, items: Claimed) -> None:
        self._items.extendleft(reversed(items))
        self._count += count_of(items)

    def take(self, most: int | None = None) -> Claimed:
        """The first messages, or all. A bundle is cut where they end."""
        items, wanted = self._items, self._count if most is None else min(most, self._count)
        has_bundles = len(items) < self._count
        self._count -= wanted
        taken: Claimed = []
        while wanted and has_bundles:
            item = items.popleft()
            if isinstance(item, Bundle) and len(item) > wanted:
                items.appendleft(item.slice(wanted))
                item = item.slice(0, wanted)
            taken.append(item)
            wanted -= len(item) if isinstance(item, Bundle) else 1
        return taken + [items.popleft() for _ in range(wanted)]
