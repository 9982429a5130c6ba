"""Deciding when a `--drain` is over."""

import math
from collections.abc import Mapping

from duto.errors import DutoError
from duto.model.plan import Plan
from duto.model.records import Depth
from duto.model.topology import Topology

STUCK_SECONDS = 3.0
"""Another program may be emptying a full pipe, so it gets this long to show it."""


class Drain:
    def __init__(self, plan: Plan, own: set[str], *, has_snapshots: bool) -> None:
        self._topology = Topology(plan.filters)
        self._pipes = plan.pipes
        self._own = own
        self._upstream = {pipe for mine in own for pipe in self._topology.upstream(mine)}
        # A message can slip between two counts that are not one snapshot.
        self._looks_needed = 1 if has_snapshots else 3
        self._quiet_looks = 0
        self._stuck_since = math.inf
        self._last_seen: Mapping[str, Depth] = {}

    def is_over(
        self, depths: Mapping[str, Depth], served: set[str], paused: set[str], now: float
    ) -> bool:
        """Raises `DutoError` if the work that is left can never be done."""
        served = served | self._own
        with_work = [pipe for pipe in self._own | (self._upstream & served) if depths[pipe].work]
        self._quiet_looks = 0 if with_work else self._quiet_looks + 1
        reasons = [self._why_stuck(pipe, depths, served, paused) for pipe in sorted(with_work)]
        if not reasons or not all(reasons) or depths != self._last_seen:
            self._stuck_since = now
        elif now - self._stuck_since > STUCK_SECONDS:
            raise DutoError(
                "The drain cannot finish. " + " ".join(dict.fromkeys(map(str, reasons)))
            )
        self._last_seen = depths
        return self._quiet_looks >= self._looks_needed

    def has_all(self, pipe: str, depths: Mapping[str, Depth], served: set[str]) -> bool:
        """Whether all that will come into a pipe has been claimed from it."""
        upstream = self._topology.upstream(pipe) & (served | self._own) - {pipe}
        depth = depths[pipe]
        return depth.work == depth.in_flight and not any(depths[each].work for each in upstream)

    def _why_stuck(
        self, pipe: str, depths: Mapping[str, Depth], served: set[str], paused: set[str]
    ) -> str | None:
        name = self._topology.readers[pipe].name
        if depths[pipe].in_flight:
            return None
        if pipe in paused:
            return f"{name} is paused: run `duto resume {name}`."
        for output, capacity in self._topology.guarded_outputs(pipe, self._pipes).items():
            if depths[output].load < capacity:
                continue
            blocked = f"{name} is blocked, as {output!r} is full (capacity {capacity:,})"
            if output not in served:
                return f"{blocked} and nothing reads it: `duto receive {output}`, or raise that."
            if not depths[output].work:
                return f"{blocked} of messages behind dead letters: `duto dead list {output}`."
            if reason := self._why_stuck(output, depths, served, paused):
                return reason
        return None
