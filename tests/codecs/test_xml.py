"""`format="xml"`, checked against .NET's own XmlMessageFormatter."""

import json
import math
import subprocess
import sys
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, TypedDict
from uuid import UUID

import attrs
import msgspec
import pydantic
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from duto.codecs import XML, BodyError, Decoder, Encoder, Raw, decode
from duto.errors import UsageError
from duto.model.envelope import BYTES, JSON, MAX_NESTING, TEXT
from tests.brokers.transports.msmq.dotnet import compile_program


class Colour(Enum):
    Red = 0
    Green = 1


@dataclass
class Line:
    Sku: str
    Qty: int


@dataclass
class Gift(Line):
    To: str


@dataclass
class Order:
    Id: int
    Note: str | None
    Rank: int | None
    Lines: list[Line]
    Tags: list[str]


@dataclass
class Everything:
    Blank: str
    Paid: bool
    Price: Decimal
    Day: date
    Key: UUID
    Photo: bytes
    Colour: Colour
    First: Line
    Second: Line
    Serials: list[Annotated[int, "long"]]
    Weights: list[float]
    Table: list[list[str]]
    Extra: Any


class Record(TypedDict):
    Id: int
    Name: str
    Sizes: list[int]


class long(int):
    pass


class ArrayOfLong(list):
    pass


KEY = UUID("01234567-89ab-cdef-0123-456789abcdef")
DAY = date(2024, 2, 29)
MOMENT = datetime(2024, 2, 29, 13, 14, 15)
ORDER = Order(7, None, None, [Line("A", 2), Line("B", 1)], [])
EVERYTHING = Everything(
    *(" ", True, Decimal("0.10"), DAY, KEY, b"\xff", Colour.Green, Line("A", 2)),
    *(Gift("G", 1, "Ann"), [1], [1, 2], [["a"]], 3),
)
# The same values as in Bodies.cs, each with its annotation.
VALUES = {
    "text": ("café 日本 😀", str),
    "empty": ("", str),
    "spaces": ("   ", str),
    "line_end": ("\r\n", str),
    "padded": (" x ", str),
    "markup": ("a<b>&\"c'\nd\r\ne\tf\rg]]>&#x1;", str),
    "control": ("a\x01b\x00c\uffff", str),
    "bool": (True, bool),
    "int": (-42, int),
    "long": (9007199254740993, int),
    "small_long": (long(5), int),
    "double": (0.1, float),
    "big_double": (1e21, float),
    "infinity": (-math.inf, float),
    "nan": (math.nan, float),
    "decimal": (Decimal("12.50"), Decimal),
    "utc": (MOMENT.replace(microsecond=123456, tzinfo=UTC), datetime),
    "local": (MOMENT.replace(hour=14, tzinfo=timezone(timedelta(hours=1))), datetime),
    "unspecified": (MOMENT, datetime),
    "day": (DAY, date),
    "guid": (KEY, UUID),
    "bytes": (b"\x00\x01\xfe\xff", bytes),
    "enum": (Colour.Green, Colour),
    "strings": (["a", "", None, " "], list[str | None]),
    "ints": ([1, None], list[int | None]),
    "longs": ([1, 2**40], list[int]),
    "no_longs": (ArrayOfLong(), list[int]),
    "doubles": ([1, 2.5], list[float]),
    "jagged": ([[], [1]], list[list[int]]),
    "mixed": ([1, "a", None, KEY, True], list),
    "lines": ([Line("A", 2)], list[Line]),
    "record": ({"Id": 1, "Name": "n", "Sizes": [2]}, Record),
    "order": (ORDER, Order),
    "everything": (EVERYTHING, Everything),
}
NEED_ANNOTATION = {"day", "enum", "lines", "record", "order", "everything"}


def write(value):
    body, content_type, _ = Encoder("xml")(value)
    assert content_type == XML
    return body


def read(body, annotation=Any):
    return Decoder(annotation, "xml")(body.encode() if isinstance(body, str) else body, BYTES)


def same(found, expected):
    return found == expected or (math.isnan(found) and math.isnan(expected))


@pytest.fixture(scope="module")
def bodies(tmp_path_factory):
    source = Path(__file__).parents[1] / "brokers" / "transports" / "msmq" / "Bodies.cs"
    return compile_program(source, tmp_path_factory.mktemp("dotnet"))


def test_csharp_reads_every_type_that_duto_writes(bodies, tmp_path):
    for name, (value, _) in VALUES.items():
        (tmp_path / f"{name}.xml").write_bytes(write(value))
    verdicts = dict(line.split(" ", 1) for line in bodies("read", tmp_path).splitlines())
    assert verdicts == dict.fromkeys(VALUES, "same")


def test_duto_reads_every_type_that_csharp_writes(bodies, tmp_path):
    bodies("write", tmp_path)
    # A member is built as its annotation, not as the subclass that was sent.
    expected = VALUES | {"everything": (replace(EVERYTHING, Second=Line("G", 1)), Everything)}
    for name, (value, annotation) in expected.items():
        body = (tmp_path / f"{name}.xml").read_bytes()
        assert same(read(body, annotation), value), name
        assert name in NEED_ANNOTATION or same(read(body), value), name
    order = (tmp_path / "order.xml").read_bytes()
    assert read(order.replace(b"\n", b"\r\n"), Order) == ORDER
    lines = [{"Sku": "A", "Qty": "2"}, {"Sku": "B", "Qty": "1"}]
    assert read(order) == {"Id": "7", "Rank": None, "Lines": lines, "Tags": ""}


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary()
    | st.uuids()
    | st.datetimes()
)


@settings(deadline=None, derandomize=True, database=None, max_examples=300)
@given(st.recursive(SCALARS, lambda s: st.lists(s) | st.dictionaries(st.text(min_size=1), s)))
@example([2**53 + 1, 0.0])
def test_plain_values_come_back_as_they_went(value):
    assert read(write(value)) == value


@pytest.mark.parametrize(
    ("body", "annotation", "expected"),
    [
        ("<dateTime>9999-12-31T23:59:59.9999999</dateTime>", Any, datetime.max),
        ("<char>97</char>", str, "a"),
        ("<unsignedByte>3</unsignedByte>", Any, 3),
        ("<decimal>1.5</decimal>", float, 1.5),
        ("<string>3</string>", int, 3),
        ("<int>3</int>", str, "3"),
        ("<string>é</string>", bytes, "é".encode()),
        ('<string>{"Sku": "A", "Qty": 2}</string>', Line, Line("A", 2)),
        ('<Line xmlns="urn:shop" Sku="A"><Qty> 2 </Qty><New>x</New></Line>', Line, Line("A", 2)),
        ("<string><![CDATA[&#x1;<\r]]></string>", str, "&#x1;<\r"),
        ('<?xml version="1.0" encoding="utf-16"?><string>é</string>', str, "é"),
        ("<string>é\r</string>".encode("utf-16"), str, "é\r"),
        ("<string>é\r</string>".encode("utf-8-sig"), str, "é\r"),
        (b'<?xml version="1.0" encoding="iso-8859-1"?><string>\xe9</string>', str, "é"),
    ],
)
def test_other_bodies_that_dotnet_programs_send(body, annotation, expected):
    assert read(body, annotation) == expected


def test_every_kind_of_model_uses_dotnet_names():
    class Struct(msgspec.Struct, rename="pascal"):
        sku: str
        sizes: list[int]

    class Model(pydantic.BaseModel):
        sku: str = pydantic.Field(alias="Sku")
        sizes: list[int] = pydantic.Field(alias="Sizes")

    @attrs.define
    class Attrs:
        Sku: str
        Sizes: list[int]

    for value in Struct("1", [2]), Model(Sku="1", Sizes=[2]), Attrs("1", [2]):
        assert b"<Sku>1</Sku><Sizes><int>2</int></Sizes>" in write(value)
        assert read(write(value), type(value)) == value


def test_members_are_read_whatever_their_case():
    @dataclass
    class Row:
        order_id: int

    assert read("<Row><OrderId>1</OrderId></Row>", Row) == Row(1)


@pytest.mark.parametrize(
    ("body", "annotation", "reason"),
    [
        ('<!DOCTYPE s [<!ENTITY a "b">]><string>&a;</string>', str, "DOCTYPE"),
        ('<!DOCTYPE s SYSTEM "absent.dtd"><string />', str, "DOCTYPE"),
        ("<string>&a;</string>", str, "undefined entity"),
        ("<string>&#xD800;</string>", str, "invalid character"),
        ("<string>cut", str, "no element found"),
        ("", Any, "no element found"),
        (b'<?xml version="1.0" encoding="none"?><string>\xe9</string>', str, "encoding"),
        ("<a>" * 5000 + "</a>" * 5000, Any, "nested more than"),
        ("<int>x</int>", Any, "<int> holds 'x'"),
        ("<base64Binary>*</base64Binary>", bytes, "not a base64Binary"),
        ("<Line><Sku>A</Sku></Line>", Line, "missing required field `Qty`"),
        ("<Line><Sku>A</Sku><Qty>1</Qty></Line>", str, "Expected `str`"),
        ("<Line><Sku>A</Sku><Qty>1</Qty></Line>", list[str], "Expected `array`"),
        ("<int>1</int>", Line, "does not fit Line"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_is_refused_with_the_reason(body, annotation, reason):
    with pytest.raises(BodyError, match=reason):
        read(body, annotation)


@pytest.mark.parametrize(
    "value",
    [object(), timedelta(1), {1: 2}, 2**96, Decimal("NaN"), "\ud800"],
    ids=lambda v: type(v).__name__,
)
def test_a_value_that_dotnet_cannot_hold_is_refused(value):
    with pytest.raises(UsageError, match="cannot be sent"):
        write(value)


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"a": inner}])
def test_nesting_has_the_same_limit_both_ways(wrap):
    value = 1
    for _ in range(MAX_NESTING):
        value = wrap(value)
    assert read(write(value)) == value
    with pytest.raises(UsageError, match="nested more than"):
        write(wrap(value))


def test_a_list_that_contains_itself_is_refused():
    loop = []
    loop += [loop, loop]
    with pytest.raises(UsageError, match="contains itself"):
        write(loop)


def test_the_content_type_and_the_format_decide_what_is_xml():
    body = write("a")
    assert decode(body, XML) == decode(body, TEXT, "xml") == decode(body, "text/xml", "xml") == "a"
    assert decode(b"a", TEXT, "xml") == decode(b'"a"', JSON, "xml") == "a"
    assert decode(body, "application/xml") == body
    assert write(Raw(b"a", TEXT)) == write(Raw(b'"a"', JSON)) == body


def test_xml_is_imported_only_when_used():
    code = "import sys, duto.cli.bodies; sys.exit('defusedxml' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_commands_show_xml_bodies_as_values(project):
    project.write(
        """
        app.pipe("in", format="xml")
        app.pipe("out", format="xml")

        @dataclass
        class Line:
            Sku: str
            Qty: int

        @app.filter("in", to="out")
        def spell(line: Line):
            yield from (line.Sku, line.Qty, float("inf"), line)
        """
    )
    project.app.pipe("in", format="xml").send_many([Line("é", 2), "no line"])
    project.drain(code=3)
    printed = project.duto("receive", "out").stdout.splitlines()
    assert printed[:3] == ["é", "2", "inf"]
    assert json.loads(printed[3]) == {"Sku": "é", "Qty": "2"}
    assert [letter["body"] for letter in project.dead("in")] == ["no line"]
    assert "body:  no line" in project.duto("dead", "list", "in").stdout


def test_xml_travels_on_every_broker(anywhere):
    pipe = anywhere.app.pipe("in", format="xml")
    pipe.send([MOMENT, "a\r\x00"])
    assert [message.body for message in pipe.peek()] == [[MOMENT, "a\r\x00"]]
