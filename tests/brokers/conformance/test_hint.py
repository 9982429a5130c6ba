"""An envelope's hint stays with its body."""

import pytest

from duto.model.envelope import MAX_HINT_BYTES
from tests.brokers.conformance.holder import message
from tests.project import eventually


@pytest.mark.parametrize("hint", ["sep=\t", "é" * (MAX_HINT_BYTES // 2)], ids=["tab", "longest"])
def test_a_hint_survives_a_delay_a_retry_and_a_death(broker, runner, hint):
    broker.send([message("a", delay=0.01, hint=hint)])
    [delayed] = runner.gather(1)
    delayed.attempts = 1
    runner.put_back(delayed)
    [retried] = runner.gather(1)
    runner.bury(retried)
    [letter] = eventually(lambda: list(broker.dead_letters("in")))
    assert broker.retry_dead("in", None) == 1
    [revived] = runner.gather(1)
    assert [one.envelope.hint for one in (delayed, retried, letter, revived)] == [hint] * 4
    assert revived.envelope.headers is None


def test_each_output_keeps_its_own_hint(broker, runner):
    hints = ["sep=;", None, "shop.Order"]
    runner.exchange(outputs=[message(n, hint=hint) for n, hint in enumerate(hints)])
    assert [envelope.hint for envelope in broker.peek("in")] == hints
    assert [delivery.envelope.hint for delivery in runner.gather(3)] == hints
