"""The part of the survey that imports Duto. It runs in the surveyed folder, and prints JSON."""

import dataclasses
import enum
import inspect
import json
import sys
import typing
from collections.abc import Mapping
from importlib import import_module

import typer

import duto
import duto.cli
import duto.errors
import duto.testing

PROTOCOLS = ("__enter__", "__exit__", "__iter__", "__len__", "__class_getitem__")


def parameters(function):
    if inspect.iscoroutinefunction(function):
        yield "is awaited"
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(given):
        name = parameter.name
        if parameter.kind is parameter.VAR_KEYWORD:
            for options in typing.get_args(parameter.annotation):
                yield from (f"takes {option}=" for option in options.__annotations__)
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                yield f"takes {name}="
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"takes {name} at {position}"
            if parameter.default is parameter.empty:
                yield f"requires {name}"
            else:
                yield f"{name} defaults to {parameter.default!r}"


def describe_class(name, cls, *, is_made_by_users):
    members = [m for m in dir(cls) if not m.startswith("_") or m in PROTOCOLS]
    members = [m for m in members if not hasattr(Exception, m)]
    facts = [f"has {member}" for member in members]
    if issubclass(cls, BaseException):
        facts += [f"is caught as {base.__name__}" for base in cls.__mro__[:-1]]
    if dataclasses.is_dataclass(cls):
        facts += ["is a dataclass", *(f"has {field.name}" for field in dataclasses.fields(cls))]
    if is_made_by_users and inspect.isfunction(cls.__init__):
        facts += parameters(cls.__init__)
    yield name, facts
    for member in members:
        if inspect.isfunction(method := getattr(cls, member)) and member not in PROTOCOLS:
            yield f"{name}.{member}", parameters(method)


def names():
    errors = [name for name, value in vars(duto.errors).items() if inspect.isclass(value)]
    for module in (duto, duto.testing, duto.errors):
        public = errors if module is duto.errors else module.__all__
        yield module.__name__, [f"has {name}" for name in public]
        for name in public:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from describe_class(path, value, is_made_by_users=value is not duto.Pipe)
            else:
                yield path, parameters(value)


def commands(name, command):
    facts = []
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for position, argument in enumerate(arguments):
        facts += [f"takes argument {position}"]
        facts += [f"repeats argument {position}"] * (argument.nargs == -1)
        facts += [f"requires argument {position}"] * argument.required
    for option in command.params:
        for flag in () if option in arguments else option.opts:
            facts += [f"takes {flag}" if option.is_flag else f"takes {flag} VALUE"]
            facts += [f"repeats {flag}"] * option.multiple
            facts += [f"requires {flag}"] * option.required
            facts += [f"{flag} defaults to {option.default}"] * bool(option.default)
    yield f"$ {name}", facts
    for word, below in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", below)


def plain(value):
    """As JSON, with an object's attributes marked by a dot, to tell them from a mapping's keys."""
    if isinstance(value, enum.Enum):
        return value.value
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if not type(value).__module__.startswith("duto"):
        return {f"<{type(value).__name__}>": None}
    found = {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
    return {f".{name}": plain(item) for name, item in found.items() if not callable(item)}


def returned(app, traced):
    pipe = app.pipe("spare")
    yield "Pipeline.pipe", pipe
    yield "Pipeline.status", app.status()
    yield "Pipeline.trace", app.trace(traced)
    yield "Pipe.send", pipe.send("a", key="k", headers={"name": "value"})
    yield "Pipe.send_many", pipe.send_many(["b"])
    yield "Pipe.peek", pipe.peek()
    with pipe.receive() as messages:
        yield "Pipe.receive", list(messages)
    yield "testing.run", duto.testing.run(app, {"orders": ["ab", "x"]})
    yield "Defer", duto.Defer(1).seconds


def main(traced):
    sys.path.insert(0, "")
    app = import_module("app").app
    values = {f"duto.{name}()": plain(value) for name, value in returned(app, traced)}
    with app.start(only="split") as run:
        handle = describe_class("duto.Pipeline.start()", type(run), is_made_by_users=False)
    subjects = [
        *names(),
        *handle,
        *commands("duto", typer.main.get_command(duto.cli._commands(""))),
    ]
    print(json.dumps({"facts": {name: list(facts) for name, facts in subjects}, "values": values}))


if __name__ == "__main__":
    main(sys.argv[1])
