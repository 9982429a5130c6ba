"""Bodies that users send: each arrives equal, or is refused with the field and the remedy."""

import enum
import io
import json
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import numpy.typing as npt
import pydantic
import pytest
from django.utils.safestring import SafeString
from PIL import Image

import duto
import duto.testing
from duto.codecs import BodyError, Decoder, Encoder
from duto.model.envelope import JSON, TEXT
from tests.codecs.generator import outline

T = TypeVar("T")


class Upload(pydantic.BaseModel):
    data: bytes = pydantic.Field(max_length=100_000)
    password: pydantic.SecretStr = pydantic.SecretStr("")
    site: pydantic.HttpUrl | None = None


class Cat(pydantic.BaseModel):
    name: str


class Dog(pydantic.BaseModel):
    name: str


class Puppy(Dog):
    weeks: int


class Owner(pydantic.BaseModel):
    pet: Cat | Dog


class Hidden(pydantic.BaseModel):
    token: str = pydantic.Field("", exclude=True)


@pydantic.dataclasses.dataclass
class Checked:
    count: int = pydantic.Field(3, gt=0)


@dataclass
class Blank:
    data: bytes = b"default"
    separator: Literal["\t", ","] | None = None


class Part(TypedDict, total=False):
    data: bytes
    separator: Literal["\t", ","] | None


@dataclass
class Box(Generic[T]):
    content: T


@dataclass
class Tree:
    children: "list[Tree | Blank]" = field(default_factory=list)


@dataclass
class Embedded:
    vectors: dict[str, list[npt.NDArray[np.float32]]]


@dataclass
class Event:
    at: datetime
    count: Annotated[int, msgspec.Meta(ge=0)] = 0
    details: dict[str, Any] = field(default_factory=dict)
    score: float | None = None


State = enum.Enum("State", "NEW")
NOON = datetime(2026, 3, 14, 12)
VECTOR = np.ones(3, np.float32)


@dataclass
class Flat:
    count: int
    price: float


def test_a_flat_record_that_came_back_once_does_not_vouch_for_odd_ones():
    encode = Encoder()
    assert Decoder(Flat)(*encode(Flat(1, 2.5))) == Flat(1, 2.5)
    for odd in (Flat(1, float("nan")), Flat("one", 2.5), Flat(2**80, 2.5), Flat(1, Decimal("0.1"))):
        assert encoded_or_refused(encode, odd) == encoded_or_refused(Encoder(), odd)


def encoded_or_refused(encode, value):
    try:
        return encode(value)
    except duto.UsageError as error:
        return str(error)


def through_two_hops(annotation, value, app=None):
    app, seen = app or duto.Pipeline(), []

    def passes(body: annotation):
        seen.append(body)
        return body

    app.filter("in", to="middle", name="first")(passes)
    app.filter("middle", to="out", name="second")(passes)
    assert duto.testing.run(app, {"in": [value]}).dead == []
    return seen[1]


@pytest.mark.parametrize("format", [None, "msgpack"])
@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Upload, Upload(data=b"abc")),
        (Upload, Upload(data=b"\xff\0", password="hunter2", site="http://localhost/")),
        (Cat | Dog, Dog(name="Rex")),
        (list[Cat | Dog], [Dog(name="Rex")]),
        (dict[str, Cat | Dog], {"a": Dog(name="Rex"), "b": Cat(name="Tom")}),
        (Owner, Owner(pet=Dog(name="Rex"))),
        (Owner, Owner(pet=Puppy(name="Rex", weeks=3))),
        (Checked, Checked(7)),
        (Path, Path("a b/c.pdf")),
        (Path | str, "a"),
        (Path | str, Path("a")),
        (str | bytes, b"a"),
        (float | Decimal, Decimal("0.10")),
        (Blank, Blank(b"", "\t")),
        (Part, {"data": b""}),
        (Part, {"data": b"a", "separator": "\t"}),
        (Part, {"separator": "\t"}),
        (dict, {SafeString("html"): SafeString("<b>")}),
        (Box[datetime], Box(NOON)),
        (Box[Blank], Box(Blank(b""))),
        (Tree, Tree([Tree([Blank()]), Blank(b"")])),
        (Embedded, Embedded({"a": [VECTOR]})),
        (np.ndarray, np.array([(1, "a")], dtype="i4,U1")),
        (Any, {"deep": [{"vector": VECTOR}], "n": np.int64(3)}),
        (Event, Event(NOON, details={"id": UUID(int=1), "pair": (1, b"")})),
    ],
    ids=lambda each: getattr(each, "__name__", type(each).__name__),
)
def test_a_body_arrives_equal(annotation, value, format):
    app = duto.Pipeline()
    app.pipe("middle", format=format)
    assert outline(through_two_hops(annotation, value, app)) == outline(value)


def test_a_time_in_the_hour_that_daylight_saving_repeats_keeps_its_moment():
    at = datetime(2026, 10, 25, 1, 30, fold=1, tzinfo=ZoneInfo("Europe/Lisbon"))
    assert through_two_hops(Event, Event(at)).at.timestamp() == at.timestamp()


def looped():
    value = []
    value += [value, value]
    return value


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"jobs": [1, object()]}, r"`\['jobs'\]\[1\]` is of type object.*app.codec\(object"),
        (Event(NOON, details={"file": io.BytesIO()}), r"`details\['file'\]` is of type BytesIO"),
        (Event(NOON, details={"state": State.NEW}), r"`details\['state'\]`.*Annotate it as State"),
        (Event(NOON, count="3"), "`count` does not fit its annotation.*Correct"),
        (Event(NOON, count=-1), "`count` does not fit its annotation.*>= 0"),
        (Event("2026-03-14T12:00:00"), "`at` is of type str, but annotated datetime"),
        (Event(NOON, score=float("nan")), '`score` is nan.*format="msgpack"'),
        ({"scores": [None, float("inf")]}, r"`\['scores'\]\[1\]` is inf"),
        (Hidden(token="t"), "`token` would arrive with another value. Do not exclude it"),
        ({"a": np.array([None])}, r"`\['a'\]` cannot be encoded.*tolist"),
        (np.ma.masked_array([1], mask=[True]), "MaskedArray, which cannot travel"),
        ({(1, 2): 3}, "has a key that cannot be written"),
        ({"a": np.float32("nan")}, r"`\['a'\]` is nan.*msgpack"),
        ({"a": {}.keys()}, "Make it a list"),
        ({"$duto": 1, "a": VECTOR}, "has the key '\\$duto'"),
        (looped(), "contains itself"),
        ({"a": VECTOR, "b": looped()}, "contains itself"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_body_is_refused_at_the_send(project, value, words):
    with pytest.raises(duto.DutoError, match=words):
        project.app.pipe("p").send(value)
    assert project.bodies("p") == []


def test_nothing_is_refused_for_a_reader_that_wants_plain_values():
    app = duto.Pipeline()
    app.filter("in", to="out")(lambda plain: [plain, Hidden(token="t")])
    result = duto.testing.run(app, {"in": [Event(NOON, details={"state": State.NEW})]})
    event = {"at": "2026-03-14T12:00:00", "count": 0, "details": {"state": 1}, "score": None}
    assert result.outputs == {"out": [[event, {}]]}


@pytest.mark.parametrize("format", [None, "msgpack", "xml"])
def test_an_excluded_field_travels_in_no_format(format):
    assert b"hunter2" not in Encoder(format, is_read_typed=False)(Hidden(token="hunter2"))[0]


def test_a_union_that_no_body_could_settle_is_refused_at_the_start():
    with pytest.raises(duto.DutoError, match=r"look the same in a body.*give the pipe a type="):
        through_two_hops(list[str | bytes], ["a"])
    app = duto.Pipeline()
    for pipe in ("in", "middle"):
        app.pipe(pipe, type=list[str | bytes])
    assert through_two_hops(list[str | bytes], ["abcd", b"a"], app) == ["abcd", b"a"]


def test_a_note_repeats_no_large_value_and_other_programs_can_pass_over_it():
    body, _, _ = Encoder()(Upload(data=bytes(90_000), password="hunter2"))
    assert len(body) < 121_000
    assert json.loads(body).keys() == {"data", "password", "site", "$duto"}


def test_commands_show_a_body_as_its_library_writes_it(project):
    project.send("p", [Upload(data=b"\xff", password="hunter2")] * 2)
    shown = {"data": "/w==", "password": "**********", "site": None}
    assert project.bodies("p")[0] == shown
    assert json.loads(project.duto("receive", "p", "--limit", 1).stdout) == shown
    path = project.duto("receive", "p", "--out", "files").stdout.strip()
    assert json.loads((project.folder / path).read_text()) == shown


@pytest.mark.parametrize(
    ("annotation", "body", "value"),
    [
        (Blank, b'{"Data": "", "separator": ""}', Blank()),
        (Event, b'{"AT": "2026-03-14T12:00:00", "count": " 2", "score": ""}', Event(NOON, 2)),
        (Upload, b'{"data": "YQ==", "site": ""}', Upload(data=b"YQ==")),
        (Any, b'{"$duto": ["bytes"], "$value": "YQ=="}', {"$duto": ["bytes"], "$value": "YQ=="}),
        (dict[int, date], b'{"1": "2026-03-14"}', {1: NOON.date()}),
        (Checked, b"{}", Checked(3)),
        (Cat | Upload, b'{"Data": "a"}', Upload(data=b"a")),
        (Blank, b'{"data": " YQ== ", "separator": "\\t"}', Blank(b"a")),
        (Upload, b'{"data": " a ", "password": ""}', Upload(data=b"a")),
        (dict[str, Literal["", "a"] | None], b'{"a": ""}', {"a": ""}),
        (list[int | None], b'["2", "null"]', [2, None]),
        (list[Decimal], b"[1.10]", [Decimal("1.1")]),
    ],
)
def test_a_body_with_no_hint_is_read_as_any_program_may_have_meant_it(annotation, body, value):
    assert repr(Decoder(annotation)(body, JSON)) == repr(value)


def test_bare_text_is_a_whole_number_only_if_it_has_one_reading():
    assert [Decoder(int)(text, TEXT) for text in (b"1000", b"1.0", b"1000.000")] == [1000, 1, 1000]
    assert Decoder(float)(b"1.000", TEXT) == 1
    assert Decoder(int | bytes)(b"1.000", TEXT) == b"1.000"
    for annotation in (int, int | None):
        with pytest.raises(BodyError, match=r"'1\.000' could be 1 or 1000"):
            Decoder(annotation)(b"1.000", TEXT)


def test_plain_bodies_load_no_code_for_models_or_tables():
    program = (
        "import sys; from duto.codecs import Decoder, Encoder\n"
        "assert Decoder(dict)(*Encoder()({'a': [None]})) == {'a': [None]}\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {f"duto.codecs.{name}" for name in ("conversion", "rows")}.intersection(loaded)


def to_png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@dataclass
class Cover:
    images: list[Image.Image]


@pytest.mark.parametrize("format", [None, "msgpack"])
def test_a_codec_carries_any_other_type(format):
    def app():
        made = duto.Pipeline()
        made.pipe("middle", format=format)
        made.codec(Image.Image, encode=to_png, decode=lambda png: Image.open(io.BytesIO(png)))
        made.codec(Blank, encode=lambda blank: blank.data.hex(), decode=lambda text: Blank(text))
        return made

    red = Image.new("RGB", (2, 2), "red")
    assert through_two_hops(Image.Image, red, app()).tobytes() == red.tobytes()
    assert through_two_hops(Cover, Cover([red]), app()).images[0].tobytes() == red.tobytes()
    assert through_two_hops(Any, {"a": red}, app())["a"].tobytes() == red.tobytes()
    with pytest.raises(duto.DutoError, match=r"`\[0\]` cannot be encoded.*AttributeError"):
        through_two_hops(list[Blank], [Blank(None)], app())


def test_a_codec_for_a_type_that_travels_by_itself_is_used_inside_containers():
    app = duto.Pipeline()
    app.codec(date, encode=date.toordinal, decode=date.fromordinal)
    assert through_two_hops(dict[str, date], {"a": NOON.date()}, app) == {"a": NOON.date()}


def test_a_codec_that_fails_to_decode_makes_a_dead_letter():
    app = duto.Pipeline()
    app.codec(Image.Image, encode=lambda _: b"junk", decode=lambda b: Image.open(io.BytesIO(b)))
    app.filter("in")(lambda image: None)
    [letter] = duto.testing.run(app, {"in": [Image.new("L", (1, 1))]}).dead
    assert "app.codec(Image)" in letter.error and "UnidentifiedImageError" in letter.error
    assert (letter.body, letter.attempts) == (b"junk", 1)
