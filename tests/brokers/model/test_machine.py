"""`make model` runs these for long, on a new seed."""

import importlib

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.brokers.model.machine import MOST_STEPS, Machine

pytestmark = pytest.mark.needs("store")

EXAMPLES_A_SEED = 10
"""After these, Hypothesis mostly plays near copies of its earlier examples."""


@pytest.fixture
def subject(broker_name, servers, monkeypatch):
    module = importlib.import_module(f"tests.brokers.model.{broker_name}")
    return module.Subject(servers.shared(broker_name), monkeypatch)


def play(subject, examples, first_seed, phases):
    chosen = settings(
        max_examples=EXAMPLES_A_SEED,
        stateful_step_count=MOST_STEPS,
        phases=phases,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    for n in range(examples // EXAMPLES_A_SEED):
        machine = seed(f"{first_seed} {n}")(lambda: Machine(subject))
        run_state_machine_as_test(machine, settings=chosen)


def test_a_store_does_what_the_model_does(subject, pytestconfig):
    examples, first_seed = (pytestconfig.getoption(f"model_{n}") for n in ("examples", "seed"))
    shrinks = pytestconfig.getoption("model_shrink")
    play(subject, examples, first_seed, [Phase.generate, *[Phase.shrink] * shrinks])


@pytest.mark.slow
def test_the_machine_finds_a_planted_fault(subject):
    subject.plant_fault()
    with pytest.raises(AssertionError):
        play(subject, 200, 0, [Phase.generate])
