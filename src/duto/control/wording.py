"""A diagnosis in sentences."""

from collections.abc import Mapping

from duto.constraint.diagnosis import Diagnosis
from duto.constraint.model import Bound, Limit, is_broker_full
from duto.constraint.observation import Observed
from duto.constraint.samples import Activity, Sample
from duto.control.runs import Run
from duto.model.text import amount, counted, duration, one_line

WIDE_MARGIN = 0.1
"""Past this, a prediction is given with its range."""
NOTABLE_SHARE = 0.2

_REMEDIES = {
    Limit.CPU: "Make {name} cheaper, or run it on more machines: `duto run APP --only {name}`.",
    Limit.RATE: "More workers would only wait. Raise its rate=, if what it calls allows that.",
    Limit.KEY: "More workers would only wait. Use finer keys, or make each call quicker.",
    Limit.DEPENDENCY: "Give what {name} calls more capacity, or call it less, as with batch=.",
    Limit.PAUSED: "Run `duto resume {name}`.",
    Limit.OUTPUT: "Empty {full!r} faster, or raise its capacity.",
    Limit.BROKER: "Workers cannot help. Pass fewer, larger messages, or merge cheap filters.",
    Limit.FAILING: "More workers would only fail too. Fix {name}, or what it calls.",
    Limit.UNSERVED: "Start a runner for it: `duto run APP --only {name}`.",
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
    Limit.FAILING: "the failures of {name}",
    Limit.UNSERVED: "the lack of a runner for {name}",
    Limit.LIMIT: "the calls of {name} that may run at once",
    Limit.BROKER: "the broker",
    Limit.INPUT: "the input",
}
_OWN_CALLS = (Limit.WORKERS, Limit.CPU, Limit.KEY, Limit.LIMIT)


def silence(run: Run) -> str:
    return " ".join(
        f"The {_runner(last)} has not reported for "
        f"{duration(round(run.now - last.at))}, and is left out."
        for last in run.silent
    )


class Wording:
    def __init__(self, diagnosis: Diagnosis, names: Mapping[str, str], run: Run) -> None:
        self._diagnosis = diagnosis
        self._model = diagnosis.model
        self._names = names
        self._run = run
        self._cause = diagnosis.cause
        self._name = names.get(self._cause.pipe or "", "")
        self._observed = self._model.filters.get(self._cause.pipe or "")
        self._stop = run.stops.get(self._cause.pipe or "")

    @property
    def error(self) -> str | None:
        if self._stop:
            return self._stop.error
        return self._observed.totals.error if self._observed else None

    def summary(self) -> str:
        verb = "is" if self._run.is_live or self._stop else "was"
        pace = f"Throughput {verb} {_per_second(self._diagnosis.throughput)}."
        if self._cause.limit is Limit.INPUT:
            return f"No filter {verb} a constraint: the limit {verb} the input. {pace}"
        if self._cause.pipe is None:
            return f"The broker {verb} the constraint: {self._commits()}. {pace}"
        if self._diagnosis.is_stopped or self._observed is None:
            return f"{self._name} {verb} the constraint: {self._why_stopped()}. {pace}"
        sentences = [f"{self._name} {verb} the constraint: {self._reason(self._observed)}.", pace]
        if rival := self._diagnosis.rival():
            sentences.append(f"The measurements cannot yet rule out {self._called(rival)}.")
        return " ".join(sentences)

    def while_loaded(self) -> str:
        return (
            f"While there was a backlog, the limit was {self._called(self._cause)}, "
            f"at {_per_second(self._diagnosis.throughput)}."
        )

    def advice(self, recommended: Mapping[str, int]) -> str:
        limit, observed = self._cause.limit, self._observed
        if limit is Limit.WORKERS:
            sentences = [self._more_workers(recommended)]
        else:
            sentences = [self._remedy()]
            if following := self._diagnosis.next_bound(self._model.workers):
                sentences.append(
                    f"The next limit is {self._called(following)}, "
                    f"at about {_per_second(following.throughput)}."
                )
        if observed and limit in _OWN_CALLS and not observed.spec.seals:
            if _restarts(observed) > NOTABLE_SHARE:
                how = (
                    "Raise max_calls" if observed.spec.max_calls else "End its crashes or timeouts"
                )
                sentences.insert(0, f"{how}, or make it load faster.")
            else:
                when = "" if self._run.is_live else "While it runs, "
                sentences.append(f"{when}`duto profile {self._name}` shows where its time goes.")
        return " ".join(sentences)

    def what_if(self, changes: Mapping[str, int]) -> str:
        workers = self._model.workers | dict(changes)
        return f"With {self._settings(changes)}: {self._outcome(workers)}"

    def _commits(self) -> str:
        busiest = max(self._model.filters.values(), key=lambda observed: observed.committing)
        text, commits = "workers mostly wait for its commits", busiest.totals.commits
        if commits and commits.count and commits.seconds:
            text += (
                f", which take {duration(commits.seconds / commits.count)} each and carry "
                f"{amount(commits.size / commits.seconds / 1e6)} MB a second"
            )
        return text

    def _why_stopped(self) -> str:
        stop, error = self._stop, f" ({one_line(self.error, 200)})" if self.error else ""
        if self._cause.limit is Limit.PAUSED:
            return "it is paused"
        if self._cause.limit is Limit.UNSERVED:
            text = "messages wait for it, and no runner serves it"
            if stop and (last := stop.last_served):
                ago = duration(max(1, round(self._run.now - last.at)))
                text += f". The last was the {_runner(last)}, which went silent {ago} ago"
            return text
        if stop and stop.cannot_start:
            return f"its workers cannot start{error}"
        if self._is_held():
            return f"it holds, as its calls fail{error}"
        return f"its calls fail{error}"

    def _is_held(self) -> bool:
        if self._stop:
            return self._stop.limit is Limit.FAILING and not self._stop.cannot_start
        return self._observed is not None and self._observed.share(Activity.FAILING) > 0.1

    def _reason(self, observed: Observed) -> str:
        seen, spec, profile = self._model.observation, observed.spec, observed.profile
        match self._cause.limit:
            case Limit.CPU if profile:
                used = f"{seen.cores_in_use:.1f} of {seen.cores:g} cores"
                if seen.usable_cores < 0.85 * seen.cores:
                    used += "; other programs have the rest"
                return (
                    f"the CPU is full ({used}), and it uses the most, "
                    f"{duration(profile.cpu)} a message"
                )
            case Limit.RATE if profile and abs(profile.cost - 1) > 0.1:
                return f"it is held to rate={spec.rate:g}, at {amount(profile.cost)} a message"
            case Limit.RATE:
                return f"it is held to rate={spec.rate:g} messages a second"
            case Limit.LIMIT if spec.source:
                return "a source makes one call at a time"
            case Limit.LIMIT:
                return f"it is held to limit={spec.limit} calls at once"
            case Limit.KEY if not spec.ordered:
                return "its messages wait for the limit or the rate of their key"
            case Limit.KEY:
                return "its messages run in order by key, and most wait behind a few keys"
            case Limit.DEPENDENCY if (deferred := observed.deferred) > NOTABLE_SHARE:
                return f"it defers {deferred:.0%} of its calls, as when a service turns them away"
            case Limit.DEPENDENCY if observed.ceiling:
                return (
                    "something that it calls does not scale, so nothing is gained past "
                    f"{counted(observed.ceiling.workers, 'worker')}"
                )
            case Limit.OUTPUT:
                return f"its output {observed.totals.full_pipe!r} is full"
        return self._business(observed)

    def _business(self, observed: Observed) -> str:
        profile, visits = observed.profile, self._model.visits[observed.spec.pipe]
        text = (
            f"{observed.share(Activity.BUSY):.0%} busy with {counted(observed.workers, 'worker')}"
        )
        if self._cause == self._model.shared_bound:
            budget = counted(self._model.observation.budget, "worker")
            text = f"the filters take turns on a budget of {budget}, and it needs the most"
        elif observed.spec.seals:
            text += " at gathering its batches"
        if profile:
            text += f", at {duration(profile.service)} a message"
        if visits > 1.5:
            text += f" and {amount(visits)} messages for each that enters"
        if (restarting := _restarts(observed)) > NOTABLE_SHARE:
            text += f". Restarting its workers takes {restarting:.0%} of their time"
        if profile and profile.failed > NOTABLE_SHARE:
            error = f" ({one_line(self.error, 200)})" if self.error else ""
            text += f". Of its calls, {profile.failed:.0%} fail{error}"
        if observed.deferred > NOTABLE_SHARE and not observed.totals.scales:
            text += (
                f". It defers {observed.deferred:.0%} of its calls, and more workers cannot help "
                "if a service is turning those away"
            )
        return text

    def _remedy(self) -> str:
        limit, observed, name = self._cause.limit, self._observed, self._name
        if limit is Limit.FAILING and self._is_held():
            return f"It carries on when what it calls does. `duto resume {name}` tries at once."
        if limit is Limit.LIMIT and observed and observed.spec.source:
            return "Read more in each tick, or leave the slow part to a filter after it."
        if limit is Limit.DEPENDENCY and observed and observed.deferred > NOTABLE_SHARE:
            return "To spare a service that is over its limit, set rate=, or raise duto.Pause."
        if limit is Limit.BROKER and any(map(is_broker_full, self._model.filters.values())):
            return "Workers cannot help. Move the runner nearer to it, or keep bodies in blobs=."
        return _REMEDIES[limit].format(name=name, full=observed and observed.totals.full_pipe)

    def _more_workers(self, recommended: Mapping[str, int]) -> str:
        diagnosis, current = self._diagnosis, self._model.workers
        sentences = []
        if changes := {pipe: n for pipe, n in recommended.items() if n != current[pipe]}:
            how = "`duto scale` or workers=" if self._run.is_live else "workers="
            if (runners := self._model.observation.runners) > 1:
                how += f"; these are totals over {runners} runners"
            sentences.append(f"Set {self._settings(changes)} ({how}): {self._outcome(recommended)}")
        unbounded = diagnosis.recommend(past_bounds=True)
        if diagnosis.predict(unbounded) > 1.03 * diagnosis.predict(recommended):
            bounds = ", and ".join(
                f"{self._names[pipe]} is bounded by workers=({f.spec.least_workers}, {most})"
                for pipe, f in self._model.filters.items()
                if f.spec.least_workers
                < (most := f.spec.most_workers)
                < unbounded[pipe] / f.runners
            )
            sentences.append(
                f"{bounds}. With a higher bound: {self._outcome(unbounded)}" if bounds else ""
            )
        if any(sentences):
            return " ".join(filter(None, sentences))
        budget = 2 * max(self._model.observation.budget, sum(current.values()))
        if self._cause == self._model.shared_bound:
            return "Give the runner a larger budget (--workers), or start more runners."
        if (larger := diagnosis.recommend(budget)) == current:
            return "More workers would gain little: " + self._outcome(current)
        return (
            "The workers are shared as well as they can be. With more runners, or a budget of "
            f"{sum(larger.values())} (--workers): {self._outcome(larger)}"
        )

    def _outcome(self, workers: Mapping[str, int]) -> str:
        predicted, margin = self._diagnosis.predict(workers), self._diagnosis.margin(workers)
        pace = _per_second(predicted)
        if margin > WIDE_MARGIN:
            pace += f" ({amount(predicted / (1 + margin))} to {amount(predicted * (1 + margin))})"
        if not (bounds := self._diagnosis.bounds(workers)):
            return f"expect about {pace}."
        limit, following = self._called(bounds[0]), self._diagnosis.next_bound(workers)
        if following and following != bounds[0] and bounds[0].limit is not Limit.INPUT:
            limit += f" and then by {self._called(following)}"
        return f"expect about {pace}, limited by {limit}."

    def _settings(self, workers: Mapping[str, int]) -> str:
        return ", ".join(f"{self._names[pipe]}={count}" for pipe, count in workers.items())

    def _called(self, bound: Bound) -> str:
        return _NEXT[bound.limit].format(name=self._names.get(bound.pipe or ""))


def _restarts(observed: Observed) -> float:
    """A shared worker also loads whenever it changes filters, which is no fault of theirs."""
    return 0.0 if observed.totals.is_shared else observed.share(Activity.RESTARTING)


def _runner(sample: Sample) -> str:
    process = f" (process {sample.pid})" if sample.pid else ""
    return f"runner on {sample.host}{process}"


def _per_second(rate: float) -> str:
    return f"{amount(rate)} a second"
