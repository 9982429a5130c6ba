"""Duto, under `duto run` with every setting at its default. The last release runs this too."""

import os

import duto
from benchmarks.peers.workload import HOPS
from duto.brokers import open_broker
from duto.brokers.interface import Store

app = duto.Pipeline(url=os.environ["BENCH_URL"])
for function, source, target in HOPS:
    app.filter(source, to=target)(function)

broker = open_broker(os.environ["BENCH_URL"])
send = app.pipe("one").send
load = app.pipe("one").send_many


def commands():
    return [f"-m duto run {__name__}"]


def count():
    """Not by `app.status()`, which counts every pipe, and would take a core from the run."""
    if isinstance(broker, Store):
        tally = broker.tallies().get(HOPS[-1][1])
        return tally.processed if tally else 0
    return broker.depths(["done"])["done"].ready


def arrivals(limit=1_000_000):
    with app.pipe("done").receive(limit=limit, wait=120) as messages:
        yield from (message.body for message in messages)


def outputs():
    return list(arrivals(count()))
