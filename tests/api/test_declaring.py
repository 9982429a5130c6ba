"""A pipeline that cannot work is refused, in words."""

import pytest

import duto
import duto.testing


def passes(message):
    return message


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"atempts": 3}, "no option 'atempts'. Did you mean 'attempts'"),
        ({"attempts": 0}, "attempts must be a whole number"),
        ({"timeout": "5"}, "timeout must be a number of seconds"),
        ({"rate": float("nan")}, "rate must be a number"),
        ({"workers": (4, 2)}, r"\(least, most\)"),
        ({"workers": True}, "workers must be"),
        ({"batch_wait": 1}, "no effect without batch"),
        ({"to": "no spaces"}, "not a pipe name"),
        ({"to": ["a", "a"]}, "names a pipe twice"),
        ({"ordered": "key"}, "True or False"),
    ],
)
def test_a_bad_option(options, words):
    with pytest.raises(duto.DutoError, match=words):
        duto.Pipeline().filter("in", **options)(passes)


def test_rival_declarations():
    app = duto.Pipeline()
    app.filter("in", to="out")(passes)
    with pytest.raises(duto.DutoError, match="'in' has two filters"):
        app.filter("in", name="again")(passes)
    with pytest.raises(duto.DutoError, match="Two filters are named"):
        app.filter("out")(passes)
    app.pipe("in", capacity=5)
    app.pipe("in", format="msgpack")
    with pytest.raises(duto.DutoError, match="another capacity"):
        app.pipe("in", capacity=6)
    with pytest.raises(duto.DutoError, match="remove batch"):
        app.join("out", of="in", name="bind", batch=2)(passes)


def yields(text):
    yield text


def promises(text) -> str: ...
def takes_two(text, other): ...
def takes_a_socket(text: duto.Pipe): ...
def takes_one(number: int): ...


@pytest.mark.parametrize(
    ("code", "options", "words"),
    [
        (yields, {}, "has no `to`"),
        (promises, {}, "has no `to`"),
        (yields, {"to": "out", "batch": 2}, "has batch= and yields"),
        (takes_one, {"batch": 2}, r"Annotate it list\[T\]"),
        (takes_two, {}, "must take one"),
        (takes_a_socket, {}, "no body can fit"),
    ],
)
def test_code_that_cannot_be_that_filter(code, options, words):
    app = duto.Pipeline()
    app.filter("in", **options)(code)
    with pytest.raises(duto.DutoError, match=words):
        duto.testing.run(app, {})


@pytest.mark.parametrize(
    ("edges", "joins", "words"),
    [
        ({"a": "b"}, {"j": ("a", None)}, "nothing from 'a' reaches"),
        ({"orders": "j"}, {"j": ("order", None)}, "Did you mean 'orders'"),
        ({"a": "b", "b": "j"}, {"j": ("a", "k"), "k": ("b", None)}, "overlap without nesting"),
    ],
)
def test_joins_that_cannot_complete(edges, joins, words):
    app = duto.Pipeline()
    for pipe, to in edges.items():
        app.filter(pipe, to=to, name=pipe)(passes)
    for pipe, (of, to) in joins.items():
        app.join(pipe, of=of, to=to, name=pipe)(passes)
    with pytest.raises(duto.DutoError, match=words):
        duto.testing.run(app, {})
