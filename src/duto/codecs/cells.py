"""Reading a cell as people and spreadsheets write it.

A reader gives the cell in the one spelling that msgspec and pydantic both take, or `None` if it
does not know the form. It raises `Doubt` rather than choose between two readings.
"""

import re
from collections.abc import Callable
from datetime import date, time
from decimal import Decimal
from typing import Any, NamedTuple, Self
from uuid import UUID


class Doubt(Exception):
    """Why a cell has no certain reading."""


class Dialect(NamedTuple):
    """What is known of the table that a row came from."""

    separator: str | None = None
    """`None` if the row is not known to come from a table."""
    decimal_mark: str = "."

    @classmethod
    def usual(cls, separator: str) -> Self:
        # Spreadsheets separate with semicolons where the comma is the decimal mark.
        return cls(separator, "," if separator == ";" else ".")

    @classmethod
    def of(cls, hint: str | None) -> Self:
        found = re.fullmatch(r"sep=(.)(?: decimal=([.,]))?", hint or "", re.DOTALL)
        if not found:
            return cls()
        return cls(found[1], found[2]) if found[2] else cls.usual(found[1])

    @property
    def hint(self) -> str:
        is_usual = self == self.usual(self.separator or "")
        return f"sep={self.separator}" + ("" if is_usual else f" decimal={self.decimal_mark}")


Reader = Callable[[str, Dialect], Any]

NO_VALUE = frozenset(["null", "none", "nan", "nat", "na", "n/a", "<na>", "\\n"])
_FLAGS = {
    **dict.fromkeys(["true", "t", "yes", "y", "on", "1", "1.0"], "true"),
    **dict.fromkeys(["false", "f", "no", "n", "off", "0", "0.0"], "false"),
}
_LOOK_ALIKES = str.maketrans(
    {
        **dict.fromkeys("\u00a0\u2007\u2009\u202f", " "),
        **dict.fromkeys("\u2010\u2011\u2013\u2212", "-"),
        **dict.fromkeys("\u200b\u200e\u200f\ufeff"),
        **{chr(ord(narrow) + 0xFEE0): narrow for narrow in "0123456789+,-./:"},
        "\u2019": "'",
    }
)

# The patterns compile on first use, since most programs never meet such a cell.
_NUMBER = r"""(?ax)
    (?P<sign>[-+]?)
    (?P<whole>\d*
        | [1-9]\d{0,2} (?P<group>[ ',.]) \d{3} (?:(?P=group)\d{3})*
        | [1-9]\d? (?P<lakh>,) (?:\d\d,)+ \d{3})
    (?:(?P<mark>[.,]) (?P<fraction>\d*))?
    (?P<exponent>[eE][-+]?\d{1,3})?"""
_FRACTION_OR_THOUSANDS = r"(?a)[-+]?[1-9]\d{0,2}([.,])\d{3}"
_CLOCK = r"""(?aix)
    (?P<hour>\d\d?) (?::(?P<minute>\d\d) (?::(?P<second>\d\d) (?:[.,](?P<fraction>\d+))?)?)?
    [ ]?(?:(?P<half>[ap])\.?m\.?)?
    [ ]?(?P<utc>z|utc|gmt)? (?:(?P<offset>[-+]\d\d):?(?P<offset_minutes>\d\d)?)?"""
_DAY = r"""(?aix)
    (?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?[ ])?
    (\d{1,4}|[a-z]{3,9}) (?:st|nd|rd|th)? ([-/.,年 ]{1,2}|(?=[a-z]))
    (\d\d?|[a-z]{3,9}) (?:st|nd|rd|th)? (?:[-/.,月 ]{1,2}|(?<=[a-z]))
    (\d{1,4}) [.日]?
    (?:(?:T|,?[ ]+(?:at[ ])?) (.+))?"""
_COMPACT_DAY = r"(?a)((?:19|20)\d\d)(\d\d)(\d\d)(?:T?(\d\d)(\d\d)(\d\d)?(Z?))?"
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, None)
}


def unwrapped(cell: str) -> str:
    """Exports write ="007" so that Excel keeps the zeros."""
    found = cell.startswith('="') and re.fullmatch(r'="([^"]*)"', cell)
    return found[1] if found else cell


def tidied(text: str) -> str:
    text = unwrapped(text)
    return (text if text.isascii() else text.translate(_LOOK_ALIKES)).strip()


def decimal_mark_of(cell: str) -> str | None:
    """The decimal mark that a number shows: "" if it shows none, and `None` for other text."""
    text = _signed(tidied(cell))
    if re.fullmatch(_FRACTION_OR_THOUSANDS, text):
        return ""
    parts = _number_parts(text)
    if parts is None:
        return None
    return parts["mark"] or {",": ".", ".": ","}.get(parts["group"], "")


def _signed(text: str) -> str:
    """Accounts write a negative amount as (5.00) or 5.00-."""
    if text.startswith("(") and text.endswith(")"):
        return "-" + text[1:-1]
    return "-" + text[:-1] if text.endswith("-") else text


def _number_parts(text: str) -> re.Match[str] | None:
    parts = re.fullmatch(_NUMBER, text)
    if not parts or not (parts["whole"] or parts["fraction"]):
        return None
    return None if parts["mark"] and parts["mark"] in (parts["group"], parts["lakh"]) else parts


def doubt_of_zeros(text: str) -> Doubt | None:
    """For a whole number such as 1.000, which the libraries would take as 1."""
    if text.endswith(".000") and re.fullmatch(_FRACTION_OR_THOUSANDS, text):
        return _fraction_or_thousands(text, ".")
    return None


def _fraction_or_thousands(text: str, mark: str) -> Doubt:
    fraction = text.replace(mark, ".").rstrip("0").rstrip(".")
    return Doubt(f"could be {fraction} or {text.replace(mark, '')}")


def _number(text: str, dialect: Dialect, *, may_be_fraction: bool) -> str | None:
    text = _signed(text)
    if lone := re.fullmatch(_FRACTION_OR_THOUSANDS, text):
        mark = lone[1]
        if mark == "," and dialect == Dialect.usual(","):
            text = text.replace(",", "")
        elif not may_be_fraction or mark != dialect.decimal_mark or mark == dialect.separator:
            raise _fraction_or_thousands(text, mark)
    parts = _number_parts(text)
    if parts is None:
        return None
    whole = re.sub(r"\D", "", parts["whole"]).lstrip("0") or "0"
    fraction = "." + parts["fraction"] if parts["fraction"] else ""
    return f"{parts['sign'].strip('+')}{whole}{fraction}{parts['exponent'] or ''}"


def read_number(text: str, dialect: Dialect) -> str | None:
    return _number(text, dialect, may_be_fraction=True)


def read_whole_number(text: str, dialect: Dialect) -> str | None:
    spelled = _number(text, dialect, may_be_fraction=False)
    if spelled is None:
        return None
    number = Decimal(spelled)
    if number != number.to_integral_value():
        raise Doubt("is not whole")
    # A spreadsheet shortens numbers of twelve digits, and any that its column is too narrow for.
    hides_digits = number.adjusted() >= len(number.as_tuple().digits)
    if hides_digits and (number.adjusted() >= 11 or re.search(r"\.\d+E\+", spelled)):
        raise Doubt("may have lost digits in a spreadsheet")
    return f"{number.to_integral_value():f}"


def read_flag(text: str, dialect: Dialect) -> str | None:
    return _FLAGS.get(text.lower())


def read_uuid(text: str, dialect: Dialect) -> str | None:
    digits = text.lower().removeprefix("urn:uuid:").strip("{}").replace("-", "")
    return str(UUID(digits)) if re.fullmatch("[0-9a-f]{32}", digits) else None


def read_time(text: str, dialect: Dialect) -> str | None:
    clock = re.fullmatch(_CLOCK, text)
    if not clock or not (clock["minute"] or clock["half"]):
        return None
    hour = int(clock["hour"])
    if clock["half"]:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + (12 if clock["half"] in "pP" else 0)
    try:
        spelled = time(hour, int(clock["minute"] or 0), int(clock["second"] or 0)).isoformat()
    except ValueError:
        return None
    if clock["fraction"]:
        spelled += "." + clock["fraction"]
    if clock["offset"]:
        return f"{spelled}{clock['offset']}:{clock['offset_minutes'] or '00'}"
    return spelled + ("Z" if clock["utc"] else "")


def _year_month_day(first: str, mark: str, second: str, third: str, dialect: Dialect) -> date:
    def month(name: str) -> int:
        return _MONTHS.get(name.lower()) or int(name)

    if len(first) == 4 and first.isdigit():
        return date(int(first), month(second), int(third))
    if len(third) != 4:
        raise Doubt("has no year of four digits")
    year, one, other = int(third), month(first), month(second)
    if first.isalpha() or other > 12:
        return date(year, one, int(second))
    # The places whose spreadsheets write semicolons put the day first in a date with dots.
    is_day_first = second.isalpha() or one > 12 or (mark[:1], dialect.separator) == (".", ";")
    if not is_day_first and one != other:
        raise Doubt(f"could be {date(year, other, one)} or {date(year, one, other)}")
    return date(year, other, int(first))


def _day_and_time(text: str, dialect: Dialect) -> tuple[date, str] | None:
    try:
        if compact := re.fullmatch(_COMPACT_DAY, text):
            day = date(int(compact[1]), int(compact[2]), int(compact[3]))
            rest = compact[4] and f"{compact[4]}:{compact[5]}:{compact[6] or '00'}{compact[7]}"
        elif found := re.fullmatch(_DAY, text):
            day, rest = _year_month_day(found[1], found[2], found[3], found[4], dialect), found[5]
        else:
            _refuse_day_count(text)
            return None
    except ValueError:
        raise Doubt("is not a day of the calendar") from None
    clock = read_time(rest or "0:00", dialect)
    return (day, clock) if clock else None


def _refuse_day_count(text: str) -> None:
    """The libraries take any number as seconds since 1970, but a spreadsheet counts days."""
    if text != "0" and re.fullmatch(r"\+?\d{1,8}([.,]\d+)?", text):
        raise Doubt("is a bare number")


def read_date(text: str, dialect: Dialect) -> str | None:
    found = _day_and_time(text, dialect)
    if found and not re.fullmatch(r"00:00:00(\.0+)?([-+Z].*)?", found[1]):
        raise Doubt("has a time of day")
    return found[0].isoformat() if found else None


def read_datetime(text: str, dialect: Dialect) -> str | None:
    found = _day_and_time(text, dialect)
    return f"{found[0]}T{found[1]}" if found else None


def read_duration(text: str, dialect: Dialect) -> str | None:
    found = re.fullmatch(r"(?a)(?:(\d+) days?,? )?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)", text)
    if found:
        return f"P{found[1] or 0}DT{found[2]}H{found[3]}M{found[4]}S"
    return read_number(text, dialect)


def choice_reader(values: list[Any], names: dict[str, Any]) -> Reader:
    """Reads one of an enum's or a literal's values, or else the name of an enum's member."""

    def read_choice(text: str, dialect: Dialect) -> Any:
        for spellings in ([(str(value), value) for value in values], names.items()):
            matches = [value for spelling, value in spellings if spelling == text] or [
                value for spelling, value in spellings if spelling.casefold() == text.casefold()
            ]
            if len(set(matches)) > 1:
                raise Doubt(f"could be {matches[0]!r} or {matches[1]!r}")
            if matches:
                return matches[0]
        if any(type(value) is int for value in values):
            whole = read_whole_number(text, dialect)
            return next((value for value in values if repr(value) == whole), None)
        return None

    return read_choice
