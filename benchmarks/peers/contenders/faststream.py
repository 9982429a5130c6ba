"""FastStream on Redis streams, with a consumer group that acknowledges after publishing.

- Batched by hand: a handler reads many messages, and publishes its outputs in one Redis pipeline.
  For latency the batch is 1: plain handlers, each waiting in a blocking read.
- No logger and no type casting (`apply_types=False`), which cost time on each message.
- uvloop and hiredis.

Acknowledged entries stay in their streams, which spares it the work of removing them.
"""

import asyncio
import os
import sys

import redis
import uvloop
from faststream import FastStream
from faststream.redis import BinaryMessageFormatV1, RedisBroker, StreamSub

from benchmarks.peers.workload import HOPS

URL = os.environ["BENCH_URL"]
broker = RedisBroker(URL, logger=None, apply_types=False)
_client = redis.Redis.from_url(URL)
_run = asyncio.Runner(loop_factory=uvloop.new_event_loop).run


async def publish_all(texts, stream):
    async with (await broker.connect()).pipeline(transaction=False) as pipeline:
        for text in texts:
            await broker.publish(text, stream=stream, pipeline=pipeline)
        await pipeline.execute()


def subscribe(function, source, target, batch):
    async def handle_many(texts):
        await publish_all(map(function, texts), target)

    async def handle_one(text):
        await broker.publish(function(text), stream=target)

    stream = StreamSub(
        source,
        group="bench",
        consumer=str(os.getpid()),
        batch=batch > 1,
        max_records=batch,
        polling_interval=1000,
    )
    broker.subscriber(stream=stream)(handle_many if batch > 1 else handle_one)


def commands(processes, batch):
    return [f"-m {__name__} {batch}"] * processes


def load(texts):
    for stream in ("one", "two", "three", "done"):
        _client.xgroup_create(stream, "bench", mkstream=True)
    _run(publish_all(texts, "one"))


def send(text):
    _run(broker.publish(text, stream="one"))


def count():
    return _client.xlen("done")


def outputs():
    return [_body(fields) for _, fields in _client.xrange("done")]


def arrivals():
    while reply := _client.xreadgroup("bench", "reader", {"done": ">"}, block=4000):
        yield from (_body(fields) for _, fields in reply[0][1])


def _body(fields):
    return BinaryMessageFormatV1.parse(fields[b"__data__"])[0].decode()


if __name__ == "__main__":
    for hop in HOPS:
        subscribe(*hop, batch=int(sys.argv[1]))
    _run(FastStream(broker, logger=None).run())
