"""A diagnosis in sentences."""

from collections.abc import Mapping

from duto.constraint.diagnosis import Diagnosis
from duto.constraint.model import Bound, Limit
from duto.constraint.samples import Activity
from duto.model.text import amount, counted, duration, one_line

_REMEDIES = {
    Limit.CPU: "Make {name} cheaper, or run it on more machines: `duto run APP --only {name}`.",
    Limit.RATE: "More workers would only wait. Raise its rate=, if what it calls allows that.",
    Limit.KEY: "More workers would only wait. Use finer keys, or make each call quicker.",
    Limit.DEPENDENCY: "Give what {name} calls more capacity, or call it less, as with batch=.",
    Limit.PAUSED: "Run `duto resume {name}`.",
    Limit.OUTPUT: "Empty {full!r} faster, or raise its capacity.",
    Limit.BROKER: "Workers cannot help. Pass fewer, larger messages, or merge cheap filters.",
    Limit.FAILING: "It carries on when what it calls does. `duto resume {name}` tries at once.",
    Limit.LIMIT: "More workers would only wait. Raise its limit=, or make each call quicker.",
    Limit.INPUT: "Nothing needs tuning.",
}
_NEXT = {
    Limit.WORKERS: "{name}",
    Limit.CPU: "the CPU",
    Limit.RATE: "the rate of {name}",
    Limit.KEY: "the busy keys of {name}",
    Limit.DEPENDENCY: "what {name} calls",
    Limit.PAUSED: "the pause of {name}",
    Limit.OUTPUT: "the full output of {name}",
    Limit.FAILING: "the hold of {name}",
    Limit.LIMIT: "the calls of {name} that may run at once",
    Limit.BROKER: "the broker",
}


class Wording:
    def __init__(self, diagnosis: Diagnosis, names: Mapping[str, str], *, is_live: bool) -> None:
        self._diagnosis = diagnosis
        self._model = diagnosis.model
        self._names = names
        self._is_live = is_live
        self._cause = diagnosis.cause
        self._name = names.get(self._cause.pipe or "", "")

    def summary(self) -> str:
        verb = "is" if self._is_live else "was"
        pace = f"Throughput {verb} {_per_second(self._diagnosis.throughput)}."
        if self._cause.limit is Limit.INPUT:
            return f"No filter {verb} a constraint: the limit {verb} the input. {pace}"
        if self._cause.pipe is None:
            return f"The broker {verb} the constraint: workers mostly wait for its commits. {pace}"
        return f"{self._name} {verb} the constraint: {self._reason(self._cause.pipe)}. {pace}"

    def while_loaded(self) -> str:
        return (
            f"While there was a backlog, the limit was {self._called(self._cause)}, "
            f"at {_per_second(self._diagnosis.throughput)}."
        )

    def advice(self, recommended: Mapping[str, int]) -> str:
        if self._cause.limit is Limit.WORKERS:
            return self._more_workers(recommended)
        full = self._model.filters[self._cause.pipe].totals.full_pipe if self._cause.pipe else None
        remedy = _REMEDIES[self._cause.limit].format(name=self._name, full=full)
        if (
            self._cause.limit is Limit.LIMIT
            and self._model.filters[str(self._cause.pipe)].spec.source
        ):
            remedy = "Read more in each tick, or leave the slow part to a filter after it."
        if (following := self._diagnosis.next_bound(self._model.workers)) is None:
            return remedy
        return (
            f"{remedy} The next limit is {self._called(following)}, "
            f"at about {_per_second(following.throughput)}."
        )

    def what_if(self, changes: Mapping[str, int]) -> str:
        workers = self._model.workers | dict(changes)
        return f"With {self._settings(changes)}: {self._outcome(workers)}"

    def _reason(self, pipe: str) -> str:
        observed, seen = self._model.filters[pipe], self._model.observation
        profile, workers = observed.profile, counted(observed.workers, "worker")
        match self._cause.limit:
            case Limit.CPU if profile:
                used = f"{seen.cores_in_use:.1f} of {seen.cores:g} cores"
                if seen.usable_cores < 0.85 * seen.cores:
                    used += "; other programs have the rest"
                return (
                    f"the CPU is full ({used}), and it uses the most, "
                    f"{duration(profile.cpu)} a message"
                )
            case Limit.RATE:
                return f"it is held to rate={observed.spec.rate:g} messages a second"
            case Limit.FAILING:
                return f"it holds, as its calls fail ({one_line(observed.totals.error or '', 200)})"
            case Limit.LIMIT if observed.spec.source:
                return "a source makes one call at a time"
            case Limit.LIMIT:
                return f"it is held to limit={observed.spec.limit} calls at once"
            case Limit.KEY if not observed.spec.ordered:
                return "its messages wait for the limit or the rate of their key"
            case Limit.KEY:
                return "its messages run in order by key, and most wait behind a few keys"
            case Limit.DEPENDENCY if observed.ceiling:
                return (
                    "something that it calls does not scale, as each call only gets slower with "
                    f"more than {counted(observed.ceiling.workers, 'worker')}"
                )
            case Limit.PAUSED:
                return "it is paused"
            case Limit.OUTPUT:
                return f"its output {observed.totals.full_pipe!r} is full"
        visits = self._model.visits[pipe]
        cost = f", at {duration(profile.service)} a message" if profile else ""
        if visits > 1.5:
            cost += f" and {amount(visits)} messages for each that enters"
        return f"{observed.share(Activity.BUSY):.0%} busy with {workers}{cost}"

    def _more_workers(self, recommended: Mapping[str, int]) -> str:
        current = self._model.workers
        if changes := {pipe: n for pipe, n in recommended.items() if n != current[pipe]}:
            how = "`duto scale` or workers=" if self._is_live else "workers="
            return f"Set {self._settings(changes)} ({how}): {self._outcome(recommended)}"
        budget = 2 * max(self._model.observation.budget, sum(current.values()))
        larger = self._diagnosis.recommend(budget)
        if larger == current:
            return "More workers would gain little. " + self._outcome(current).capitalize()
        return (
            "The workers are shared as well as they can be. With more runners, or a budget of "
            f"{sum(larger.values())} (--workers): {self._outcome(larger)}"
        )

    def _outcome(self, workers: Mapping[str, int]) -> str:
        predicted = self._diagnosis.predict(workers)
        bounds = self._model.bounds(workers)
        is_input = not bounds or predicted < bounds[0].throughput
        limit = "the input" if is_input else self._called(bounds[0])
        following = self._diagnosis.next_bound(workers)
        if not is_input and following not in (None, bounds[0]):
            assert following is not None
            limit += f" and then by {self._called(following)}"
        return f"expect about {_per_second(predicted)}, limited by {limit}."

    def _settings(self, workers: Mapping[str, int]) -> str:
        return ", ".join(f"{self._names[pipe]}={count}" for pipe, count in workers.items())

    def _called(self, bound: Bound) -> str:
        return _NEXT[bound.limit].format(name=self._names.get(bound.pipe or ""))


def _per_second(rate: float) -> str:
    return f"{amount(rate)} a second"
