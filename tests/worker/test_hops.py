"""What becomes of what a filter returns, yields or raises."""

import asyncio
from dataclasses import dataclass
from typing import TypedDict

import attrs
import msgspec
import pydantic
import pytest

import duto
import duto.testing
from duto import Message


def run_one(code, inputs, to="out", **options):
    app = duto.Pipeline()
    assert app.filter("in", to=to, **options)(code) is code
    return duto.testing.run(app, {"in": inputs})


def test_a_value_goes_to_every_pipe_and_none_drops():
    result = run_one(lambda n: [n, n] if n else None, [0, 1], to=["a", "b"])
    assert result.outputs == {"a": [[1, 1]], "b": [[1, 1]]}


def test_a_generator_that_raises_sends_nothing():
    def work(text):
        yield text
        raise duto.Reject("changed my mind")

    result = run_one(work, ["a"])
    assert result.outputs == {"out": []}
    assert [(d.pipe, d.body, d.error) for d in result.dead] == [("in", "a", "changed my mind")]


def test_outputs_inherit_all_but_routing_and_timing():
    app = duto.Pipeline()
    seen = []

    @app.filter("in", to=["next", "other"])
    def first(message: Message[str]):
        seen.append(message)
        return Message("b", to="next", headers={"b": "2"})

    @app.filter("next")
    def second(message: Message[str]):
        seen.append(message)

    sent = Message("a", key="k", priority=6, headers={"a": "1"}, delay=3600, dedupe="x")
    assert duto.testing.run(app, {"in": [sent, sent]}).outputs == {"other": []}
    parent, child = seen
    assert (child.key, child.priority, dict(child.headers)) == ("k", 6, {"a": "1", "b": "2"})
    assert parent.id == parent.trace == child.trace != child.id
    with pytest.raises(TypeError):
        child.headers["c"] = "3"


def test_defer_spends_no_attempt_and_an_endless_one_is_reported():
    attempts = []

    def work(message: Message[int]):
        attempts.append(message.attempt)
        if len(attempts) < message.body:
            raise duto.Defer(3600)
        return "done"

    assert run_one(work, [9], attempts=1).outputs == {"out": ["done"]}
    assert attempts == [1] * 9
    with pytest.raises(duto.DutoError, match="deferred one message"):
        run_one(work, [10**9])


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (Message("a", to="elsewhere"), "'elsewhere', which it does not declare"),
        (object(), "cannot be sent"),
        ({"x": float("nan")}, "JSON has no nan"),
    ],
)
def test_an_output_that_cannot_go_is_a_dead_letter_at_once(result, reason):
    [letter] = run_one(lambda text: result, ["kept"]).dead
    assert (letter.body, letter.attempts) == ("kept", 1)
    assert reason in letter.error


def test_a_batch_that_raises_runs_again_one_by_one():
    result = run_one(lambda numbers: [6 // n for n in numbers], [1, 0, 3], batch=10, attempts=1)
    assert result.outputs == {"out": [6, 2]}
    assert [letter.body for letter in result.dead] == [0]
    assert "same length" in run_one(lambda numbers: [], [1, 2], batch=10).dead[0].error


def test_async_filters_run_inside_an_async_test():
    async def work(number: int):
        await asyncio.sleep(0)
        return number + 1

    async def test():
        return run_one(work, [1, 2], concurrency=2)

    assert asyncio.run(test()).outputs == {"out": [2, 3]}


def test_a_filters_own_sends_stay_in_the_test(tmp_path):
    app = duto.Pipeline(url=f"sqlite:///{tmp_path}/real.db")
    app.filter("in")(lambda text: app.pipe("audit").send(text) and None)
    assert duto.testing.run(app, {"in": ["a"]}).outputs == {"audit": ["a"]}
    assert list(tmp_path.iterdir()) == []


@dataclass
class AsDataclass:
    order_id: int
    note: str
    discount: float | None


class AsTypedDict(TypedDict):
    order_id: int
    note: str
    discount: float | None


class AsStruct(msgspec.Struct):
    order_id: int
    note: str
    discount: float | None


@attrs.define
class AsAttrs:
    order_id: int
    note: str
    discount: float | None


class AsPydantic(pydantic.BaseModel):
    order_id: int
    note: str
    discount: float | None


@pytest.mark.parametrize("kind", [AsDataclass, AsTypedDict, AsStruct, AsAttrs, AsPydantic])
def test_a_spreadsheets_row_fits_every_kind_of_record(kind):
    def work(row: kind):
        assert isinstance(row, dict if kind is AsTypedDict else kind)
        return row

    rows = [{"Order ID": " 7", "NOTE": "", "Discount": ""}, {"Order ID": "", "NOTE": "x"}]
    result = run_one(work, rows)
    assert result.outputs == {"out": [{"order_id": 7, "note": "", "discount": None}]}
    [letter] = result.dead
    assert "column 'Order ID' (`order_id`)" in letter.error
    assert letter.attempts == 1
