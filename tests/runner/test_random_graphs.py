"""Random pipelines, against a plain evaluation of what they mean."""

from itertools import count
from zlib import crc32

from hypothesis import given, settings
from hypothesis import strategies as st

import duto
import duto.testing

LEAVES = st.sampled_from(["map", "drop", "split", "leak", "flaky", "defer", "batch"])
STAGES = st.recursive(
    st.tuples(LEAVES),
    lambda stages: st.one_of(
        st.tuples(st.just("join"), st.lists(stages, max_size=3)),
        st.tuples(
            st.sampled_from(["route", "fan"]),
            st.lists(stages, max_size=2),
            st.lists(stages, max_size=2),
        ),
    ),
    max_leaves=8,
)


def dice(text, sides):
    return crc32(text.encode()) % sides


def pieces(text):
    return [f"{text}.{n}" for n in range(dice(text, 4))]


def evaluate(stages, text, leaked):
    """What one message becomes, depth-first."""
    if not stages:
        return [text]
    (kind, *inner), *rest = stages
    if kind == "join":
        parts = [out for piece in pieces(text) for out in evaluate(inner[0], piece, leaked)]
        results = [f"{text}({' '.join(parts)})"]
    elif kind == "route":
        results = evaluate(inner[dice(text, 2)], text, leaked)
    elif kind == "fan":
        results = evaluate(inner[0], text, leaked) + evaluate(inner[1], text, leaked)
    elif kind == "split":
        results = pieces(text)
    elif kind in ("drop", "leak") and dice(text, 3) == 0:
        leaked += [text] * (kind == "leak")
        results = []
    else:
        results = [text + kind[0]]
    return [out for result in results for out in evaluate(rest, result, leaked)]


class Builder:
    def __init__(self):
        self.app = duto.Pipeline()
        self._numbers = count()

    def pipe(self):
        return f"p{next(self._numbers)}"

    def chain(self, stages, source, end):
        for kind, *inner in stages:
            following = self.pipe()
            self.stage(kind, inner, source, following)
            source = following
        self.add(source, end, lambda text: text)

    def add(self, source, to, code, **options):
        self.app.filter(source, to=to, name=source, **options)(code)

    def stage(self, kind, inner, source, end):
        if kind == "join":
            first, gathered = self.pipe(), self.pipe()
            self.add(source, first, split)
            self.chain(inner[0], first, gathered)
            self.app.join(gathered, of=source, to=end, name=gathered)(bind)
        elif kind in ("route", "fan"):
            ways = [self.pipe(), self.pipe()]
            choose = (lambda text: ways[dice(text, 2)]) if kind == "route" else (lambda text: None)
            self.add(source, ways, lambda text: duto.Message(text, to=choose(text)))
            for stages, way in zip(inner, ways, strict=True):
                self.chain(stages, way, end)
        elif kind == "leak":
            self.add(source, [end, "leaked"], lambda text: leak(text, end))
        elif kind == "batch":
            self.add(source, end, lambda texts: [text + "b" for text in texts], batch=3)
        else:
            self.add(source, end, SIMPLE[kind]())


def split(text):
    yield from pieces(text)


def bind(parts, original):
    return f"{original}({' '.join(parts)})"


def leak(text, end):
    return duto.Message(text + "l", to=end) if dice(text, 3) else duto.Message(text, to="leaked")


def flaky(message: duto.Message[str]):
    yield message.body + "f"
    if message.attempt <= dice(message.body, 3):
        raise OSError("again")


def deferring():
    seen = set()

    def defer(message: duto.Message[str]):
        if message.id not in seen:
            seen.add(message.id)
            raise duto.Defer(dice(message.body, 100))
        return message.body + "d"

    return defer


SIMPLE = {
    "map": lambda: lambda text: text + "m",
    "drop": lambda: lambda text: text + "d" if dice(text, 3) else None,
    "split": lambda: split,
    "flaky": lambda: flaky,
    "defer": deferring,
}


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(st.lists(STAGES, min_size=1, max_size=3), st.lists(st.text("abc", max_size=3), max_size=4))
def test_the_engine_gives_what_the_graph_means(stages, inputs):
    builder = Builder()
    builder.chain(stages, "in", "out")
    leaked = []
    expected = [out for text in inputs for out in evaluate(stages, text, leaked)]

    result = duto.testing.run(builder.app, {"in": inputs})

    assert result.dead == []
    assert sorted(result.outputs["out"]) == sorted(expected)
    assert sorted(result.outputs.get("leaked", [])) == sorted(leaked)
