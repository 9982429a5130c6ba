"""Dramatiq on Redis or RabbitMQ. It acknowledges a message once its actor has returned.

- On RabbitMQ, `confirm_delivery` waits for each publish to be stored. Its queues are durable
  classic ones, which do less work than the quorum queues that Duto uses.
- Of its middleware, only retries: the rest serves features that this workload does not use.
- A process for each core, with threads so that publishes share the broker's syncs.
- A prefetch of 128 in place of two for each thread, as the tasks are short.
- The actors share one queue, so that the Redis consumer never backs off while there is work.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import Retries

from benchmarks.peers import workload

# Workers inherit it, and read it as they import Dramatiq.
os.environ["dramatiq_queue_prefetch"] = "128"  # noqa: SIM112

URL = os.environ["BENCH_URL"]
if URL.startswith("redis"):
    broker = RedisBroker(url=URL, middleware=[Retries()])
else:
    broker = RabbitmqBroker(url=URL, middleware=[Retries()], confirm_delivery=True)
dramatiq.set_broker(broker)
broker.declare_queue("done")


@dramatiq.actor
def first(text):
    second.send(workload.first(text))


@dramatiq.actor
def second(text):
    third.send(workload.second(text))


@dramatiq.actor
def third(text):
    broker.enqueue(dramatiq.Message("done", "done", (workload.third(text),), {}, {}))


def commands(processes, threads):
    return [f"-m dramatiq {__name__} --processes {processes} --threads {threads} --queues default"]


def load(texts):
    if isinstance(broker, RabbitmqBroker):
        for queue in ("default", "done"):
            broker.declare_queue(queue, ensure=True)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(first.send, texts))


def count():
    if isinstance(broker, RedisBroker):
        return broker.client.llen("dramatiq:done")
    return broker.channel.queue_declare("done", passive=True).method.message_count


def outputs():
    total = count()
    messages = filter(None, broker.consume("done", prefetch=min(total, 65_535)))
    return [message.args[0] for message in islice(messages, total)]
