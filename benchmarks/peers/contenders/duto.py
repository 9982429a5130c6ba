"""Duto, under `duto run` with every setting at its default."""

import os

import duto
from benchmarks.peers.workload import HOPS

app = duto.Pipeline(url=os.environ["BENCH_URL"])
for function, source, target in HOPS:
    app.filter(source, to=target)(function)

send = app.pipe("one").send
load = app.pipe("one").send_many


def commands():
    return [f"-m duto run {__name__}"]


def count():
    done = app.status().pipes.get("done")
    return done.ready if done else 0


def arrivals(limit=1_000_000):
    with app.pipe("done").receive(limit=limit, wait=120) as messages:
        yield from (message.body for message in messages)


def outputs():
    return list(arrivals(count()))
