"""How many messages a filter may claim without overfilling its output pipes."""

import math
from collections.abc import Mapping

from duto.plan import Plan
from duto.runner.station import Station
from duto.topology import Topology

LEAST_FAN_OUT = 0.01


class BackPressure:
    def __init__(self, plan: Plan, stations: Mapping[str, Station]) -> None:
        topology = Topology(plan.filters)
        self.guards = topology.guarded_outputs(plan.pipes)
        self.runners: dict[str, int] = {}
        """How many live runners serve each filter, by its pipe. They share the room."""
        self._stations = stations
        self._feeders = {pipe: topology.feeders(pipe) for pipe in plan.pipes}

    def room(self, station: Station) -> tuple[float, str | None]:
        """The most to claim, and the pipe that decides it."""
        least: tuple[float, str | None] = (math.inf, None)
        for pipe in self.guards[station.spec.pipe]:
            share = station.ledger.destination.room(pipe) / self.runners.get(station.spec.pipe, 1)
            # Messages already claimed will want their part of it.
            for feeder in self._feeders[pipe]:
                if (local := self._stations.get(feeder.pipe)) is not None:
                    share -= local.held * local.ledger.fan_out[pipe]
            fan_out = max(station.ledger.fan_out[pipe], LEAST_FAN_OUT)
            room = math.ceil(share / fan_out - 1e-6) if share > 0 else 0
            if room < least[0]:
                least = (room, pipe)
        return least
