"""Answering `duto profile`, for one filter."""

from collections.abc import Mapping

from duto.model.envelope import new_id, pack
from duto.model.profiles import ANSWER_PREFIX, MOST_STACKS, Stack, merged
from duto.model.records import Write

KEEP_SECONDS = 120
LAST_REPORT_SECONDS = 0.3
"""How long after the end a worker's last samples may take to arrive."""


class Profiles:
    def __init__(self) -> None:
        self.until = 0.0
        """For how long workers are to sample."""
        self._open: dict[str, tuple[float, list[Stack]]] = {}
        self._begun: set[str] = set()

    @property
    def are_open(self) -> bool:
        return bool(self._open)

    def follow(self, requests: Mapping[str, float], now: float) -> list[Write]:
        """`requests` are seconds, by id. Gives the answers to those that have ended."""
        for id in requests.keys() - self._begun:
            self._open[id] = now + requests[id], []
            self.until = max(self.until, now + requests[id])
        self._begun = {*requests, *self._open}
        ended = [id for id, (end, _) in self._open.items() if now > end + LAST_REPORT_SECONDS]
        return [
            Write(f"{ANSWER_PREFIX}{id}/{new_id()}", pack(self._open.pop(id)[1]), keep=KEEP_SECONDS)
            for id in ended
        ]

    def add(self, stacks: list[Stack]) -> None:
        for _, so_far in self._open.values():
            so_far[:] = merged([*so_far, *stacks])[:MOST_STACKS]
