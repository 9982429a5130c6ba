"""`pipe(type=)` and `app.codec`, across processes."""

import re
import sys
from dataclasses import dataclass
from datetime import date
from typing import Any

import pytest

import duto


@dataclass
class Order:
    buyer: str
    copies: int = 1


@dataclass
class Invoice:
    buyer: str


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("Ann", "not of the pipe's type.*Order"),
        ({"copies": 2}, "buyer"),
        (Invoice("Ann"), "would arrive as Order, not as Invoice"),
        (Order("Ann", "two"), "`copies` does not fit"),
        (None, "not of the pipe's type"),
    ],
)
def test_a_send_is_checked_against_the_pipes_type(project, value, words):
    project.app.pipe("orders", type=Order)
    with pytest.raises(duto.DutoError, match=words):
        project.app.pipe("orders").send(value)
    assert project.bodies("orders") == []


def test_a_typed_pipe_gives_its_type_and_buries_what_another_program_got_wrong(project):
    orders = project.app.pipe("orders", type=Order)
    orders.send(Order("Ann"))
    project.duto("send", "orders", "nonsense")
    orders.send({"buyer": "Bo", "copies": 2})
    assert project.bodies("orders") == [Order("Ann"), Order("Bo", 2)]
    with orders.receive() as messages:
        assert [message.body for message in messages] == [Order("Ann"), Order("Bo", 2)]
    [letter] = project.dead("orders")
    assert letter["body"] == "nonsense" and "does not fit Order" in letter["error"]


def test_a_pipes_type_keeps_what_plain_json_would_lose(project):
    value = {"due": date(2026, 3, 14), "size": (2, 3)}
    project.app.pipe("p", type=dict[str, Any]).send(value)
    assert project.bodies("p") == [value]
    with pytest.raises(duto.DutoError, match="another type"):
        project.app.pipe("p", type=Order)
    with pytest.raises(duto.DutoError, match="as int, not as str"):
        project.app.pipe("numbers", type=int).send("3")


MONEY = """
    class Money:
        def __init__(self, cents):
            self.cents = cents

    @dataclass
    class Bill:
        total: Money

    @app.filter("bills", to="doubled")
    def double(bill):
        return Bill(Money(2 * bill.total.cents)) if bill.total.cents else "free"
"""
DECLARATIONS = """
app.codec(Money, encode=lambda money: money.cents, decode=Money)
bills, doubled = app.pipe("bills", type=Bill), app.pipe("doubled", type=Bill)
"""
RUN = """
if __name__ == "__main__":
    bills.send_many([Bill(Money(21)), Bill(Money(0))])
    app.run(drain=True)
    print([message.body.total.cents for message in doubled.peek()])
"""


def test_workers_follow_the_declarations_of_a_script_that_holds_no_filter(anywhere):
    anywhere.write(MONEY)
    (anywhere.folder / "main.py").write_text(f"from app import *\n{DECLARATIONS}{RUN}")
    assert anywhere.python("main.py").stdout.strip() == "[42]"
    [letter] = anywhere.dead("bills")
    assert letter["body"] == {"total": 0} and "not of the pipe's type" in letter["error"]


def test_a_codec_that_workers_cannot_import_is_refused_at_the_start(project):
    project.write(MONEY)
    guarded = RUN.replace(":\n", ":" + DECLARATIONS.replace("\n", "\n    ") + "\n", 1)
    (project.folder / "main.py").write_text(f"from app import *\n{guarded}")
    assert "cannot find app.codec(Money, ...)" in project.python("main.py", code=1).stderr
    assert project.status()["pipes"]["bills"]["ready"] == 2


def test_mypy_checks_a_typed_pipe(project):
    pytest.importorskip("mypy")
    (project.folder / "typed.py").write_text(
        "import duto\n"
        "app = duto.Pipeline()\n"
        "loose: duto.Pipe = app.pipe('any')\n"
        "loose.send(1)\n"
        "days = app.pipe('days', type=list[int])\n"
        "days.send(duto.Message([1]))\n"
        "days.send('wrong')\n"
        "wrong: str = days.peek()[0].body\n"
    )
    report = project.python("-m", "mypy", "--strict", "--follow-imports=silent", "typed.py", code=1)
    lines = [line.split(":")[1] for line in report.stdout.splitlines() if ": error:" in line]
    assert lines == ["7", "8"], report.stdout


ALIASES = """
    type Count = int
    type Many[T] = list[T]
    type Json = dict[str, Json] | list[Json] | int | None
    type Letter = duto.Message[Row]
    type Nothing = None

    @dataclass
    class Row:
        count: Count
        rest: Json = None

    @app.filter("in", to="rows", batch=2)
    def count(counts: Many[Count]) -> Many[Row]:
        return [Row(each + 1, {"a": [None, {"b": each}]}) for each in counts]

    @app.filter("rows", to="out")
    def show[T](letter: Letter) -> T:
        return repr(letter.body)

    @app.filter("other")
    def sink(count: Count) -> Nothing: ...
"""
LAZY = """
    from typing import TYPE_CHECKING

    if TYPE_CHECKING:
        from decimal import Context

    @app.filter("in", to="rows")
    def count(count: int, context: Context | None = None) -> Context:
        return Row(count + 1, {"a": [None, {"b": count}]})

    @app.filter("rows", to="out")
    class Show(duto.Filter):
        def __init__(self, context: Context | None = None): ...

        def process(self, row: Row) -> str:
            return repr(row)

    @dataclass
    class Row:
        count: Later
        rest: dict

    Later = int
"""


QUOTED = re.sub(r"(: |-> )(Context \| None|Context|Row|Later)\b", r'\1"\2"', LAZY)
SINCE = {(3, 11): QUOTED, (3, 12): ALIASES, (3, 14): LAZY}


@pytest.mark.parametrize("since", [v for v in SINCE if sys.version_info >= v], ids=str)
def test_the_annotations_that_this_python_allows(project, since):
    project.write(SINCE[since])
    project.duto("send", "in", "2")
    project.drain()
    assert project.bodies("out") == ["Row(count=3, rest={'a': [None, {'b': 2}]})"]


def test_a_missing_blob_does_not_block_its_pipe(project, caplog):
    folder = project.folder / "blobs"
    pipe = duto.Pipeline(url=project.url, blobs=folder).pipe("p")
    lost = pipe.send(bytes(300_000))
    [blob] = folder.iterdir()
    blob.unlink()
    pipe.send_many([b"a" * 300_000, "small"])
    with (
        pytest.raises(duto.DutoError, match="same blobs= location"),
        project.app.pipe("p").receive() as messages,
    ):
        list(messages)
    assert [len(message.body) for message in pipe.peek()] == [300_000, 5]
    with pipe.receive() as messages:
        assert [len(message.body) for message in messages] == [300_000, 5]
    assert f"{lost} is now a dead letter" in caplog.text
    assert project.status()["pipes"]["p"]["dead"] == 1
