"""What a filter's code takes and gives, read from its signature."""

import inspect
import typing
from abc import ABC
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from duto.codecs import Decoder
from duto.errors import UsageError
from duto.message import Message
from duto.plan import FilterSpec, Plan

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Filter(ABC):  # noqa: B024 - `process` has no fixed signature to declare.
    """A filter that is built once per worker process.

    Define `process`, and optionally `__init__` and `close`. `process` and `close` may be async.
    """


class Parameter(NamedTuple):
    decode: Decoder
    wants_message: bool


def function_of(code: Any) -> Callable[..., Any]:
    """The function that a filter's messages are passed to."""
    function = getattr(code, "process", None) if inspect.isclass(code) else code
    if not callable(function):
        raise UsageError(
            f"{getattr(code, '__name__', code)!r} cannot be a filter. "
            "Give a function, or a class with a `process` method."
        )
    if not (inspect.isroutine(function) or isinstance(function, partial)):
        function = function.__call__
    return typing.cast("Callable[..., Any]", function)


def is_async(code: Any) -> bool:
    function = function_of(code)
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


class Signature:
    """Refuses, in words, code that cannot serve as this filter."""

    def __init__(self, spec: FilterSpec, code: Any, format: str | None, of_format: str | None):
        self._who = f"Filter {spec.name!r}"
        function = function_of(code)
        parameters = list(inspect.signature(function).parameters.values())
        if inspect.isclass(code):
            self._check_constructor(code)
            if inspect.isfunction(inspect.getattr_static(code, "process")):
                parameters = parameters[1:]
        self._namespace = getattr(
            inspect.unwrap(getattr(function, "func", function)), "__globals__", {}
        )
        annotations = self._annotations(parameters, is_join=spec.of is not None)
        first = annotations[0]
        if spec.batch is not None or spec.of is not None:
            first = self._item_of(first, "a join" if spec.of else "a batch filter")
        self.input = self._parameter(first, format)
        self.original = self._parameter(annotations[1], of_format) if annotations[1:] else None
        self._check_result(spec, function)

    @classmethod
    def in_plan(cls, plan: Plan, spec: FilterSpec, code: Any) -> "Signature":
        of_format = plan.pipes[spec.of].format if spec.of else None
        return cls(spec, code, plan.pipes[spec.pipe].format, of_format)

    def _check_constructor(self, code: type) -> None:
        try:
            inspect.signature(code).bind()
        except TypeError as error:
            raise UsageError(
                f"{self._who} is built with no arguments, but its __init__ is {error}. "
                "Give it a default."
            ) from None

    def _annotations(self, parameters: list[inspect.Parameter], *, is_join: bool) -> list[Any]:
        given = [p for p in parameters if p.kind in _POSITIONAL][: 1 + is_join]
        given = given or [p for p in parameters if p.kind is p.VAR_POSITIONAL]
        required = [
            p
            for p in parameters
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        if not given or any(p not in given for p in required):
            takes = "its parts, and optionally the original" if is_join else "one, the message"
            raise UsageError(
                f"{self._who} has the parameters ({', '.join(p.name for p in parameters)}), "
                f"but must take {takes}. Give any other a default."
            )
        return [self._resolve(p.annotation) for p in given]

    def _resolve(self, annotation: Any) -> Any:
        if annotation is inspect.Parameter.empty:
            return Any
        holder = type("Holder", (), {"__annotations__": {"value": annotation}})
        try:
            return typing.get_type_hints(holder, self._namespace, include_extras=True)["value"]
        except (NameError, AttributeError, TypeError) as error:
            raise UsageError(
                f"{self._who} has an annotation that cannot be resolved: {error}. "
                "Define or import that type at the top level of the module."
            ) from None

    def _item_of(self, annotation: Any, kind: str) -> Any:
        if annotation is Any or annotation is list:
            return Any
        if typing.get_origin(annotation) not in (list, Sequence, Iterable, Collection):
            raise UsageError(f"{self._who} is {kind}, so it takes a list. Annotate it list[T].")
        return next(iter(typing.get_args(annotation)), Any)

    def _parameter(self, annotation: Any, format: str | None) -> Parameter:
        wants_message = Message in (annotation, typing.get_origin(annotation))
        if wants_message:
            annotation = next(iter(typing.get_args(annotation)), Any)
        try:
            return Parameter(Decoder(annotation, format), wants_message)
        except (TypeError, NameError) as error:
            raise UsageError(
                f"{self._who} has an annotation that no body can fit: {error}. Use a built-in "
                "type, a dataclass, a TypedDict, or a msgspec, attrs or pydantic model."
            ) from None

    def _check_result(self, spec: FilterSpec, function: Callable[..., Any]) -> None:
        yields = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        if yields and spec.batch is not None:
            raise UsageError(
                f"{self._who} has batch= and yields. "
                "A batch filter returns a list, with a result for each message."
            )
        returns = inspect.signature(function).return_annotation
        if not spec.to and (yields or self._promises_a_value(spec, returns)):
            raise UsageError(
                f"{self._who} {'yields' if yields else 'returns'} values but has no `to`, so they "
                'would be lost. Add to="PIPE", or make it return None.'
            )

    def _promises_a_value(self, spec: FilterSpec, annotation: Any) -> bool:
        returns = self._resolve(annotation)
        if spec.batch is None:
            return returns not in (Any, type(None), typing.NoReturn, typing.Never)
        # A batch sink may return a list, to fail single messages.
        items = typing.get_args(returns) if typing.get_origin(returns) is list else ()
        results = [result for item in items for result in typing.get_args(item) or [item]]
        return any(
            result not in (Any, None, type(None))
            and not (inspect.isclass(result) and issubclass(result, BaseException))
            for result in results
        )
