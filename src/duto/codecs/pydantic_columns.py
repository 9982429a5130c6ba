"""The columns of a pydantic model. Pydantic is imported only by programs that use it."""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import partial
from typing import Annotated, Any, Union

from duto.codecs.columns import Column, parts_of

_PARSERS = ("BeforeValidator", "WrapValidator", "PlainValidator", "Json", "SkipValidation")


def columns_of(model: Any) -> list[Column]:
    if getattr(model, "__pydantic_root_model__", False):
        return []
    columns = []
    for name, field in _fields(model).items():
        annotation = field.annotation
        if field.metadata:
            annotation = Annotated[annotation, *field.metadata]
        has_parser = _has_parser(model, name, annotation)
        keys, check = _keys(model, name, field), partial(_check, _config(model))
        columns.append(Column(keys, annotation, field.is_required(), check, has_parser))
    return columns


def reads_whole_row(model: Any) -> bool:
    """Whether the user's code sees the row before its fields are validated."""
    decorators = getattr(model, "__pydantic_decorators__", None)
    if decorators is None:
        return False
    validators = [*decorators.model_validators.values(), *decorators.root_validators.values()]
    has_own_init = getattr(model, "__pydantic_custom_init__", False)
    return has_own_init or any(validator.info.mode != "after" for validator in validators)


def is_left_to_pydantic(model: Any, row: dict[Any, Any], key: str) -> bool:
    """Whether the model's own validators let pydantic take a cell such as 1.000 as 1."""
    whole, _, zeros = row[key].partition(".")
    if not zeros or zeros.strip("0"):
        return False
    name = next(name for name, field in _fields(model).items() if key in _keys(model, name, field))
    try:
        value = getattr(model.__pydantic_validator__.validate_python(dict(row)), name)
    except ValueError:
        return False
    return bool(str(value) == whole.lstrip("+"))


def _fields(model: Any) -> dict[str, Any]:
    return getattr(model, "__pydantic_fields__", None) or getattr(model, "model_fields", {})


def _config(model: Any) -> Any:
    return getattr(model, "model_config", None) or getattr(model, "__pydantic_config__", {})


def _keys(model: Any, name: str, field: Any) -> tuple[str, ...]:
    config, alias = _config(model), field.validation_alias
    if alias is None or config.get("validate_by_alias") is False:
        return (name,)
    keys = [choice for choice in getattr(alias, "choices", [alias]) if isinstance(choice, str)]
    if config.get("populate_by_name") or config.get("validate_by_name") or is_dataclass(model):
        keys.append(name)
    return tuple(keys)


def _has_parser(model: Any, name: str, annotation: Any) -> bool:
    decorators = model.__pydantic_decorators__
    validators = [*decorators.field_validators.values(), *decorators.validators.values()]
    return (
        reads_whole_row(model)
        or any(v.info.mode != "after" and {name, "*"} & set(v.info.fields) for v in validators)
        or any(
            type(extra).__name__ in _PARSERS or _is_users_schema(extra)
            for part, extras in parts_of(annotation)
            for extra in (part, *extras)
        )
    )


def _is_users_schema(thing: Any) -> bool:
    maker = getattr(thing, "__get_pydantic_core_schema__", None)
    return maker is not None and not maker.__module__.startswith("pydantic")


def _check(config: Any, annotation: Any) -> Callable[[Any], object] | None:
    from pydantic import TypeAdapter

    # The user's validators run once, in the model, so they are left out here.
    choices = []
    for part, extras in parts_of(annotation):
        if hasattr(part, "__pydantic_validator__"):
            return None
        limits = [extra for extra in extras if not hasattr(extra, "func")]
        if part is not type(None):
            choices.append(Annotated[part, *limits] if limits else part)
    bare: Any = Union[tuple(choices) or None]  # noqa: UP007
    try:
        return TypeAdapter(bare, config=config).validate_python
    except (TypeError, RuntimeError):
        return None  # The type has meaning only inside its model, which will judge the cell.
