"""The model and the allocator in the simulator."""

import math
import re

import pytest

from duto.constraint.profiler import Profiler
from duto.constraint.samples import Activity, FilterSample
from duto.model.plan import FilterSpec
from tests.constraint.simulator.cases import Stage, chain
from tests.constraint.simulator.scoring import score
from tests.constraint.simulator.truth import Truth
from tests.constraint.simulator.world import World


def waiting(**options):
    return chain(Stage("a", 0.008), Stage("b", 0.090), Stage("c", 0.018), **options)


def fixed(*workers):
    case = waiting()
    for stage, count in zip(case.stages, workers, strict=True):
        stage.least = stage.most = count
    return case


def pace(world, seconds, stage="c"):
    before = world.pipes[stage].finished
    return (world.run(seconds).pipes[stage].finished - before) / seconds


def counts(world):
    return list(world.workers.values())


SCENARIOS = {
    "waiting": (waiting(hand_over=0), 100, "workers"),
    "cpu": (
        chain(
            *(Stage("a", cpu=0.002), Stage("b", cpu=0.03, capacity=200), Stage("c", cpu=0.008)),
            cores=4,
        ),
        4 / 0.04,
        "cpu",
    ),
    "mix": (chain(Stage("a", cpu=0.001), Stage("b", 0.2), Stage("c", cpu=0.01)), 50, "workers"),
    "dependency": (
        chain(Stage("a", 0.005), Stage("b", 0.05, dependency=4), Stage("c", 0.005)),
        80,
        "dependency",
    ),
    "rate": (chain(Stage("a", 0.001), Stage("b", 0.1, rate=30), Stage("c", 0.001)), 30, "rate"),
    "cost": (
        chain(Stage("a", 0.001), Stage("b", 0.1, rate=3000, cost=100), Stage("c", 0.001)),
        30,
        "rate",
    ),
    "limit": (chain(Stage("a", 0.01), Stage("b", 0.1, limit=3), Stage("c", 0.001)), 30, "limit"),
    "refusals": (
        chain(Stage("a", 0.01), Stage("b", 0.1, allowance=25), Stage("c", 0.001)),
        25,
        "dependency",
    ),
    "polling": (
        chain(Stage("a", 0.01), Stage("b", 0.1, polls=0.5), Stage("c", 0.001)),
        50,
        "workers",
    ),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_it_settles_near_the_best_and_names_the_constraint(name):
    case, best, limit = SCENARIOS[name]
    world = World(case).run(25)
    settled = list(world.changes)
    assert pace(world, 25) == pytest.approx(best, rel=0.06)
    assert world.changes == settled
    explanation = world.explain()
    assert (explanation.constraint, explanation.limit) == ("b", limit)
    assert explanation.throughput == pytest.approx(best, rel=0.1)
    assert Truth(case).best() == pytest.approx(best, rel=0.03)


def test_generated_cases():
    """`python -m benchmarks.simulation` runs a thousand."""
    scores = [score(seed, seconds=70) for seed in range(20)]
    assert sum(not s.is_right for s in scores) <= 1
    assert sum(s.share < 0.95 for s in scores if s.share is not None) <= 1
    assert sum(abs(s.what_if_error or 0) > 0.1 for s in scores) <= 3
    assert not any(s.oscillates for s in scores)


def test_it_follows_a_constraint_that_moves():
    case = waiting()
    case.stages[1].later, case.stages[2].later = (15, 0.2), (15, 5)
    world = World(case).run(30)
    assert counts(world) == [1, 2, 9]
    assert world.explain().constraint == "c"


def test_full_cores_get_no_more_workers():
    assert counts(World(chain(Stage("a", cpu=0.05), budget=16)).run(30)) == [2]


@pytest.mark.parametrize("name", ["dependency", "refusals"])
def test_workers_that_finish_no_more_are_taken_back(name):
    world = World(SCENARIOS[name][0]).run(20)
    assert max(count for *_, count in world.changes) == 10
    assert world.workers["b"] in (3, 4, 5)


@pytest.mark.parametrize("lengths", ["heavy", "spiky"])
def test_long_tails_are_not_taken_for_a_dependency(lengths):
    for seed in range(8):
        world = World(chain(Stage("a", 0.3, lengths=lengths), seed=seed)).run(30)
        assert [count for *_, count in world.changes] == [12]


def test_workers_that_load_slowly_are_started_only_for_enough_work_and_then_kept():
    def heavy(backlog):
        return World(chain(Stage("a", 0.1, load=10), backlog=backlog, worker_bytes=10**9))

    assert heavy(150).run(20).changes == []
    world = heavy(900).run(60)
    assert world.pipes["a"].finished == 900
    assert 3 <= world.workers["a"] <= 8
    assert world.run(100).workers["a"] == 1


def test_short_memory_stops_growth_and_is_said_once():
    world = World(waiting(memory=5, worker_bytes=1)).run(15)
    assert sum(counts(world)) == 5
    assert sum("memory is short" in reason for reason in world.reasons) == 1


def test_it_shrinks_when_idle_but_never_in_a_backlog():
    world = World(waiting(backlog=3000)).run(25)
    assert counts(world) == [1, 9, 2]
    assert counts(world.run(25)) == [1, 1, 1]
    explanation = world.explain()
    assert (explanation.limit, explanation.throughput) == ("input", 0)


def test_a_trickle_is_limited_by_its_input():
    explanation = World(waiting(backlog=0, arrivals=5)).run(60).explain()
    assert (explanation.constraint, explanation.limit) == (None, "input")
    assert explanation.throughput == pytest.approx(5, rel=explanation.margin)


def test_a_filter_that_fails_gets_no_more_workers():
    world = World(chain(Stage("a", 0.1, outage=(0, math.inf)))).run(10)
    explanation = world.explain()
    assert (explanation.limit, explanation.error) == ("failing", "ConnectionError")
    assert (world.changes, explanation.recommended) == ([], {"a": 1})


@pytest.mark.parametrize(("workers", "limited_by"), [(3, "b"), (10, "c")])
def test_a_what_if_predicts_what_then_happens(workers, limited_by):
    world = World(fixed(1, 1, 1)).run(10)
    assert world.changes == []
    explanation = world.explain(b=workers)
    actual = pace(World(fixed(1, workers, 1)).run(2), 10)
    assert explanation.predicted == pytest.approx(actual, rel=0.05)
    assert explanation.next == limited_by
    assert explanation.recommended == {"a": 1, "b": 9, "c": 2}


def test_with_too_little_data_it_says_so():
    explanation = World(chain(Stage("a", 30.0))).run(2).explain()
    assert (explanation.constraint, explanation.limit) == (None, "unknown")
    assert "too little data" in explanation.summary


def test_a_few_uneven_calls_give_a_range_and_no_time_left():
    world = World(chain(Stage("a", 1.0, lengths="heavy", most=1), backlog=5000)).run(20)
    assert re.search(r"a second \(\S+ to \S+\)", world.explain(a=4).advice)
    assert world.diagnose().seconds_left({"a": 5000}) is None
    assert world.run(900).diagnose().seconds_left({"a": 4000}) == pytest.approx(4000, rel=0.25)


def test_a_backlog_that_grows_has_no_time_left():
    def seconds_left(arrivals):
        case = chain(Stage("a", 0.1, most=1), backlog=1000, arrivals=arrivals)
        return World(case).run(10).diagnose().seconds_left({"a": 900})

    assert seconds_left(0) == pytest.approx(90, rel=0.1)
    assert seconds_left(15) is None


def test_long_calls_on_a_crowded_machine_are_not_taken_for_waiting():
    """Two calls of 2 s end in one second of two workers, each a quarter on a core."""
    sample = FilterSample(
        workers=2, time={Activity.BUSY: 2.0}, consumed=2, service=4.0, cpu=0.5, cpu_wait=1.5
    )
    Profiler(FilterSpec(name="a", pipe="a")).follow(sample, seconds=1, now=1)
    assert (sample.profile.service, sample.profile.cpu) == (0.5, 0.5)


@pytest.mark.parametrize(
    ("wait", "wording", "before", "after"),
    [(0.1, "passed", 10, 120), (0.5, "could pass about", 2, 24)],
)
def test_it_reports_the_rate_before_and_after_scaling(wait, wording, before, after):
    report = World(chain(Stage("a", wait), backlog=int(55 / wait))).run(15).reasons[1]
    rates = re.fullmatch(
        rf"a {wording} (\S+) messages a second before scaling, and passes (\S+) now", report
    )
    assert list(map(float, rates.groups())) == pytest.approx([before, after], rel=0.2)
