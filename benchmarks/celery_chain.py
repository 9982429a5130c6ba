"""Celery with a result backend, both on the Redis that $DUTO_URL names, for `benchmarks.jobs`."""

import os

from celery import Celery

app = Celery(broker=os.environ["DUTO_URL"], backend=os.environ["DUTO_URL"])
app.conf.update(task_acks_late=True, worker_enable_remote_control=False)


@app.task(name="step", ignore_result=True)
def step(body):
    return body


@app.task(name="last")
def last(body):
    return body


def through_three(body):
    return (step.s(body) | step.s() | last.s()).delay().get(timeout=60)
