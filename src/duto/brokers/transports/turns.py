"""For a broker that keeps a pipe's delayed messages and retries in a second queue."""


class Turns:
    """Those that are due come first, but not always: retries could then starve new messages."""

    def __init__(self) -> None:
        self._main_is_owed: set[str] = set()

    def order(self, pipe: str, later: str, main: str) -> tuple[str, str]:
        return (main, later) if pipe in self._main_is_owed else (later, main)

    def note(self, pipe: str, *, from_later: bool) -> None:
        """Where the latest message came from."""
        if from_later:
            self._main_is_owed.add(pipe)
        else:
            self._main_is_owed.discard(pipe)
