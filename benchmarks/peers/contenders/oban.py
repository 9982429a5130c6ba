"""Oban for Python on PostgreSQL, tuned by its guides to queues and to production.

- uvloop, as under `oban start`. It is embedded, which spares it the command's log of every job.
- Each queue's `limit` is raised from 10, since it also bounds how many jobs a fetch and an
  acknowledgement carry.
- The pool is opened at its full size. The guide advises 10 connections, or more for a program that
  enqueues a great deal; jobs hold none while they run.
- Several processes are several nodes, since one event loop uses one core.
- The table is analysed after loading, so that fetches get a good plan.

A worker gets one job, so each output is a commit, and apart from its input's acknowledgement.
Oban Pro, which is paid for, is not measured.
"""

import asyncio
import os
import sys

import psycopg
import uvloop
from oban import Oban, worker
from oban.schema import install

from benchmarks.peers.workload import HOPS

URL = os.environ["BENCH_URL"]
STEPS = {source: (function, target) for function, source, target in HOPS}


@worker()
class Hop:
    __module__ = "hops"  # A job names its worker's module, which must not depend on `python -m`.

    async def process(self, job):
        function, target = STEPS[job.queue]
        await Hop.enqueue({"text": function(job.args["text"])}, queue=target)


async def work(limit, pool_size):
    pool = await Oban.create_pool(URL, min_size=pool_size, max_size=pool_size)
    async with Oban(pool=pool, queues=dict.fromkeys(STEPS, limit)):
        await asyncio.Event().wait()


def commands(processes, limit, pool):
    return [f"-m {__name__} {limit} {pool}"] * processes


def load(texts):
    async def fill():
        async with await Oban.create_pool(URL) as pool:
            await install(pool)
            await Oban(pool=pool).enqueue_many(Hop.new({"text": t}, queue="one") for t in texts)

    uvloop.run(fill())
    _connection.execute("ANALYZE oban_jobs")


def count():
    return _connection.execute(f"SELECT count(*) {_DONE}").fetchone()[0]


def outputs():
    return [text for (text,) in _connection.execute(f"SELECT args->>'text' {_DONE}")]


_DONE = "FROM oban_jobs WHERE state = 'available' AND queue = 'done'"

if __name__ == "__main__":
    uvloop.run(work(*map(int, sys.argv[1:])))
else:
    _connection = psycopg.connect(URL, autocommit=True)
