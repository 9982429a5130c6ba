"""The pipeline under test, which runs as a user's file. Every body holds its order's number."""

import asyncio
import mmap
import os
import random
import struct
import time
from pathlib import Path

import duto

IS_STORE = os.environ["CHAOS_STORE"] == "True"
app = duto.Pipeline(blobs="blobs" if IS_STORE else None)
# A killed worker spends an attempt, and no message is meant to run out of them.
OPTIONS = {"workers": 1, "attempts": 1000, "backoff": 0.01}

with Path(os.environ["CHAOS_PULSE"]).open("r+b") as file:
    pulse = mmap.mmap(file.fileno(), 0)


def beat(number=None):
    """Tell the driver who is in a call, and how far the work has got."""
    pulse[:16] = struct.pack("dq", time.monotonic(), os.getpid())
    if number is not None:
        pulse[16:] = struct.pack("q", number)


@app.filter("orders", to=["parts", "events", *["bursts"] * IS_STORE], ordered=IS_STORE, **OPTIONS)
def split(number: int):
    beat()
    for position in range(number % 5):
        yield duto.Message([number, position], to="parts")
    for position in range(200 if IS_STORE and number % 20 == 7 else 0):
        yield duto.Message([number, position], to="bursts")
    time.sleep(0.002)
    yield duto.Message(number, to="events")


@app.filter("parts", to="worked", concurrency=4, **OPTIONS)
async def work(part: duto.Message[list[int]]):
    number, position = part.body
    beat(number)
    await asyncio.sleep(0.004)
    if (number + position) % 11 == 0 and part.attempt == 1:
        raise RuntimeError("a planned failure")
    return None if position == 2 else part.body


@app.filter("events", to="log", ordered=IS_STORE, **OPTIONS)
def record(event: duto.Message[int]):
    beat()
    time.sleep(0.002)
    if event.body % 13 == 0 and event.attempt == 1:
        raise RuntimeError("a planned failure")
    return event.body


if IS_STORE:

    @app.join("worked", of="orders", to="books", **OPTIONS)
    def bind(parts: list[list[int]], number: int):
        beat()
        time.sleep(0.001)
        return [number, parts]

    # Quick calls, so that their messages travel in bundles and faults land inside those.
    @app.filter("bursts", to="relayed", **OPTIONS)
    def relay(item: duto.Message[list[int]]):
        if item.body[1] == 150 and item.attempt == 1:
            raise RuntimeError("a planned failure")
        return item.body

    @app.filter("relayed", to="copies", **OPTIONS)
    def copy(item: list[int]):
        if item[1] == 100:
            beat()
            time.sleep(0.005)
        return None if item[1] == 3 else item

    # These have no workers of their own, and share the runner's budget of two.
    SHARED = {"attempts": 1000, "backoff": 0.01}
    app.pipe("entries", capacity=200)

    @app.source(to=["entries", "ends"], every=0.2, **SHARED)
    def ledger(tick: duto.Tick[int]):
        start = tick.cursor or 0
        if start >= 0 and Path("enough").exists():
            yield duto.Message(start, to="ends")
            tick.cursor = -1
        elif start >= 0:
            beat()
            tick.cursor = start + 1 + random.randrange(9)  # A repeat reads another page.
            for number in range(start, tick.cursor):
                yield duto.Message(number, to="entries", key=str(number % 3))
            if start % 4 == 0:
                tick.again()

    @app.filter(
        "entries",
        to="checked",
        limit=3,
        limit_per_key=1,
        concurrency=3,
        pause_on=ConnectionError,
        dead_to="refused",
        **SHARED,
    )
    async def check(number: int):
        beat()
        await asyncio.sleep(0.004)
        if time.time() % 5 < 0.7:
            raise ConnectionError("a planned outage")
        if time.time() % 3 < 0.02:
            raise duto.Pause(0.1)
        if number % 17 == 5:
            raise duto.Reject("a planned death")
        return number

    @app.collect("checked", to="files", size=10, wait=0.3, **SHARED)
    def write(batch: duto.Batch[int]):
        beat()
        with Path("batches").open("a") as calls:
            calls.write(f"{batch.id} {list(batch)}\n")
        time.sleep(0.004)
        if random.random() < 0.2:
            raise RuntimeError("a planned failure, after writing")
        return list(batch)

    app.watch("drop/*.csv", to="rows", rows=True, settle=0.1, **SHARED)

    @app.filter("rows", to="large", **SHARED)
    def inflate(row: dict[str, int]):
        """One in five becomes a blob."""
        number = row["number"]
        body = f"{number} " * (200_000 if number % 5 == 0 else 1)
        return duto.Message(body, key=str(number % 3), cost=1 + number % 2)

    @app.filter("large", to=["counted", "latest"], ordered=True, rate_per_key=100, **SHARED)
    def count(text: str):
        beat()
        [number] = map(int, set(text.split()))
        yield duto.Message(number, to="counted")
        yield duto.Message(number, to="latest", debounce=0.2)

    @app.filter("endless", to="endless", **SHARED)
    def spin(number: int):
        """Only cancelling its job ends this."""
        return duto.Message(number, delay=0.05)
