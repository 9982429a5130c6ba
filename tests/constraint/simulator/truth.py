"""The right answers for a case, from its real costs. It shares no code with Duto's model."""

import math

from tests.constraint.simulator.world import chunk_size

TIE = 1.1
"""Limits within this of the tightest are all right answers."""


class Truth:
    """Once all changes of cost have happened. Workers are totals over the runners."""

    def __init__(self, case):
        self.case = case
        self.stages = {stage.name: stage for stage in case.stages}
        self.hosts = 1 if case.shares_host else case.runners
        self.visits = self._visits()
        self.wait, self.cpu, self.call, self.limits = {}, {}, {}, {}
        for stage in case.stages:
            self._add_costs(stage)
        self.all_cpu = sum(self.cpu.values())
        for name, cpu in self.cpu.items():
            if cpu > 0.8 * max(self.cpu.values()):
                self.limits["cpu", name] = case.cores * self.hosts / self.all_cpu
        if case.link:
            carried = sum(self.visits[s.name] * self._attempts(s) for s in case.stages)
            self.limits["broker", None] = case.link * case.runners / carried
        if case.arrivals:
            self.limits["input", None] = case.arrivals

    @property
    def broken(self):
        return next(
            (s.name for s in self.case.stages if s.outage and s.outage[1] == math.inf), None
        )

    def _visits(self):
        first, visits = self.case.stages[0].name, dict.fromkeys(self.stages, 0.0)
        for _ in range(60):
            for name, stage in self.stages.items():
                fed = sum(visits[s.name] * s.to.get(name, 0) for s in self.case.stages)
                visits[name] = visits[stage.joins] if stage.joins else (name == first) + fed
        return visits

    @staticmethod
    def _attempts(stage):
        return 1 / (1 - stage.fails) / (1 - stage.polls)

    def _add_costs(self, stage):
        """Seconds for each message that enters the pipeline."""
        name, scale = stage.name, stage.later[1] if stage.later else 1
        attempts = self.visits[name] * self._attempts(stage)
        calls = attempts / (stage.batch or 1)
        between = attempts * self.case.hand_over / min(chunk_size(stage), stage.max_calls or 10**9)
        restarts = calls * stage.load / stage.max_calls if stage.max_calls else 0
        self.cpu[name] = calls * stage.cpu * scale
        self.wait[name] = calls * stage.wait * scale + between + restarts
        held = self.cpu[name] + self.wait[name] - restarts
        for limit, most in (
            ("rate", stage.rate and stage.rate / stage.cost / attempts),
            ("limit", stage.limit and stage.limit / held),
            ("key", stage.keys and stage.keys / held),
            ("dependency", stage.allowance and stage.allowance / attempts),
            ("dependency", stage.dependency and stage.dependency / (calls * stage.wait * scale)),
        ):
            if most:
                self.limits[limit, name] = most

    def _alone(self, name, workers):
        """What it would pass if a core were always free."""
        each = self.stages[name].concurrency / (self.wait[name] + self.cpu[name])
        return workers * min(each, 1 / self.cpu[name] if self.cpu[name] else math.inf)

    def _crowded(self, name, workers, throughput):
        """The same, while the other filters use the cores at this throughput.

        Its slots are a closed network around the cores that are left, which has an exact solution.
        No call is slowed by more than if every worker wanted a core at once.
        """
        stage, wait, cpu = self.stages[name], self.wait[name], self.cpu[name]
        own = workers[name] / self.hosts
        most = not stage.max_calls and (stage.limit or stage.keys)  # A restart is no call.
        slots = min(own * stage.concurrency, (most or math.inf) / self.hosts)
        cores = self.case.cores - throughput * (self.all_cpu - cpu) / self.hosts
        if not cpu:
            return self._alone(name, workers[name])
        stretch = max(1, sum(workers.values()) / self.hosts / self.case.cores)
        at_worst = min(slots / (wait + cpu * stretch), own / (cpu * stretch))
        low = math.floor(slots)
        cores = max(min(cores, max(own, 1)) if stage.concurrency > 1 else cores, 1e-9)  # The GIL.
        used = [_cores_used(n, wait / cpu, cores) for n in (low, low + 1)]
        return self.hosts * max((used[0] + (used[1] - used[0]) * (slots - low)) / cpu, at_worst)

    def throughput(self, workers):
        low, high = (
            0.0,
            min(*self.limits.values(), *(self._alone(*each) for each in workers.items())),
        )
        if all(self._crowded(name, workers, high) >= high * 0.999 for name in workers):
            return high
        for _ in range(10):
            middle = (low + high) / 2
            is_met = all(self._crowded(name, workers, middle) >= middle for name in workers)
            low, high = (middle, high) if is_met else (low, middle)
        return (low + high) / 2

    def best(self):
        """The most that any fixed workers within the bounds pass, the same in each runner."""
        case = self.case
        budget = min(case.budget, case.memory / case.worker_bytes)
        workers = {stage.name: stage.least * case.runners for stage in case.stages}
        best = reached = self.throughput(workers)
        while sum(workers.values()) / case.runners + 1 <= budget:
            free = [s.name for s in case.stages if workers[s.name] < s.most * case.runners]
            if not free:
                break
            # Only a worker for the slowest filter can raise the least of their paces.
            workers[min(free, key=lambda n: self._crowded(n, workers, reached))] += case.runners
            best = max(best, reached := self.throughput(workers))
        return best

    def causes(self, workers):
        """Each right answer, as a limit and a filter."""
        if self.broken:
            return {("failing", self.broken)}
        bounds = dict(self.limits)
        for name, count in workers.items():
            own = [
                most for (limit, of), most in self.limits.items() if of == name and limit != "cpu"
            ]
            # Workers are no answer for a filter that could not use another.
            if self._alone(name, count) < min(own, default=math.inf):
                bounds["workers", name] = self._alone(name, count)
        return {cause for cause, most in bounds.items() if most <= TIE * min(bounds.values())}


def _cores_used(slots, waiting, cores):
    """On average, by slots that wait `waiting` times as long as they compute."""
    weight, total, used = 1.0, 1.0, 0.0
    for computing in range(1, slots + 1):
        weight *= (slots - computing + 1) / max(waiting, 1e-6) / min(computing, cores)
        total, used = total + weight, used + weight * min(computing, cores)
        if total > 1e100:
            weight, used, total = weight / total, used / total, 1.0
    return used / total
