"""What sources and `collect` filters are called with."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Generic

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T")


@dataclass
class Tick(Generic[T]):
    """One call of a source. A unit test can make its own."""

    _: KW_ONLY
    cursor: T | None = None
    """What the tick before left here. A change is committed together with the outputs."""
    at: datetime = field(default_factory=lambda: datetime.now(UTC))
    """The time for which it was due."""
    _wants_again: bool = field(default=False, init=False, repr=False)

    def again(self) -> None:
        """Have the source called again at once, as soon as its output pipes have room."""
        self._wants_again = True


class Batch(list[T]):
    """The messages of one call of a `collect`. A unit test can make its own."""

    def __init__(self, members: Iterable[T] = (), *, id: str = "", key: str | None = None) -> None:
        super().__init__(members)
        self.id = id
        """The same on every retry, as the members are. It is fit for a file's name."""
        self.key = key
        """The key of its members, if they all have the same."""
