"""Celery on Redis.

- Late acknowledgement, so that a crash loses no task, as with Duto.
- A prefetch multiplier of 128, as its optimisation guide advises for short tasks.
- No results, rate limits, gossip, mingling, heartbeats or log line for each task.
- A process for each core, with threads so that publishes share the server's syncs.
"""

import base64
import json
import os

import redis
from celery import Celery

from benchmarks.peers import workload

app = Celery(broker=os.environ["BENCH_URL"])
app.conf.update(
    task_acks_late=True,
    task_ignore_result=True,
    worker_prefetch_multiplier=128,
    worker_disable_rate_limits=True,
    worker_enable_remote_control=False,
)
_client = redis.Redis.from_url(os.environ["BENCH_URL"])


@app.task
def first(text):
    second.delay(workload.first(text))


@app.task
def second(text):
    third.delay(workload.second(text))


@app.task
def third(text):
    app.send_task("done", [workload.third(text)], queue="done", ignore_result=True)


def commands(processes, pool, slots):
    return [
        f"-m celery --app {__name__} worker --pool {pool} --concurrency {slots} --queues celery "
        f"--hostname worker{number} --without-gossip --without-mingle --without-heartbeat"
        for number in range(processes)
    ]


def load(texts):
    for text in texts:
        first.delay(text)


def count():
    return _client.llen("done")


def outputs():
    bodies = (json.loads(item)["body"] for item in _client.lrange("done", 0, -1))
    return [json.loads(base64.b64decode(body))[0][0] for body in bodies]
