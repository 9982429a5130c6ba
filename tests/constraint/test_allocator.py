import re

import pytest

from duto.constraint.profiler import Profiler
from duto.constraint.samples import Activity, FilterSample
from duto.model.plan import FilterSpec
from tests.constraint.simulation import WORKER_BYTES, Stage, World


def waiting(**options):
    return World(Stage("a", 0.008), Stage("b", 0.090), Stage("c", 0.018), **options)


SCENARIOS = {
    "waiting": (waiting, 100, "b", "workers"),
    "cpu": (
        lambda: World(Stage("a", cpu=0.002), Stage("b", cpu=0.03), Stage("c", cpu=0.008), cores=8),
        8 / 0.04,
        "b",
        "cpu",
    ),
    "mix": (
        lambda: World(Stage("a", cpu=0.001), Stage("b", 0.2), Stage("c", cpu=0.01)),
        50,
        "b",
        "workers",
    ),
    "split": (
        lambda: World(Stage("a", 0.03, fan_out=20), Stage("b", 0.01), Stage("c", 0.001)),
        45,
        "b",
        "workers",
    ),
    "dependency": (
        lambda: World(Stage("a", 0.005), Stage("b", 0.05, dependency=4), Stage("c", 0.005)),
        80,
        "b",
        "dependency",
    ),
    "rate": (lambda: World(Stage("a", 0.001), Stage("b", 0.1, rate=30)), 30, "b", "rate"),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_it_settles_near_the_best_and_names_the_constraint(name):
    build, best, constraint, limit = SCENARIOS[name]
    world = build().run(15)
    for _ in range(100):
        assert world.run(1).throughput >= 0.9 * best
    assert len(world.reallocations) <= 3
    explanation = world.explain()
    assert (explanation.constraint, explanation.limit) == (constraint, limit)
    assert explanation.throughput == pytest.approx(world.throughput, rel=0.1)


def test_it_follows_a_constraint_that_moves():
    world = waiting().run(30)
    world.stages["b"].wait, world.stages["c"].wait = 0.018, 0.090
    assert world.run(15).workers == [1, 2, 9]
    assert world.explain().constraint == "c"
    assert len(world.run(60).reallocations) <= 4


def test_full_cores_get_no_more_workers():
    assert World(Stage("a", cpu=0.05), budget=16).run(60).workers == [2]


def test_workers_that_only_queue_at_a_dependency_are_taken_back():
    world = SCENARIOS["dependency"][0]().run(30)
    assert world.workers[1] in (4, 5)


def test_short_memory_stops_growth_and_is_said_once():
    world = waiting(memory=5 * WORKER_BYTES).run(30)
    assert sum(world.workers) == 5
    assert sum("memory is short" in reason for reason in world.reasons) == 1


def test_it_shrinks_when_idle_but_never_in_a_backlog():
    world = waiting().run(60)
    assert world.workers == [1, 9, 2]
    for stage in world.stages.values():
        stage.queue = 0
    assert world.run(15).workers == [1, 1, 1]


def test_a_trickle_is_limited_by_its_input():
    world = waiting()
    world.stages["a"].queue, world.arrivals = 0, 5
    explanation = world.run(20).explain()
    assert (explanation.constraint, explanation.limit) == (None, "input")
    assert explanation.throughput == pytest.approx(5, rel=0.1)
    assert world.reallocations == []


def fixed(*workers):
    costs = {"a": 0.008, "b": 0.090, "c": 0.018}
    stages = zip(costs.items(), workers, strict=True)
    return World(*(Stage(name, cost, workers=n, is_fixed=True) for (name, cost), n in stages))


@pytest.mark.parametrize(("workers", "limited_by"), [(3, "b"), (10, "c")])
def test_a_what_if_predicts_what_then_happens(workers, limited_by):
    world = fixed(1, 1, 1).run(10)
    assert world.reallocations == []
    explanation = world.explain(b=workers)
    assert explanation.predicted == pytest.approx(fixed(1, workers, 1).run(5).throughput, rel=0.05)
    assert explanation.next == limited_by
    assert explanation.recommended == {"a": 1, "b": 9, "c": 2}


def test_with_too_little_data_it_says_so():
    explanation = World(Stage("a", 30.0)).run(2).explain()
    assert (explanation.constraint, explanation.limit) == (None, "unknown")
    assert "too little data" in explanation.summary


def test_long_calls_on_a_crowded_machine_are_not_taken_for_waiting():
    """Two calls of 2 s end in one second of two workers, each a quarter on a core."""
    sample = FilterSample(
        workers=2, time={Activity.BUSY: 2.0}, consumed=2, service=4.0, cpu=0.5, cpu_wait=1.5
    )
    Profiler(FilterSpec(name="a", pipe="a")).follow(sample, now=0)
    assert (sample.profile.service, sample.profile.cpu) == (0.5, 0.5)


@pytest.mark.parametrize(
    ("wait", "wording", "before", "after"),
    [(0.1, "passed", 10, 120), (0.5, "could pass about", 2, 24)],
)
def test_it_reports_the_rate_before_and_after_scaling(wait, wording, before, after):
    report = World(Stage("a", wait)).run(15).reasons[1]
    rates = re.fullmatch(
        rf"a {wording} (\S+) messages a second before scaling, and passes (\S+) now", report
    )
    assert list(map(float, rates.groups())) == pytest.approx([before, after], rel=0.1)
