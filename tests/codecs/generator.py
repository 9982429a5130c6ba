"""Random annotated types, with every field option of four libraries, and values for them."""

import dataclasses
import enum
import functools
import ipaddress
import itertools
import operator
import pathlib
import random
import typing
import uuid
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal

import attrs
import msgspec
import numpy as np
import pydantic
from pydantic import AliasChoices, AliasPath, ConfigDict, Field


class Markup(str):
    """As Django's SafeString."""

    def __str__(self):
        return self


class Point:
    """Travels only by a codec."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __eq__(self, other):
        return isinstance(other, Point) and vars(self) == vars(other)


Colour = enum.Enum("Colour", {"RED": "red", "NONE": "", "TAB": "\t"})
Level = enum.IntEnum("Level", "LOW HIGH")
Size = enum.StrEnum("Size", "SMALL LARGE")
Ratio = enum.Enum("Ratio", {"HALF": 0.5, "WHOLE": 1, "PAIR": (1, 2)})
Access = enum.Flag("Access", "READ WRITE")

TEXTS = [
    "",
    " ",
    "\t",
    " a ",
    "null",
    "1.000",
    "007",
    "[1]",
    '{"a":1}',
    "abcd",
    "é\0𝄞",
    "2026-03-14",
]
BYTES = [b"", b" ", b"abcd", b"\xff\x00\xfe", b"[1]"]
MOMENT = datetime(2026, 3, 14, 1, 2, 3, 456789)
HASHABLE = {
    str: TEXTS,
    int: [0, -1, 2**53 + 1],
    date: [date(2026, 3, 14), date.min],
    uuid.UUID: [uuid.UUID(int=7)],
    Size: list(Size),
    Level: list(Level),
}
SCALARS = HASHABLE | {
    bool: [True, False],
    float: [0.0, 1.0, -2.5e-300, 0.1],
    bytes: BYTES,
    bytearray: [bytearray(b"\xff")],
    Decimal: [Decimal("1.10"), Decimal("-1E+30")],
    datetime: [MOMENT, *(MOMENT.replace(tzinfo=z) for z in (UTC, timezone(timedelta(hours=-3))))],
    time: [time(), time(23, 59, 59, 1)],
    timedelta: [timedelta(), timedelta(days=-400, microseconds=1)],
    pathlib.Path: [pathlib.Path("a b/c.pdf"), pathlib.Path(), pathlib.Path("[1]")],
    pathlib.PureWindowsPath: [pathlib.PureWindowsPath("C:/a")],
    ipaddress.IPv4Address: [ipaddress.IPv4Address("192.0.2.1")],
    Fraction: [Fraction(1, 3)],
    complex: [1 + 2j],
    Markup: list(map(Markup, TEXTS)),
    Colour: list(Colour),
    Ratio: list(Ratio),
    Access: [Access.READ, Access.READ | Access.WRITE],
    Literal["", "\t", " a"]: ["", "\t", " a"],
    Literal[1, Size.SMALL]: [1, Size.SMALL],
    pydantic.SecretStr: [pydantic.SecretStr("hunter2"), pydantic.SecretStr("")],
    pydantic.SecretBytes: [pydantic.SecretBytes(b"\xff")],
    pydantic.AnyUrl: [pydantic.AnyUrl("http://localhost/a?b=c")],
    np.ndarray: [np.arange(6, dtype="f4").reshape(2, 3).T, np.array([np.nan]), np.zeros(0, "U3")],
    np.float32: [np.float32(0.1)],
    Point: [Point(1, b"\xff"), Point((MOMENT,), None)],
}
UNANNOTATED = [
    None,
    1,
    "a",
    [1.5, {"a": None}],
    (1, (2,)),
    {1: b"\xff"},
    MOMENT,
    {"a": {Decimal(1)}},
]


class Generator:
    """Each method gives an annotation, and a function that makes a value of it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.may_be_refused = False
        """A field was marked as never to be written."""
        self._numbers = itertools.count()

    def any_type(self, depth=3, *, in_model=False):
        makers = [self.scalar] * 3
        if depth:
            makers += [self.container, self.container, self.union, self.model, self.model]
        if in_model:
            makers.append(lambda *_: (Any, lambda: self.random.choice(UNANNOTATED)))
        return self.random.choice(makers)(depth - 1, in_model)

    def scalar(self, depth=0, in_model=False, among=SCALARS):
        annotation = self.random.choice(list(among))
        return annotation, lambda: self.random.choice(among[annotation])

    def container(self, depth, in_model):
        item, make = self.any_type(depth, in_model=in_model)
        other, make_other = self.any_type(depth, in_model=in_model)
        key, make_key = self.scalar(among=HASHABLE)

        def some(make=make):
            return [make() for _ in range(self.random.randrange(3))]

        def entries():
            return {make_key(): value for value in some()}

        typed_dict = typing.TypedDict(self._name(), {"a": item, "B b": typing.NotRequired[other]})
        return self.random.choice(
            [
                (list[item], some),
                (typing.Sequence[item], some),
                (tuple[item, ...], lambda: tuple(some())),
                (tuple[item, other], lambda: (make(), make_other())),
                (deque[item], lambda: deque(some())),
                (set[key], lambda: set(some(make_key))),
                (frozenset[key], lambda: frozenset(some(make_key))),
                (dict[key, item], entries),
                (OrderedDict[key, item], lambda: OrderedDict(entries())),
                (defaultdict[key, list[item]], lambda: defaultdict(list, {make_key(): some()})),
                (Counter[key], lambda: Counter(some(make_key))),
                (Annotated[item, "a remark"], make),
                (typing.Optional[item], lambda: self.random.choice([None, make()])),  # noqa: UP045
                *[(typed_dict, lambda: {"a": make(), "B b": make_other()})] * (not in_model),
            ]
        )

    def union(self, depth, in_model):
        """Outside a model, nothing but their classes could tell two members apart."""
        if in_model or depth == 2:
            options = [self.any_type(min(depth, 1), in_model=in_model) for _ in range(2)]
            if not in_model:
                options = [
                    self.scalar(),
                    self.random.choice([self.scalar, self.model])(depth, False),
                ]
        else:
            libraries = [self.dataclass, self.attrs, self.pydantic]
            fields = self._fields(depth)
            options = [self.random.choice(libraries)(fields) for _ in range(2)]
        annotation = functools.reduce(lambda a, b: typing.Union[a, b], [a for a, _ in options])  # noqa: UP007
        return annotation, lambda: self.random.choice(options)[1]()

    def model(self, depth, in_model=False):
        libraries = [self.dataclass, self.attrs, self.struct, self.pydantic] * 2
        libraries += [self.named_tuple, self.root_model]
        return self.random.choice(libraries)(self._fields(depth))

    def _fields(self, depth):
        count = self.random.randint(1, 3)
        return {f"field_{n}": self.any_type(depth, in_model=True) for n in range(count)}

    def _name(self):
        return f"Model{next(self._numbers)}"

    def _flags(self, *names):
        return {name: self.random.random() < 0.5 for name in names if self.random.random() < 0.4}

    def _maker(self, cls, fields, arguments=None, later=(), **more):
        """`later` are the fields that the constructor does not take."""

        def make():
            values = {name: make_value() for name, (_, make_value) in fields.items()}
            given = {(arguments or {}).get(n, n): v for n, v in values.items() if n not in later}
            model = cls(**given, **more)
            for name in later:
                object.__setattr__(model, name, values[name])
            return model

        return cls, make

    def dataclass(self, fields):
        declared, later, namespace, more = [], [], {}, {}
        for name, (annotation, make) in fields.items():
            options = self._flags("init", "repr", "compare", "hash") | {"kw_only": True}
            if self.random.random() < 0.3:
                options["default_factory"] = make
            later += [name] * (options.get("init") is False)
            declared.append((name, annotation, dataclasses.field(**options)))
        match self.random.randrange(8):
            case 0:
                declared.append(("seed", dataclasses.InitVar[int]))
                namespace, more = {"__post_init__": lambda self, seed: None}, {"seed": 1}
            case 1:
                declared.append(("count", int, 1))
                namespace = {"__post_init__": lambda s: object.__setattr__(s, "count", s.count + 1)}
            case 2:
                declared.append(("shared", typing.ClassVar[int], 1))
        flags = self._flags("frozen", "slots", "eq")
        cls = dataclasses.make_dataclass(self._name(), declared, namespace=namespace, **flags)
        return self._maker(cls, fields, later=later, **more)

    def attrs(self, fields):
        declared, arguments, later, renamed = {}, {}, [], {}
        for name, (annotation, make) in fields.items():
            options = self._flags("init", "repr", "eq") | {"kw_only": True, "type": annotation}
            match self.random.randrange(6):
                case 0:
                    options["alias"] = arguments[name] = f"{name}_alias"
                case 1:
                    arguments[f"_{name}"], name = name, f"_{name}"
                case 2:
                    options["factory"] = make
                case 3 if options.get("init", True):
                    options["validator"] = lambda *_: None
            later += [name] * (options.get("init") is False)
            declared[name], renamed[name] = attrs.field(**options), (annotation, make)
        if self.random.random() < 0.2:
            declared["doubled"] = attrs.field(type=int, default=1, converter=lambda n: 2 * n)
        cls = attrs.make_class(self._name(), declared, **self._flags("frozen", "slots", "eq"))
        return self._maker(cls, renamed, arguments, later)

    def struct(self, fields):
        declared = []
        for name, (annotation, make) in fields.items():
            options = self.random.choice([{}, {"name": name.upper()}, {"default_factory": make}])
            declared.append((name, annotation, msgspec.field(**options)))
        flags = self._flags("omit_defaults", "frozen", "tag", "forbid_unknown_fields", "eq", "gc")
        flags |= self._flags("array_like", "rename")
        flags["rename"] = "camel" if flags.get("rename") else None
        declared.append(("limit", Annotated[int, msgspec.Meta(ge=0)], 0))
        if not flags.get("array_like"):
            declared.append(("unset", int | msgspec.UnsetType, msgspec.UNSET))
        cls = msgspec.defstruct(self._name(), declared, kw_only=True, **flags)
        return self._maker(cls, fields)

    def pydantic(self, fields):
        declared = {}
        for name, (annotation, make) in fields.items():
            options = self.random.choice(
                [
                    *[{}, {"default_factory": make}, {"frozen": True}, {"repr": False}],
                    *[{"alias": name.upper()}, {"serialization_alias": name.title()}],
                    {"validation_alias": AliasPath("inner", name)},
                    {"validation_alias": AliasChoices(f"{name}_1", f"{name}_2")},
                    *[{"exclude": True}] * (self.random.random() < 0.1),
                ]
            )
            self.may_be_refused |= "exclude" in options
            declared[name] = (annotation, Field(**options))
        declared |= self.random.choice(
            [
                *[{}] * 4,
                {"strict": (date, Field(date.min, strict=True))},
                {"text": (pydantic.Json[list[int]], Field("[1]", validate_default=True))},
                {"coded": (pydantic.Base64Bytes, Field(b"/w==", validate_default=True))},
                {"grown": (Annotated[int, pydantic.AfterValidator(operator.neg)], 1)},
                {"shown": (Annotated[float, pydantic.PlainSerializer("${:.1f}".format)], 1.25)},
            ]
        )
        config = ConfigDict(
            arbitrary_types_allowed=True, **self._flags("frozen", "use_enum_values")
        )
        config["extra"] = self.random.choice(["ignore", "allow", "forbid"])
        config["ser_json_bytes"] = self.random.choice(["utf8", "base64", "hex"])

        class Base(pydantic.BaseModel):
            model_config = config
            _remark: str = ""

            if self.random.random() < 0.3:
                area = pydantic.computed_field(property(lambda _: 4), return_type=int)

        try:
            cls = pydantic.create_model(self._name(), __base__=Base, **declared)
        except pydantic.PydanticUserError:  # It forbids some dataclasses under extra="allow".
            return self.dataclass(fields)

        def make():
            # Unvalidated, since pydantic has no schema for the other libraries' classes.
            model = cls.model_construct(**{name: each() for name, (_, each) in fields.items()})
            vars(model).update({"text": [1]} if "text" in declared else {})
            model._remark = self.random.choice(["", "", "changed"])
            if config["extra"] == "allow":
                model.model_extra["more"] = self.random.choice(UNANNOTATED)
            return model

        return cls, make

    def root_model(self, fields):
        annotation, make = self.random.choice(
            [(bytes, lambda: self.random.choice(BYTES)), (list[date], lambda: [date.max])]
        )
        cls = type(self._name(), (pydantic.RootModel[annotation],), {})
        return cls, lambda: cls(make())

    def named_tuple(self, fields):
        if self.random.random() < 0.2:
            _, make = self.scalar(among={bytes: BYTES, datetime: [MOMENT]})
            return self._maker(namedtuple(self._name(), "only"), {"only": (Any, make)})
        cls = typing.NamedTuple(self._name(), [(n, each) for n, (each, _) in fields.items()])
        return self._maker(cls, fields)


def outline(value):
    """Plain data that is equal just when two values are, with no help from Duto."""
    cls = type(value)
    if isinstance(value, np.ndarray):
        return "array", value.dtype, value.shape, value.tobytes()
    if isinstance(value, pydantic.BaseModel):
        return cls, outline([vars(value), value.model_extra or {}, value.__pydantic_private__])
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls) if field.compare]
    elif attrs.has(cls):
        names = [field.name for field in attrs.fields(cls) if field.eq]
    else:
        names = getattr(cls, "__struct_fields__", None) or getattr(cls, "_fields", None)
    if names is not None:
        return cls, [outline(getattr(value, name)) for name in names]
    if isinstance(value, dict):
        return {key: outline(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return cls, list(map(outline, value))
    return value
