"""The pipeline under measurement: a chain from pipe p0 on, shaped by chain.json in the folder."""

import json
import os
import socket
import time
from pathlib import Path

import duto

SHAPE = json.loads(Path("chain.json").read_text())
app = duto.Pipeline(blobs=SHAPE.get("blobs"))


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def costly(wait=0.0, later=None, cpu=0.0, fan_out=1, port=None):
    def work(body):
        if wait:
            time.sleep(later if later and Path("moved").exists() else wait)
        burn(cpu)
        if port:
            with socket.create_connection(("127.0.0.1", port)) as dependency:
                dependency.recv(1)
        yield from [body] * fan_out

    return work


def trivial(body):
    return body


def split(count):
    yield from ["x" * 100] * count


def count_parts(parts):
    return len(parts)


def sleep(seconds):
    if seconds:
        time.sleep(seconds)
    return os.getpid()


def numbered_part(number):
    return str(number).ljust(SHAPE["large_split"], "x")


def split_numbered(count):
    yield from map(numbered_part, range(count))


def count_in_place(parts):
    return sum(part == numbered_part(number) for number, part in enumerate(parts))


END = len(SHAPE["stages"])
for index, costs in enumerate(SHAPE["stages"]):
    to = "p0" if SHAPE.get("ring") and index + 1 == END else f"p{index + 1}"
    code = costly(**costs) if costs else trivial
    app.filter(f"p{index}", to=to, name=f"f{index}", **SHAPE.get("options", {}))(code)
    if index and SHAPE.get("capacity"):
        app.pipe(f"p{index}", capacity=SHAPE["capacity"])

if SHAPE.get("sink"):
    app.filter(f"p{END}", name="sink")(lambda body: None)

if SHAPE.get("join"):
    app.pipe("parts", capacity=100_000)
    app.filter("orders", to="parts", ordered=True, rate=1000)(split)
    app.filter("parts", to="gathered")(trivial)
    app.join("gathered", of="orders", to="joined")(count_parts)

if SHAPE.get("large_split"):
    app.filter("orders", to="parts")(split_numbered)
    app.filter("parts", to="gathered")(trivial)
    app.join("gathered", of="orders", to="joined")(count_in_place)

if SHAPE.get("sleepers"):
    app.filter(f"p{END}", to=f"p{END + 1}", workers=SHAPE["sleepers"])(sleep)

if SHAPE.get("no_history"):
    from duto.runner.history import HistoryWriter

    # The recorder then takes each filter to have none, and does not even prepare its steps.
    HistoryWriter.__bool__ = lambda _: False
