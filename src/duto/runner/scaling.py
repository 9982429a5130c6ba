"""Sampling the runner each second, and setting its workers by the allocator or the operator."""

import logging
import os
import socket
import time
from collections import deque
from collections.abc import Mapping

from duto.constraint.allocator import Allocator
from duto.constraint.samples import JOURNAL, Sample
from duto.model.envelope import MIB, new_id, pack
from duto.model.plan import Plan
from duto.model.records import Entry
from duto.runner.running_filter import RunningFilter
from duto.system import clock, resources

log = logging.getLogger("duto")

SAMPLE_SECONDS = 1.0
KEEP_SECONDS = 3600
KEEP_BYTES = 16 * MIB
IDLE_SAMPLES_KEPT = 3
"""Enough to show that the input ran out. After that an idle runner writes nothing."""


class Scaling:
    def __init__(self, plan: Plan, filters: Mapping[str, RunningFilter], budget: int) -> None:
        self.id = new_id()
        self.samples: deque[Sample] = deque(maxlen=60)
        self._filters = filters
        self._budget = budget
        self._allocator = Allocator(plan, self._budget)
        self._scaled: Mapping[str, int] = {}
        self._idle_samples = 0
        self.begin()

    def begin(self) -> None:
        self._since = clock.now()
        self._idle_cpu = resources.idle_cpu_seconds()
        self._own_cpu = time.process_time()

    def obey(self, scaled: Mapping[str, int]) -> None:
        """Follow `duto scale`."""
        for pipe, filter in self._filters.items():
            spec = filter.spec
            if pipe in scaled:
                self._apply({pipe: scaled[pipe]}, "set by `duto scale`")
            elif pipe in self._scaled:
                allowed = min(max(filter.target_workers, spec.least_workers), spec.most_workers)
                self._apply({pipe: allowed}, "`duto scale` was lifted")
        self._scaled = scaled

    def step(self, now: float, broker_time: float, *, last: bool = False) -> Entry | None:
        """Gives the sample to store, if there is one."""
        if now - self._since < (0.001 if last else SAMPLE_SECONDS * 0.95):
            return None
        sample = self._sample(now, broker_time)
        workers = {pipe: filter.target_workers for pipe, filter in self._filters.items()}
        decision = self._allocator.decide(sample, workers, self._scaled)
        if decision is not None and not last:
            if decision.workers:
                self._apply(decision.workers, decision.reason)
            else:
                log.info("%s.", decision.reason)
        self._idle_samples = self._idle_samples + 1 if sample.is_idle else 0
        if self._idle_samples > IDLE_SAMPLES_KEPT:
            return None
        self.samples.append(sample)
        return Entry(JOURNAL, pack(sample), KEEP_SECONDS, KEEP_BYTES)

    def _sample(self, now: float, broker_time: float) -> Sample:
        since, idle_cpu, own_cpu = self._since, self._idle_cpu, self._own_cpu
        self.begin()
        return Sample(
            runner=self.id,
            host=socket.gethostname(),
            at=broker_time,
            seconds=now - since,
            budget=self._budget,
            cores=resources.cores(),
            idle_cpu=self._idle_cpu - idle_cpu,
            runner_cpu=self._own_cpu - own_cpu,
            spare_bytes=resources.spare_memory(),
            filters={pipe: filter.sample(now) for pipe, filter in self._filters.items()},
            pid=os.getpid(),
            skew=broker_time - clock.wall(),
        )

    def _apply(self, workers: Mapping[str, int], reason: str) -> None:
        changes = []
        for pipe, count in workers.items():
            filter = self._filters[pipe]
            if filter.target_workers != count:
                changes.append(f"{filter.spec.name} {filter.target_workers} -> {count}")
                filter.resize(count)
        if changes:
            log.info("Workers: %s (%s).", ", ".join(changes), reason)
