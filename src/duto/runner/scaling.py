"""Sampling the runner each second, and setting its workers by the allocator or the operator."""

import logging
import math
import socket
import time
from collections import deque
from collections.abc import Mapping

from duto.constraint.allocator import Allocator
from duto.constraint.samples import JOURNAL, Sample
from duto.model.envelope import MIB, new_id, pack
from duto.model.plan import Plan
from duto.model.records import Entry
from duto.runner.committer import Committer
from duto.runner.scheduler import FilterScheduler
from duto.system import clock, resources

log = logging.getLogger("duto")

SAMPLE_SECONDS = 1.0
KEEP_SECONDS = 3600
KEEP_BYTES = 16 * MIB
IDLE_SAMPLES_KEPT = 3
"""Enough to show that the input ran out. After that an idle runner writes nothing."""


def default_budget() -> int:
    """Room for filters that wait. Those that compute never grow past what the cores can use."""
    return max(16, 4 * math.ceil(resources.cores()))


class Scaling:
    def __init__(
        self,
        plan: Plan,
        schedulers: Mapping[str, FilterScheduler],
        home: Committer,
        budget: int | None,
    ) -> None:
        self.id = new_id()
        self.samples: deque[Sample] = deque(maxlen=60)
        self._schedulers = schedulers
        self._home = home
        self._budget = budget or default_budget()
        self._allocator = Allocator(plan, [s.spec for s in schedulers.values()], self._budget)
        self._scaled: Mapping[str, int] = {}
        self._idle_samples = 0
        self.begin()

    def begin(self) -> None:
        self._since = clock.now()
        self._idle_cpu = resources.idle_cpu_seconds()
        self._own_cpu = time.process_time()

    def obey(self, scaled: Mapping[str, int], paused: set[str]) -> None:
        """Follow `duto scale`, `pause` and `resume`."""
        for pipe, scheduler in self._schedulers.items():
            spec = scheduler.spec
            if scheduler.is_paused != (pipe in paused):
                scheduler.is_paused = pipe in paused
                log.info("%s is %s.", spec.name, "paused" if scheduler.is_paused else "resumed")
            if pipe in scaled:
                self._apply({pipe: scaled[pipe]}, "set by `duto scale`")
            elif pipe in self._scaled:
                allowed = min(max(scheduler.pool.target, spec.least_workers), spec.most_workers)
                self._apply({pipe: allowed}, "`duto scale` was lifted")
        self._scaled = scaled

    def step(self, now: float, *, last: bool = False) -> None:
        if now - self._since < (0.001 if last else SAMPLE_SECONDS * 0.95):
            return
        sample = self._sample(now)
        workers = {pipe: scheduler.pool.target for pipe, scheduler in self._schedulers.items()}
        decision = self._allocator.decide(sample, workers, self._scaled)
        self._idle_samples = self._idle_samples + 1 if sample.is_idle else 0
        if self._idle_samples <= IDLE_SAMPLES_KEPT:
            self.samples.append(sample)
            self._home.next.entries.append(Entry(JOURNAL, pack(sample), KEEP_SECONDS, KEEP_BYTES))
        if decision is None or last:
            return
        if decision.workers:
            self._apply(decision.workers, decision.reason)
        else:
            log.info("%s.", decision.reason)

    def _sample(self, now: float) -> Sample:
        since, idle_cpu, own_cpu = self._since, self._idle_cpu, self._own_cpu
        self.begin()
        return Sample(
            runner=self.id,
            host=socket.gethostname(),
            at=self._home.now,
            seconds=now - since,
            budget=self._budget,
            cores=resources.cores(),
            idle_cpu=self._idle_cpu - idle_cpu,
            runner_cpu=self._own_cpu - own_cpu,
            spare_bytes=resources.spare_memory(),
            filters={pipe: scheduler.sample(now) for pipe, scheduler in self._schedulers.items()},
        )

    def _apply(self, workers: Mapping[str, int], reason: str) -> None:
        changes = []
        for pipe, count in workers.items():
            scheduler = self._schedulers[pipe]
            if scheduler.pool.target != count:
                changes.append(f"{scheduler.spec.name} {scheduler.pool.target} -> {count}")
                scheduler.pool.target = count
        if changes:
            log.info("Workers: %s (%s).", ", ".join(changes), reason)
