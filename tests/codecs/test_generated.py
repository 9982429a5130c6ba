"""A value of any generated type arrives equal. Set DUTO_TEST_SEEDS for a longer search."""

import os
import warnings

import pytest

import duto
import duto.testing
from duto.codecs import Decoder
from tests.codecs.generator import Generator, Point, outline

SEEDS = int(os.environ.get("DUTO_TEST_SEEDS", 600))
PARTS = 4


@pytest.fixture
def app():
    # pydantic warns of the unions that it has no schema for.
    warnings.simplefilter("ignore", UserWarning)
    app = duto.Pipeline()
    app.codec(Point, encode=lambda p: (p.x, p.y), decode=lambda pair: Point(*pair))
    return app


def check(app, seed, format):
    generator = Generator(seed)
    annotation, make = generator.any_type()
    types = app._declared.types
    encode = types.encoder("in", format, 2**30, None)
    decode = Decoder(annotation, format, types.codecs)
    for value in [make() for _ in range(4)]:
        try:
            encoded = encode(value)
        except duto.DutoError as refusal:
            assert generator.may_be_refused and "field_" in str(refusal), (seed, value)
        else:
            assert outline(decode(*encoded)) == outline(value), (seed, annotation, encoded)


@pytest.mark.parametrize("part", range(PARTS))
def test_a_body_is_read_back_equal(app, part):
    for seed in range(part, SEEDS, PARTS):
        check(app, seed, "msgpack" if seed % 3 == 0 else None)


@pytest.mark.parametrize("seed", range(20))
def test_a_body_is_equal_after_two_hops(app, seed):
    generator = Generator(-seed - 1)
    annotation, make = generator.model(2)
    while generator.may_be_refused:
        generator.may_be_refused = False
        annotation, make = generator.model(2)

    def passes(body: annotation):
        return body

    app.filter("in", to="middle", name="first")(passes)
    app.filter("middle", to="out", name="second")(passes)
    app.pipe("out", type=annotation)
    values = [make() for _ in range(5)]
    result = duto.testing.run(app, {"in": values})
    assert result.dead == []
    assert outline(result.outputs["out"]) == outline(values)
