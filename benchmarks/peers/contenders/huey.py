"""Huey on SQLite.

- `fsync=True` syncs every commit, as Duto does. WAL is its default.
- No results, periodic tasks, health checks or log line for each task: all are needless work.
- The tasks share one queue, so a worker never sleeps while there is work. It polls every 10 ms.
- SQLite has one writer at a time, so more workers mostly wait for each other.

Huey deletes a task before running it, so a crash can lose one. No setting changes that.
"""

import os

from huey import SqliteHuey

from benchmarks.peers import workload

_options = {"filename": os.environ["BENCH_URL"].removeprefix("sqlite:///"), "results": False}
huey = SqliteHuey("work", fsync=True, cache_mb=64, timeout=60, **_options)
done = SqliteHuey("done", fsync=True, timeout=60, **_options).storage


@huey.task()
def first(text):
    second(workload.first(text))


@huey.task()
def second(text):
    third(workload.second(text))


@huey.task()
def third(text):
    done.enqueue(workload.third(text).encode())


def commands(workers, kind):
    return [
        f"-m huey.bin.huey_consumer {__name__}.huey --workers {workers} --worker-type {kind} "
        "--quiet --no-periodic --disable-health-check --delay 0.01 --max-delay 0.01"
    ]


def load(texts):
    for text in texts:
        first(text)


count = done.queue_size


def outputs():
    return [bytes(item).decode() for item in done.enqueued_items()]
