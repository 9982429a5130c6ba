"""A cell gives its one possible value, or an error with its column, its text and the form."""

import dataclasses
import enum
import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Literal, TypedDict
from uuid import UUID

import attrs
import msgspec
import pydantic
import pytest

from duto.codecs import BodyError, Decoder
from duto.model.envelope import JSON

COMMA, SEMICOLON, TAB = "sep=,", "sep=;", "sep=\t"
ID = UUID("0f8fad5b-d9cb-469f-a165-70867728950e")
DAY = date(2026, 3, 14)


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


def model(kind):
    return pydantic.create_model("Row", unit_value=(kind, ...))


def records(kind):
    return [
        dataclasses.make_dataclass("Row", [("unit_value", kind)]),
        attrs.make_class("Row", {"unit_value": attrs.field(type=kind)}),
        msgspec.defstruct("Row", [("unit_value", kind)]),
        TypedDict("Row", {"unit_value": kind}),
        model(kind),
    ]


def decode(record, row, hint=SEMICOLON):
    return Decoder(record)(json.dumps(row).encode(), JSON, hint)


def read(record, cell, hint):
    row = decode(record, {"Unit Value": cell}, hint)
    return row["unit_value"] if isinstance(row, dict) else row.unit_value


def refusal(record, cell, hint):
    with pytest.raises(BodyError) as caught:
        read(record, cell, hint)
    assert "'Unit Value'" in str(caught.value)
    assert repr(cell) in str(caught.value)
    return str(caught.value)


ONE_READING = [
    (int, 2, ["2", "02", "+2", "2.0", "2,00", " 2\u00a0", '="002"', "２"]),
    (int, -1234, ["-1 234", "\u22121\u202f234", "-1'234", "(1,234.00)", "1234-"]),
    (int, 1234567, ["1,234,567", "1.234.567", "12,34,567", "1.234567E+6"]),
    (int, 100000, ["1e+05"]),
    (float, 1234.5, ["1,234.50", "1.234,50", "1 234,5", "1234,500", "1.2345e3"]),
    (float, 0.125, [".125", "0,125", "0.125"]),
    (Decimal, Decimal("19.90"), ["19,90", "+019.90"]),
    (bool, True, ["yes", "Y", "TRUE", "t", "1", "On"]),
    (bool, False, ["no", "N", "False", "0"]),
    (date, DAY, ["2026-03-14", "2026/03/14", "2026-3-14", "14.03.2026", "14/03/2026", "3/14/2026"]),
    (date, DAY, ["Mar 14, 2026", "14-Mar-2026", "Saturday, March 14th, 2026", "14MAR2026"]),
    (date, DAY, ["20260314", "2026年3月14日", "2026-03-14 00:00:00", "3/14/2026 12:00 AM"]),
    (date, date(2026, 3, 3), ["03/03/2026"]),
    (date, date(2028, 2, 29), ["2028-02-29"]),
    (datetime, datetime(2026, 3, 14), ["2026-03-14"]),
    (datetime, datetime(2026, 3, 14, 21, 5), ["14.03.2026 21:05", "Mar 14, 2026, 9:05\u202fPM"]),
    (datetime, datetime(2026, 3, 14, tzinfo=UTC), ["2026-03-14 01:00:00+01", "1773446400"]),
    (datetime, datetime(2026, 3, 14, tzinfo=UTC), ["2026-03-14 00:00:00 UTC"]),
    (time, time(9, 5), ["9:05", "09:05:00", "9:05 am"]),
    (time, time(0, 30, 1, 500000), ["12:30:01,5 a.m."]),
    (timedelta, timedelta(hours=25, minutes=30), ["25:30:00", "1 day, 1:30:00", "PT25H30M"]),
    (UUID, ID, [str(ID), f"{{{str(ID).upper()}}}", ID.hex]),
    (Size, Size.SMALL, ["s", "S", " s ", "Small"]),
    (Level, Level.HIGH, ["2", "02", "2.0", "high"]),
    (Literal["new", "paid"], "paid", ["PAID", " Paid"]),
    (Literal[1, 2], 2, ["2", "+2"]),
    (Literal["\t", ""], "\t", ["\t"]),
    (Literal["\t", ""], "", [""]),
    (Literal["NA", "EU"] | None, "NA", ["NA", "na"]),
    (int | None, None, ["", " ", "NULL", "N/A", "\\N"]),
    (date | None, DAY, ["14/03/2026"]),
    (int | float, 1.5, ["1,5"]),
    (int | Literal["all"], "all", ["All"]),
    (str, " 1.000 ", [" 1.000 "]),
    (str | None, "", [""]),
]


@pytest.mark.parametrize(("kind", "value", "cells"), ONE_READING)
def test_a_cell_with_one_reading_gives_it_whatever_the_separator(kind, value, cells):
    for record in records(kind):
        for hint in (COMMA, SEMICOLON, TAB, None):
            for cell in cells:
                found = read(record, cell, hint)
                assert (found, type(found)) == (value, type(value)), (record, hint, cell)


@pytest.mark.parametrize(
    ("kind", "cell", "readings"),
    [
        (float, "1.234", {COMMA: 1.234, TAB: 1.234, None: 1.234, "sep=; decimal=.": 1.234}),
        (float, "1,234", {COMMA: 1234, SEMICOLON: 1.234, "sep=\t decimal=,": 1.234}),
        (int, "1,000", {COMMA: 1000}),
        (date, "01.02.2026", dict.fromkeys([SEMICOLON, "sep=; decimal=."], date(2026, 2, 1))),
    ],
)
def test_the_table_settles_some_cells_and_the_rest_are_refused(kind, cell, readings):
    others = ["sep=; decimal=.", "sep=\t decimal=,", "sep=, decimal=,", None]
    for record in records(kind):
        for hint in (COMMA, SEMICOLON, TAB, *others):
            if hint in readings:
                assert read(record, cell, hint) == readings[hint]
            else:
                assert "could be" in refusal(record, cell, hint)


@pytest.mark.parametrize(
    ("kind", "cells", "words"),
    [
        (int, ["1.000", "12.500"], "could be 1"),
        (int, ["2.5", "two", "", "1,2,3", "12 34", "#N/A"], "a whole number such as 1234"),
        (int | None, ["-", "#DIV/0!"], "a whole number"),
        (float, ["$5", "12%", "1.2.3", "1,234,5"], "a number such as 1234.5"),
        (bool, ["maybe", "2"], "yes or no"),
        (date, ["01/02/2026"], "could be 2026-02-01 or 2026-01-02"),
        (date, ["14/03/26", "2026-02-30", "46095", "2026-03-14 09:30"], "a date such as"),
        (datetime, ["2026-03-14 25:00", "2026-03-14 09:30 EST"], "a date and time"),
        (time, ["13:00 PM", "0.5"], "a time such as"),
        (UUID, ["0f8fad5b"], "a UUID"),
        (Size, ["medium"], "one of 's', 'l'"),
        (Literal["mb", "MB"], ["Mb"], "could be 'MB' or 'mb'|could be 'mb' or 'MB'"),
    ],
)
def test_any_other_cell_is_refused_with_the_form_expected(kind, cells, words):
    for record in records(kind):
        for hint in (COMMA, SEMICOLON, None):
            for cell in cells:
                message = refusal(record, cell, hint)
                assert any(choice in message for choice in words.split("|"))


def test_a_table_is_spared_what_the_libraries_would_make_of_a_spreadsheets_numbers():
    for record in records(int):
        assert read(record, "9007199254740993.0", COMMA) == 9007199254740993
        for cell in ("1.23457E+15", "1E+15", "1.23E+08"):
            assert "lost digits" in refusal(record, cell, COMMA)
    for record in records(datetime):
        assert read(record, "20260314", COMMA) == datetime(2026, 3, 14)
        assert "a date and time" in refusal(record, "46095.4", COMMA)


@pytest.mark.parametrize(
    ("kind", "cell", "value"),
    [
        (datetime, "86400", datetime(1970, 1, 2, tzinfo=UTC)),
        (int | float, "1.000", 1),
        (int, " 2 ", 2),
        (bytes | None, "", None),
        (bytes | None, " ", None),
        (Size | None, "\t", None),
    ],
)
def test_a_row_with_no_hint_keeps_the_value_that_the_first_release_gave(kind, cell, value):
    for record in records(kind):
        assert read(record, cell, None) == value, record


def test_limits_are_checked_on_the_value_and_reported_with_the_cell():
    limited = records(Annotated[int, msgspec.Meta(ge=10)])[:-1]
    for record in (*limited, model(Annotated[int, pydantic.Field(ge=10)] | None)):
        assert read(record, "1 000", COMMA) == 1000
        for cell in ("7", "07"):
            assert "10" in refusal(record, cell, COMMA)
    short = records(Annotated[str, msgspec.Meta(max_length=2)])[0]
    for record in (short, model(pydantic.constr(max_length=2))):
        assert "2" in refusal(record, "long", COMMA)
    assert "timezone" in refusal(model(pydantic.AwareDatetime), "14.03.2026 9:30", COMMA)
    for record in records(list[int]):
        refusal(record, "1, 2", COMMA)


def test_text_loses_only_the_wrapping_that_a_table_gave_it():
    for record in records(str):
        assert read(record, '="007"', COMMA) == "007"
        assert read(record, '="007"', None) == '="007"'
    for cell in (" key ", ""):
        assert read(model(pydantic.SecretStr), cell, COMMA).get_secret_value() == cell
    assert read(model(pydantic.HttpUrl | None), "", None) is None


@dataclasses.dataclass
class Order:
    name: str
    count: int
    paid: bool = False


def test_rows_of_one_header_are_each_read_for_themselves():
    decoder = Decoder(Order)
    rows = [(["a", "1", "true"], 1, True), (["a", "02", ""], 2, False), (["a", 3, "y"], 3, True)]
    for cells, count, paid in rows:
        body = json.dumps(dict(zip(["name", "count", "paid"], cells, strict=True))).encode()
        assert decoder(body, JSON, COMMA) == Order("a", count, paid)


def test_every_fault_of_a_row_is_named():
    with pytest.raises(BodyError, match=r"'count' has 'x'.*'paid' has 'z'"):
        decode(Order, {"name": "a", "count": "x", "paid": "z"})
    for record in records(int):
        with pytest.raises(BodyError, match=r"'unit_value' \(a whole number.*columns are 'qty'"):
            decode(record, {"qty": "1"})


def test_a_mapping_reads_every_column_alike():
    assert decode(dict[str, int], {"a": "02", "b": "3"}) == {"a": 2, "b": 3}
    with pytest.raises(BodyError, match=r"'b' has '1\.000'"):
        decode(dict[str, int], {"a": "2", "b": "1.000"})


def test_each_alias_of_a_pydantic_field_is_read():
    class Line(pydantic.BaseModel, populate_by_name=True):
        count: int = pydantic.Field(validation_alias=pydantic.AliasChoices("qty", "quantity"))

    for name in ("qty", "Quantity", "count"):
        assert decode(Line, {name: "1 000"}).count == 1000
        with pytest.raises(BodyError, match="could be 1 or 1000"):
            decode(Line, {name: "1.000"})


def test_a_models_own_validators_get_the_text_and_run_once():
    seen = []

    class Line(pydantic.BaseModel):
        count: Annotated[int, pydantic.BeforeValidator(lambda text: text.replace(".", ""))]
        day: date
        price: Annotated[float, pydantic.AfterValidator(lambda price: seen.append(price) or price)]

        @pydantic.field_validator("day", mode="before")
        @classmethod
        def month_first(cls, text):
            return datetime.strptime(text, "%m/%d/%Y").date()

    line = decode(Line, {"count": "1.250", "day": "01/02/2026", "price": "19,90"})
    assert (line.count, line.day, seen) == (1250, date(2026, 1, 2), [19.9])
    assert decode(Line, {"count": "1.000", "day": "01/02/2026", "price": "1"}).count == 1000


def test_a_validator_of_the_whole_row_may_fill_it_in_but_does_not_let_a_guess_through():
    class Line(pydantic.BaseModel):
        count: int
        unit: str

        @pydantic.model_validator(mode="before")
        @classmethod
        def fill_in(cls, row):
            return {"unit": "kg", "count": 0, **row}

    assert decode(Line, {"count": ""}) == Line(count=0, unit="kg")
    with pytest.raises(BodyError, match="could be 1 or 1000"):
        decode(Line, {"count": "1.000"})
