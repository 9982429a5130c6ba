import json

import duto

APP = """
    @dataclass
    class Order:
        count: int

    @app.filter("orders", to=["pages", "audit"])
    def split(order: Order):
        yield from (duto.Message(n, to="pages") for n in range(order.count))
        yield duto.Message(b"\\xff", to="audit")
        app.pipe("aside").send("x")

    @app.filter("pages", to="done", batch=5)
    async def double(numbers: list[int]):
        return [2 * n if n else ValueError("zero") for n in numbers]

    @app.join("done", of="orders", to="books")
    class Bind:
        def process(self, parts: list[int], order: Order):
            return {"sum": sum(parts), "of": order.count}

        def close(self):
            print("closed")

    @app.collect("rows", to="files", size=2, attempts=1)
    def write(batch: duto.Batch[int]):
        return 1 / sum(batch)

    @app.source(to="numbers")
    def count(tick: duto.Tick[int]):
        tick.cursor = (tick.cursor or 0) + 1
        yield tick.cursor

    @app.filter("words", to="loud", attempts=1, timeout=30)
    def shout(message: duto.Message[str]):
        word = message.body
        breakpoint()
        return [word, message.key, dict(message.headers)]
"""

# One process makes many tries, since starting Python is most of the cost of each.
MANY = """
import contextlib, io, json, sys
import duto.cli

for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = "try", "app.py", *arguments
    with contextlib.redirect_stderr(sys.stdout):
        try:
            duto.cli.main()
        except SystemExit as ending:
            print(f"exit {ending.code}", end="\\0", flush=True)
    sys.modules.pop("app", None)
"""


def tried(project, *commands, input=None):
    output = project.python("-uc", MANY, json.dumps(commands), input=input).stdout
    return [each.splitlines() for each in output.split("\0")[:-1]]


def test_each_kind_of_filter_with_no_store(project):
    project.write(APP)
    split, unfit, batch, one, join, collect, source, not_list = tried(
        project,
        ["split", "--json", '{"count": 2}'],
        ["split", '{"count": 2}x'],
        ["double", "--json", "[1, 0, 3]"],
        ["double", "--json", "4"],
        ["Bind", '{"parts": [1, 2], "original": {"count": 2}}'],
        ["write", "[1, 3]"],
        ["count"],
        ["write", "1"],
    )
    assert split == [
        "pages: 0",
        "pages: 1",
        "audit: <1 byte>",
        "Discarded 1 message that it sent to 'aside' itself.",
        "exit 0",
    ]
    assert unfit[-2:] == ["BODY was taken as text. Add --json if it is JSON.", "exit 1"]
    assert batch == ["done: 2", "done: 6", "ValueError: zero", "exit 1"]
    assert one == ["done: 8", "exit 0"]
    assert join == ['books: {"sum":3,"of":2}', "closed", "exit 0"]
    assert collect == ["files: 0.25", "exit 0"]
    assert source == ["numbers: 1", "The cursor would become 1.", "exit 0"]
    assert ("not a JSON list" in not_list[0], not_list[1]) == (True, "exit 2")
    assert {path.name for path in project.folder.iterdir()} - {"__pycache__"} == {"app.py"}


def test_dead_letters_cursors_and_the_debugger(project, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    project.write(APP)
    project.send("words", [duto.Message("hi", key="k", headers={"h": "v"})])
    project.send("rows", [1, -1])
    project.drain("--only", "shout", "--only", "write", "--only", "count", code=3)
    [word], [batch] = project.app.pipe("words").dead(), project.app.pipe("rows.batches").dead()
    assert "duto try APP shout --dead ID" in word.error
    before = project.status()["pipes"]

    stopped, failed, source, again = tried(
        project,
        ["shout", "--dead", word.id],
        ["write", "--dead", batch.id, "--pdb"],
        ["count"],
        ["count"],
        input="p word * 2\nc\np list(batch)\nq\n",
    )
    assert "(Pdb) 'hihi'" in stopped
    assert stopped[-2].endswith('loud: ["hi","k",{"h":"v"}]')
    assert failed[1].endswith("in write")
    assert {"ZeroDivisionError: division by zero", "(Pdb) [1, -1]"} <= {*failed}
    assert failed[-1].endswith("exit 1")
    assert source[0] == again[0] == "numbers: 2"
    assert project.status()["pipes"] == before


def test_hooks_run_and_a_transaction_is_rolled_back(project):
    project.write("""
        import sqlite3

        app = duto.Pipeline(database=lambda: sqlite3.connect("shop.db"))
        sqlite3.connect("shop.db").execute("CREATE TABLE IF NOT EXISTS ledger (line)")

        @app.around
        def announce(message):
            print("before", message.body)
            yield

        @app.filter("in", to="out", transaction=True)
        def book(line: str, *, db):
            db.execute("INSERT INTO ledger VALUES (?)", [line])
            return db.execute("SELECT count(*) FROM ledger").fetchone()[0]
    """)
    assert tried(project, ["book", "a"], ["book", "a"]) == [["before a", "out: 1", "exit 0"]] * 2
