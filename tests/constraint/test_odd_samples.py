"""The allocator runs in the runner's own loop, so no measurement may make it raise."""

from random import Random

from duto.constraint.allocator import Allocator
from duto.constraint.samples import Activity, Commits, FilterSample, Sample, bucket
from duto.control.explanation import Run, explain
from duto.model.plan import FilterSpec, PipeOptions, Plan

OPTIONS = [{}, {"rate": 5}, {"limit": 2}, {"concurrency": 8}, {"batch": 10}, {"fair": True}]


def odd_sample(random, spec, before):
    """Counts and times that are often zero. Some evidence needs a few seconds that are alike."""

    def some(most):
        return random.choice([0, 0, 1, random.randint(0, most)])

    if before and random.random() < 0.6:
        return before.__copy__()
    finished, failed, dead, deferred = some(300), some(50), some(3), some(300)
    calls, length = finished + failed + deferred, random.choice([1e-6, 0.01, 2])
    return FilterSample(
        workers=some(8),
        time={activity: random.random() for activity in random.sample(list(Activity), some(3))},
        consumed=finished + dead,
        outputs={spec.to[0]: sent} if finished and (sent := some(500)) else {},
        service=calls * length,
        took={bucket(length): calls} if calls else {},
        batches=(calls, calls, calls * length) if spec.batch and calls else None,
        commits=Commits(count := some(9), count * 0.01, count * some(10**6)),
        is_shared=random.random() < 0.3,
        **{"failed": failed, "dead": dead, "deferred": deferred},
        **{name: some(2) for name in ("cpu", "cpu_wait", "longest_call", "load_seconds")},
        **{name: some(5000) for name in ("backlog", "in_flight", "delayed", "claimed")},
    )


def test_any_samples_give_a_sound_decision_and_an_explanation():
    for seed in range(150):
        random = Random(seed)
        specs = [
            FilterSpec(name=f"f{n}", pipe=f"p{n}", to=(f"p{n + 1}",), **random.choice(OPTIONS))
            for n in range(2)
        ]
        pipes = {f"p{n}": PipeOptions() for n in range(3)}
        allocator = Allocator(Plan(name="odd", url="", filters=specs, pipes=pipes, traits={}), 8)
        workers, measured, samples = {spec.pipe: 1 for spec in specs}, {}, []
        for second in range(30):
            measured = {s.pipe: odd_sample(random, s, measured.get(s.pipe)) for s in specs}
            machine = {"cores": 2, "idle_cpu": random.choice([0, 2]), "runner_cpu": 0}
            sample = Sample(
                **{"runner": "r", "host": "h", "at": second, "seconds": 1, "budget": 8},
                **{"spare_bytes": 10**9, "filters": measured, **machine},
            )
            samples.append(sample)
            if decision := allocator.decide(sample, workers, {}):
                workers |= decision.workers
            # A filter that takes turns needs no worker to itself, so each may add one.
            assert min(workers.values()) >= 1 and sum(workers.values()) <= 8 + len(specs), seed
            if second % 5 == 0:
                names = {spec.pipe: spec.name for spec in specs}
                assert explain(Run([samples], is_live=True), specs, names, {"p0": 3}).summary, seed
