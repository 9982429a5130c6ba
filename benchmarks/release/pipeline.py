"""The pipeline of the case that $BENCH_CASE names. Both versions must be able to run it."""

import os
from dataclasses import dataclass
from pathlib import Path

import duto
from benchmarks.peers.workload import HOPS, expected, first, second, third

CASE = os.environ["BENCH_CASE"]
FAILURES = Path(os.environ["BENCH_FOLDER"], "failures")
KEYS = 1000
PARTS = 10

app = duto.Pipeline(url=os.environ["BENCH_URL"])


@dataclass(frozen=True)
class Order:
    number: int
    price: float
    text: str


def on_orders(function):
    def call(order: Order) -> Order:
        return Order(order.number, order.price, function(order.text))

    return call


def failing_once(function):
    # The message's number ends in 00, read forwards or backwards.
    sign = " 00" if function is third else "00 "

    def call(text):
        if sign in text and not (failure := FAILURES / text).exists():
            failure.touch()
            raise ValueError("the first attempt fails")
        return function(text)

    return call


def split(text):
    yield from [first(text)] * PARTS


def gather(parts):
    assert parts == parts[:1] * PARTS
    return third(parts[0])


def message(number, text):
    if CASE in ("keyed", "ordered"):
        return duto.Message(text, key=f"key {number % KEYS}")
    return Order(number, 9.99, text) if CASE == "dataclass" else text


def received(body):
    """A reader that declares no type gets a dataclass's fields."""
    return Order(**body) if isinstance(body, dict) else body


def output(number, text):
    return Order(number, 9.99, expected(text)) if CASE == "dataclass" else expected(text)


if CASE == "join":
    app.filter("one", to="two")(split)
    app.filter("two", to="three")(second)
    app.join("three", of="one", to="done")(gather)
else:
    wrap = {"dataclass": on_orders, "failing": failing_once}.get(CASE, lambda function: function)
    # With the default back-off of 2 s, the clock would mostly measure that.
    options = {"ordered": {"ordered": True}, "failing": {"backoff": 0.01}}.get(CASE, {})
    for function, source, target in HOPS:
        app.filter(source, to=target, name=function.__name__, **options)(wrap(function))
