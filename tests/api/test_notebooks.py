"""Filters that no worker could import: from a notebook, or from the prompt."""

import pytest

from tests.notebook import notebook_in
from tests.project import eventually

pytestmark = pytest.mark.posix("kernel that Wine can run")

FILTER = """
    @dataclass
    class Price:
        cents: int

    @dataclass
    class Order:
        price: "Price"

    app.pipe("out", type=Price)

    @app.filter("in", to="out", attempts=1)
    def {name}(order: "Order") -> Price:
        Path("called").touch()
        time.sleep(order.price.cents == 999 and 600)
        return Price(scale({formula}))
"""
MAP = "print(*app.map('in', [Order(Price(n)) for n in {}], reply='out'))"


def test_define_map_edit_map_again_and_interrupt(project):
    with notebook_in(project) as notebook:
        notebook.run("""
            import time, threading, duto
            from dataclasses import dataclass
            from pathlib import Path
            app = duto.Pipeline()
            factor = 10
            def scale(number): return factor * number
        """)
        notebook.run(FILTER.format(name="price", formula="order.price.cents"))
        cell = notebook.run(MAP.format([1, 2]))
        assert cell.printed == "Price(cents=10) Price(cents=20)\n"
        assert cell.displayed[-1] == "Mapping 2 of 2"

        notebook.run(FILTER.format(name="renamed", formula="6 // order.price.cents"))
        notebook.run("factor = 100")
        assert notebook.run(MAP.format([1, 2])).printed == "Price(cents=600) Price(cents=300)\n"
        assert "6 // order.price.cents" in notebook.run(MAP.format([0]), fails=True).error

        (project.folder / "called").unlink()
        request = notebook.start(MAP.format([999] * 20))
        eventually((project.folder / "called").exists)
        notebook.interrupt()
        assert notebook.finish(request).error.startswith("KeyboardInterrupt")
        status = project.app.status()
        assert (status.runners, status.pipes["in"].ready, status.pipes["in"].in_flight) == (0, 0, 0)

        notebook.run("factor = threading.Lock()")
        error = notebook.run(MAP.format([1]), fails=True).error
        assert "Filter 'renamed' cannot be sent to a worker" in error
        assert "It uses 'factor', a lock" in error


def test_models_classes_and_codecs_from_a_notebook_work_in_run_and_start(project):
    with notebook_in(project) as notebook:
        cell = notebook.run("""
            from __future__ import annotations
            import attrs, duto, msgspec, numpy, pydantic
            app = duto.Pipeline()

            class Colour:
                def __init__(self, name): self.name = name
            app.codec(Colour, encode=lambda colour: colour.name, decode=Colour)

            class Size(pydantic.BaseModel):
                width: int
            class Order(pydantic.BaseModel):
                size: Size
            @attrs.define
            class Sheet:
                pixels: numpy.ndarray

            @app.filter("in", to="sheets")
            class Cut(duto.Filter):
                def __init__(self): self.fill = 2
                def process(self, order: Order) -> Sheet:
                    app.pipe("log").send("cut")
                    return Sheet(numpy.full(order.size.width, self.fill))

            @app.filter("sheets", to="out", concurrency=2)
            async def paint(sheet: Sheet) -> Colour:
                return Colour(f"grey {sheet.pixels.sum()}")

            out = app.pipe("out", type=Colour)
            app.pipe("in").send(Order(size=Size(width=3)))
            print(app.run(drain=True).entered, out.peek()[0].body.name)
            with app.start():
                job = await app.pipe("in").asubmit(Order(size=Size(width=4)), reply="out")
                print((await job.aresult(60)).name, len(app.pipe("log").peek()))
        """)
    assert cell.printed == "1 grey 6\ngrey 8 2\n"


def test_a_filter_typed_at_the_prompt_joins_those_of_a_file(project):
    project.write("""
        @app.filter("in", to="mid")
        def from_file(number: int):
            return number + 1
    """)
    typed = """
from app import app
@app.filter("mid", to="out")
def typed(number: int):
    return Total(2 * number)

Total = str
print(list(app.map("in", [1, 2], reply="out")))
import msgspec
class Total(msgspec.Struct):
    value: int

app.map("in", [1, 2], reply="out")
"""
    done = project.python("-i", input=typed)
    assert "['4', '6']" in done.stdout
    assert "Total is a msgspec Struct" in done.stderr
