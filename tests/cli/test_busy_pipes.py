"""A search ends, though its pipe fills faster than it is read."""

from itertools import islice

import pytest

from duto.control import inventory, whereabouts

pytestmark = [pytest.mark.any_store, pytest.mark.needs("store")]

WAITING = 3000


def test_a_search_reads_all_that_waited_and_only_some_arrivals(anywhere, broker, monkeypatch):
    monkeypatch.setattr(whereabouts, "ARRIVALS_SEARCHED", 100)
    anywhere.send("in", ["old"] * WAITING)
    found, bodies = whereabouts.contents(broker, "in"), []
    while (some := list(islice(found, 500))) and len(bodies) < 3 * WAITING:
        bodies += [envelope.body for envelope, _ in some]
        anywhere.send("in", ["new"] * 1000)
    assert bodies == [b"old"] * WAITING + [b"new"] * 100


def test_keys_are_counted_among_as_many_as_waited(anywhere, monkeypatch):
    monkeypatch.setattr(inventory, "STEP", 500)
    anywhere.send("in", ["old"] * WAITING)
    for keys in islice(inventory.count_keys(anywhere.app._locator, "in"), 20):
        if keys.read:
            anywhere.send("in", ["new"] * 1000)
    assert (keys.read, keys.is_complete) == (WAITING, True)
