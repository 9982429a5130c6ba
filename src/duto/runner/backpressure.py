"""How much work a filter may take on without overfilling its output pipes, or their broker.

Claims follow an estimate of the fan-out, and a claim that proves too large is put back. The bound
on overshoot comes from `startable`, which trusts no estimate.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from duto.model.bundle import Bundle, count_of
from duto.model.envelope import MIB, Outgoing
from duto.model.plan import FilterSpec, Plan
from duto.model.records import Claimed
from duto.model.topology import Topology
from duto.runner.headroom import Growth
from duto.runner.rounds import MAX_CLAIM, RoundBuilder

LEAST_FAN_OUT = 0.01
OVERDRAFT_BYTES = MIB
"""What a filter may add to a full broker once its last outputs are gone. Without it, a broker that
is full of that filter's input could never be emptied."""


class Room(NamedTuple):
    messages: float
    pipe: str | None = None
    """The one whose capacity decides it, if any does."""


class Producer(Protocol):
    held: int

    def expected_outputs(self, pipe: str) -> float: ...
    def reserved_places(self, pipe: str) -> int: ...


class BackPressure:
    """For one filter. `producers` are all the runner's filters, which share the room."""

    def __init__(
        self,
        plan: Plan,
        spec: FilterSpec,
        destination: RoundBuilder,
        is_destination_down: Callable[[], bool],
        producers: Mapping[str, Producer],
    ) -> None:
        self._spec = spec
        self._destination = destination
        self._is_destination_down = is_destination_down
        self._producers = producers
        self._capacities = Topology(plan.filters).guarded_outputs(spec.pipe, plan.pipes)
        self._fan_out: dict[str, float] = {}
        is_one_broker = plan.output_url(spec) == plan.url_of(spec.pipe)
        self._growth = Growth(spec.to, removes_input=is_one_broker)
        self.runners = 1
        destination.watch_outputs(spec.to, self._capacities)

    @property
    def has_capacities(self) -> bool:
        return bool(self._capacities)

    def share_among(self, runners: int) -> None:
        self.runners = max(1, runners)

    def fan_out(self, pipe: str) -> float:
        """Recent outputs per input."""
        return self._fan_out.get(pipe, 1.0 if pipe in self._spec.to else 0.0)

    def observe(
        self, done: Claimed, outputs: list[Outgoing | Bundle], sent: Mapping[str, int]
    ) -> None:
        count = count_of(done)
        for pipe in self._spec.to:
            ratio = sent.get(pipe, 0) / count
            before = self._fan_out.get(pipe, ratio)
            self._fan_out[pipe] = before + (ratio - before) * min(1.0, count / 20)
        if self._spec.to and self._destination.free_bytes < math.inf:
            self._growth.observe(done, outputs)

    def claimable(self, held: int) -> Room:
        forwarding = self._destination.forwarding(self._spec.pipe)
        is_behind = forwarding > MAX_CLAIM or (forwarding and self._is_destination_down())
        if is_behind or self._destination.is_overflowing:
            return Room(0)
        least = Room(max(0, self._affordable() - held))
        for pipe in self._capacities:
            # Messages already claimed will want their part of it.
            wanted = sum(producer.expected_outputs(pipe) for producer in self._producers.values())
            share = self._share(pipe) - wanted
            fan_out = max(self.fan_out(pipe), LEAST_FAN_OUT)
            room = math.ceil(share / fan_out - 1e-6) if share > 0 else 0
            if room < least.messages:
                least = Room(room, pipe)
        return least

    def startable(self, running: int) -> Room:
        """The most to hand a worker at once. While it is not 0, any one call may start."""
        affordable = self._affordable()
        if affordable == math.inf and not self._capacities:
            return Room(math.inf)
        # Outputs that wait for a round are not counted yet.
        if not affordable or self._destination.is_overflowing:
            return Room(0)
        least = Room(max(1, affordable - running))
        for pipe in self._capacities:
            if (share := self._share(pipe)) <= 0:
                return Room(0, pipe)
            reserved = sum(producer.reserved_places(pipe) for producer in self._producers.values())
            room = max(1, int(share) - reserved)
            if room < least.messages:
                least = Room(room, pipe)
        return least

    def _share(self, pipe: str) -> float:
        share = (self._capacities[pipe] - self._destination.load(pipe)) / self.runners
        # Batches in calls take no room, or this would limit how many can be written at once.
        return share + self._producers[pipe].held if self._spec.seals else share

    def _affordable(self) -> float:
        """How many inputs the broker has the space to take the outputs of."""
        free, growth = self._destination.free_bytes, self._growth
        if free == math.inf or not self._spec.to:
            return math.inf
        if not growth.is_known:
            return math.inf if free > 0 else 1
        if not (each := growth.bytes_each):
            return math.inf
        if free <= 0:
            has_outputs_left = any(self._destination.load(pipe) > 0 for pipe in growth.main_pipes)
            free = 0 if has_outputs_left else OVERDRAFT_BYTES
        return math.ceil(free / each / self.runners)
