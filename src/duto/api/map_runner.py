"""Running, for a map, the filters that no live runner serves."""

import atexit
import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress

from duto.control.catalog import live_runners
from duto.control.locator import Locator
from duto.errors import BrokerUnavailable, DutoError, UsageError
from duto.model.plan import Plan, RunOptions
from duto.model.text import did_you_mean, listed
from duto.runner.background import BackgroundRun
from duto.system import clock, resources

log = logging.getLogger("duto")

LOOK_SECONDS = 1.0
MOST_DEATHS = 3
MOST_FIRST_WORKERS = 8
"""Nothing is known yet of the memory that each takes. The allocator adds any more."""
LEASE_SECONDS = 5.0
"""Short, since a repeat of a killed map waits for it."""


class MapRunner:
    def __init__(
        self, locator: Locator, plan: Callable[[], Plan], pipe: str, workers: int | None
    ) -> None:
        self._locator = locator
        self._workers = workers
        topology = locator.topology()
        if locator.filters and pipe not in topology.readers:
            raise UsageError(
                f"No filter reads {pipe!r} (they read: {listed(topology.readers)})."
                + did_you_mean(pipe, topology.readers)
            )
        reached = {pipe, *topology.downstream(pipe)}
        self._specs = [spec for spec in topology.readers.values() if spec.pipe in reached]
        self._plan = plan() if reached & locator.filters.keys() else None
        self._runs: dict[BackgroundRun, list[str]] = {}
        """Each with the pipes that it reads."""
        self._deaths = 0
        self._looked_at = -math.inf
        self.slots = max(((spec.batch or 1) * spec.concurrency for spec in self._specs), default=1)
        """The messages that the workers of any one filter can take at once."""
        self.obstacle = ""
        """What the map is waiting for that only a person can mend."""

    def serve_the_unserved(self, inputs: int) -> None:
        """Again and again, since the runners that it relies on may go."""
        if clock.now() - self._looked_at > LOOK_SECONDS:
            for run in [run for run in self._runs if run._has_gone()]:
                self._forget(run)
            with suppress(BrokerUnavailable):
                self._look(inputs)
            self._looked_at = clock.now()

    def stop(self) -> None:
        with ExitStack() as stops:
            for run in self._runs:
                stops.callback(run.stop)

    def abort(self) -> None:
        for run in self._runs:
            run._abort()

    def _forget(self, run: BackgroundRun) -> None:
        """So that another takes its place, if it was killed. Any other end is raised."""
        try:
            run.wait()
        except DutoError as error:
            if not run._has_died:
                raise
            self._deaths += 1
            if self._deaths == MOST_DEATHS:
                raise DutoError(
                    f"The map's runner died {MOST_DEATHS} times. Check that there is enough "
                    "memory, and give the map a name so that a repeat resumes it."
                ) from error
            log.warning("The map's runner died. Another takes over within seconds.")
            del self._runs[run]
        else:
            raise DutoError("The map's runner was stopped.")

    def _look(self, inputs: int) -> None:
        runners = self._locator.call(live_runners)
        workers = {s.pipe: sum(r.workers.get(s.pipe, 0) for r in runners) for s in self._specs}
        for spec in self._specs:
            self.slots = max(self.slots, workers[spec.pipe] * (spec.batch or 1) * spec.concurrency)
        served = set[str]().union(*self._runs.values(), *(runner.workers for runner in runners))
        unserved = [spec for spec in self._specs if spec.pipe not in served]
        runnable = [spec for spec in unserved if spec.pipe in self._locator.filters]
        if runnable and self._plan is not None:
            names = [spec.declared_name for spec in runnable]
            options = RunOptions(False, names, self._workers, LEASE_SECONDS, is_quiet=True)
            at_first = self._workers or min(int(resources.cores()), MOST_FIRST_WORKERS)
            options.first_workers = min(at_first // len(runnable), inputs)
            run = BackgroundRun(self._plan, options)
            self._runs[run] = [spec.pipe for spec in runnable]
            atexit.unregister(run.stop)  # The map decides how it ends.
        paused = self._locator.catalog().paused
        obstacles = [f"{s.name} is paused." for s in self._specs if s.pipe in paused]
        obstacles += [f"No runner serves {s.name}." for s in unserved if s not in runnable]
        self.obstacle = " ".join(obstacles if runners or self._specs else ["No runner is running."])
