"""How much work a filter may take on without overfilling its output pipes, or their broker.

Claims follow an estimate of the fan-out, and a claim that proves too large is put back. The bound
on overshoot comes from `startable`, which trusts no estimate.
"""

import math
from collections.abc import Mapping

from duto.model.envelope import MIB
from duto.model.plan import Plan
from duto.model.topology import Topology
from duto.runner.scheduler import FilterScheduler, Room

LEAST_FAN_OUT = 0.01
OVERDRAFT_BYTES = MIB
"""What a filter may add to a full broker once its last outputs are gone. Without it, a broker that
is full of that filter's input could never be emptied."""


class BackPressure:
    def __init__(self, plan: Plan, schedulers: Mapping[str, FilterScheduler]) -> None:
        topology = Topology(plan.filters)
        self.guards = topology.guarded_outputs(plan.pipes)
        self.runners: dict[str, int] = {}
        """How many live runners serve each filter, by its pipe. They share the room."""
        self._schedulers = schedulers
        self._feeders = {pipe: topology.feeders(pipe) for pipe in plan.pipes}

    def claimable(self, scheduler: FilterScheduler) -> Room:
        least = Room(max(0, self._affordable(scheduler) - scheduler.held))
        for pipe in self.guards[scheduler.spec.pipe]:
            # Messages already claimed will want their part of it.
            wanted = sum(local.held * local.recorder.fan_out[pipe] for local in self._local(pipe))
            share = self._share(scheduler, pipe) - wanted
            fan_out = max(scheduler.recorder.fan_out[pipe], LEAST_FAN_OUT)
            room = math.ceil(share / fan_out - 1e-6) if share > 0 else 0
            if room < least.messages:
                least = Room(room, pipe)
        return least

    def startable(self, scheduler: FilterScheduler) -> Room:
        """The most to hand a worker at once. While it is not 0, any one call may start."""
        affordable, guards = self._affordable(scheduler), self.guards[scheduler.spec.pipe]
        if affordable == math.inf and not guards:
            return Room(math.inf)
        # Outputs that wait for a round are not counted yet.
        if not affordable or scheduler.recorder.destination.overflow:
            return Room(0)
        least = Room(max(1, affordable - scheduler.running))
        for pipe in guards:
            if (share := self._share(scheduler, pipe)) <= 0:
                return Room(0, pipe)
            # Each message under way keeps one place.
            room = max(1, int(share) - sum(local.running for local in self._local(pipe)))
            if room < least.messages:
                least = Room(room, pipe)
        return least

    def _share(self, scheduler: FilterScheduler, pipe: str) -> float:
        return scheduler.recorder.destination.room(pipe) / self.runners.get(scheduler.spec.pipe, 1)

    def _local(self, pipe: str) -> list[FilterScheduler]:
        return [self._schedulers[f.pipe] for f in self._feeders[pipe] if f.pipe in self._schedulers]

    def _affordable(self, scheduler: FilterScheduler) -> float:
        """How many inputs the broker has the space to take the outputs of."""
        committer, growth = scheduler.recorder.destination, scheduler.recorder.growth
        free = committer.headroom.free
        if free == math.inf or not scheduler.spec.to:
            return math.inf
        if not growth.is_known:
            return math.inf if free > 0 else 1
        if not (each := growth.bytes_each):
            return math.inf
        if free <= 0:
            free = (
                0
                if any(committer.load(pipe) > 0 for pipe in growth.main_pipes)
                else OVERDRAFT_BYTES
            )
        return math.ceil(free / each / self.runners.get(scheduler.spec.pipe, 1))
