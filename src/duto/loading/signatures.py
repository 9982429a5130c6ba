"""What a filter's code takes and gives, read from its signature."""

import inspect
import sys
import typing
from abc import ABC
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from duto.codecs import BodyTypes, Decoder
from duto.codecs.annotations import members, mentioned, unalias
from duto.errors import UsageError
from duto.loading import body_types as type_loading
from duto.model.arguments import Batch, Tick
from duto.model.message import Message
from duto.model.plan import FilterSpec, PipeOptions, Plan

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


def signature_of(function: Any) -> inspect.Signature:
    """Names that a lazy annotation cannot find yet are left to be resolved later."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def _argument_of(annotation: Any) -> Any:
    return unalias(next(iter(typing.get_args(annotation)), Any))


class Signature:
    """Refuses, in words, code that cannot serve as this filter."""

    def __init__(
        self,
        spec: FilterSpec,
        code: Any,
        pipes: Mapping[str, PipeOptions],
        types: BodyTypes,
        typed_pipes: Collection[str],
    ) -> None:
        self._pipes, self._types, self._typed_pipes = pipes, types, typed_pipes
        self._who = f"{'Source' if spec.source else 'Filter'} {spec.declared_name!r}"
        function = function_of(code)
        parameters = list(signature_of(function).parameters.values())
        if inspect.isclass(code):
            self._check_constructor(code)
            if inspect.isfunction(inspect.getattr_static(code, "process")):
                parameters = parameters[1:]
        inner = inspect.unwrap(getattr(function, "func", function))
        self._namespace = getattr(inner, "__globals__", {})
        if self._namespace.get("__name__") == "__main__":
            # A pickled function brings only the names that its body uses.
            self._namespace = vars(sys.modules["__main__"]) | self._namespace
        self._type_parameters = {
            variable.__name__: variable
            for owner in (code, inner)
            for variable in getattr(owner, "__type_params__", ())
        }
        self.takes_db = self._takes_db(parameters, spec)
        parameters = [p for p in parameters if not (self.takes_db and p.name == "db")]
        annotations = self._annotations(parameters, spec)
        self.takes_tick = spec.source is not None and bool(annotations)
        first = annotations[0] if annotations else Any
        if spec.seals or spec.collects:
            first = self._member_of(first)
        elif spec.batch is not None or spec.of is not None:
            first = self._item_of(first, "a join" if spec.of else "a batch filter")
        self.input = (
            self._cursor_of(first) if spec.source else self._parameter(first, spec.declared_pipe)
        )
        """For a source, how to read its cursor. For several messages, how to read each."""
        self.original = (
            self._parameter(annotations[1], spec.of) if spec.of and annotations[1:] else None
        )
        self._of = spec.of
        if not spec.seals:
            self._check_result(spec, function)

    @property
    def split_input(self) -> Parameter:
        """For a join: how to read the message that was split, whether or not it asks for that."""
        assert self._of is not None
        return self.original or self._parameter(Any, self._of)

    @classmethod
    def in_plan(cls, plan: Plan, spec: FilterSpec, code: Any) -> "Signature":
        types = type_loading.load(plan.bodies)
        return cls(spec, code, plan.pipes, types, plan.bodies.typed_pipes)

    def _check_constructor(self, code: type) -> None:
        try:
            signature_of(code).bind()
        except TypeError as error:
            raise UsageError(
                f"{self._who} is built with no arguments, but its __init__ is {error}. "
                "Give it a default."
            ) from None

    def _takes_db(self, parameters: list[inspect.Parameter], spec: FilterSpec) -> bool:
        """A first parameter of that name is the message, except in a source."""
        for position, parameter in enumerate(parameters):
            is_named = parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
            if parameter.name == "db" and is_named and (position or spec.source):
                if spec.transaction or spec.seals:  # The second half of a `collect` is checked.
                    return True
                if (
                    parameter.kind is parameter.KEYWORD_ONLY
                    and parameter.default is parameter.empty
                ):
                    raise UsageError(
                        f"{self._who} takes `db`, which is given only with transaction=True. "
                        "Add that, or give `db` a default."
                    )
        return False

    def _annotations(self, parameters: list[inspect.Parameter], spec: FilterSpec) -> list[Any]:
        is_join = spec.of is not None
        given = [p for p in parameters if p.kind in _POSITIONAL][: 1 + is_join]
        given = given or [p for p in parameters if p.kind is p.VAR_POSITIONAL]
        required = [
            p
            for p in parameters
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        if spec.source and given and given[0] not in required and not self._is_tick(given[0]):
            given = []  # As in `def poll(url=url)`.
        if not (given or spec.source) or any(p not in given for p in required):
            takes = "its parts, and optionally the original" if is_join else "one, the message"
            takes = "a duto.Tick, or nothing" if spec.source else takes
            raise UsageError(
                f"{self._who} has the parameters ({', '.join(p.name for p in parameters)}), "
                f"but must take {takes}. Give any other a default."
            )
        return [self._resolve(p.annotation) for p in given]

    def _resolve(self, annotation: Any) -> Any:
        if annotation is inspect.Parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={"value": annotation})
        try:
            hints = typing.get_type_hints(holder, self._namespace, self._type_parameters, True)
            return unalias(hints["value"])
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
        return _argument_of(annotation)

    def _member_of(self, annotation: Any) -> Any:
        if annotation in (Any, list, Batch):
            return Any
        if typing.get_origin(annotation) not in (Batch, list, Sequence, Iterable, Collection):
            raise UsageError(f"{self._who} collects many messages. Annotate it duto.Batch[T].")
        return _argument_of(annotation)

    def _is_tick(self, parameter: inspect.Parameter) -> bool:
        is_named_so = parameter.name == "tick" or parameter.kind is parameter.VAR_POSITIONAL
        return is_named_so or Tick in mentioned(self._resolve(parameter.annotation))

    def _cursor_of(self, annotation: Any) -> Parameter:
        ticks = [a for a in members(annotation) if Tick in (a, typing.get_origin(a))]
        if annotation is not Any and not ticks:
            raise UsageError(
                f"{self._who} is called with its tick. Annotate that duto.Tick[T], where T is the "
                "type of its cursor."
            )
        cursor = _argument_of(ticks[0]) if ticks else Any
        return self._decoding(Any if cursor is Any else cursor | None, None, is_checked=True)

    def _parameter(self, annotation: Any, pipe: str) -> Parameter:
        wants_message = Message in (annotation, typing.get_origin(annotation))
        if wants_message:
            annotation = _argument_of(annotation)
        format, is_checked = self._pipes[pipe].format, pipe in self._typed_pipes
        if annotation is Any:
            if is_checked and pipe not in self._types.pipes:
                raise type_loading.not_at_top_level(f"app.pipe({pipe!r}, type=...)")
            return Parameter(self._types.decoder(pipe, format), wants_message)
        found = self._decoding(annotation, format, is_checked=is_checked)
        return found._replace(wants_message=wants_message)

    def _decoding(self, annotation: Any, format: str | None, *, is_checked: bool) -> Parameter:
        try:
            decoder = Decoder(annotation, format, self._types.codecs, is_checked=is_checked)
            return Parameter(decoder, False)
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
        returns = signature_of(function).return_annotation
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
