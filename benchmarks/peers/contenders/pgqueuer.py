"""PgQueuer on PostgreSQL.

- asyncpg and uvloop, its fastest driver and loop.
- Its default `durable` tables, since the other levels leave some unlogged.
- Jobs are claimed and acknowledged in batches; the default of 10 is raised.
- Each job enqueues its own output, through a pool so that those do not wait for the claims.
- The table is analysed after loading, so that claims get a good plan.

A handler gets one job, so each output is a commit. Code that gathered the outputs of many jobs
into one `enqueue` would need fewer.
"""

import asyncio
import os
import sys

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from benchmarks.peers.workload import HOPS

URL = os.environ["BENCH_URL"]


async def work(batch, pool_size):
    manager = QueueManager(Queries(AsyncpgDriver(await asyncpg.connect(URL))))
    pool = await asyncpg.create_pool(URL, min_size=pool_size, max_size=pool_size, reset=_keep)
    sender = Queries(AsyncpgPoolDriver(pool))

    def register(function, source, target):
        @manager.entrypoint(source)
        async def handle(job):
            await sender.enqueue(target, function(job.payload.decode()).encode())

    for hop in HOPS:
        register(*hop)
    await manager.run(batch_size=batch)


async def _keep(connection):
    """Spares the pool a round trip to reset each connection that it takes back."""


def commands(processes, batch, pool):
    return [f"-m {__name__} {batch} {pool}"] * processes


def load(texts):
    queries = Queries(AsyncpgDriver(_connection))
    bodies = [text.encode() for text in texts]
    _run(queries.install())
    _run(queries.enqueue(["one"] * len(bodies), bodies, [0] * len(bodies)))
    _run(_connection.execute("ANALYZE pgqueuer"))


def count():
    return _run(_connection.fetchval("SELECT count(*) FROM pgqueuer WHERE entrypoint = 'done'"))


def outputs():
    rows = _run(_connection.fetch("SELECT payload FROM pgqueuer WHERE entrypoint = 'done'"))
    return [row["payload"].decode() for row in rows]


if __name__ == "__main__":
    uvloop.run(work(*map(int, sys.argv[1:])))
else:
    _run = asyncio.Runner().run
    _connection = _run(asyncpg.connect(URL))
