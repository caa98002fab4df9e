"""Validation of config sections, and of the options that components declare as keyword-only parameters."""

import functools
import inspect
import reprlib
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import pydantic

from ...utils.errors import UserError
from ...utils.text import format_suggestion

_ROLES = ("teacher", "student")


class Section(pydantic.BaseModel):
    """A flat group of typed settings. Error messages use a field's `description` as its expected value."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


SectionT = TypeVar("SectionT", bound=Section)


def match_choice(name: object, choices: Iterable[str], description: str) -> str:
    """Return the choice that equals `name`, ignoring case. Otherwise raise UserError and suggest the closest one."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    lowercase_name = str(name).strip().lower()
    if lowercase_name in choices_by_lowercase:
        return choices_by_lowercase[lowercase_name]
    suggestion = format_suggestion(lowercase_name, choices_by_lowercase.values())
    valid_names = ", ".join(choices_by_lowercase.values()) or "(none)"
    raise UserError(f"Unknown {description} {reprlib.repr(name)}.{suggestion}\nChoose from: {valid_names}")


def parse_section(
    schema: type[SectionT],
    raw_values: Mapping[str, Any],
    section: str,
    extra_keys: Iterable[str] = (),
    component_name: str = "",
) -> SectionT:
    """Validate `raw_values` against `schema`, and raise UserError for the first invalid key.

    The last two parameters only affect error messages: `extra_keys` are valid keys that the caller has already
    consumed, and `component_name` is the loss, model or other component that the keys belong to.
    """
    prefix = f"{section}." if section else ""
    valid_keys = [*extra_keys, *schema.model_fields]
    values = {}
    for raw_key, value in raw_values.items():
        key = match_choice(raw_key, valid_keys, f"{component_name} {section} key".strip())
        if key not in schema.model_fields:
            raise UserError(f"Write {prefix}{raw_key} as {prefix}{key}.")
        values[key] = _normalize_value(value, schema.model_fields[key].annotation, prefix + key)
    try:
        return schema(**values)
    except pydantic.ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        if key not in values:
            raise UserError(f"{prefix}{key} has no default and must be set.") from error
        expected = _describe_expected_value(schema, key, error)
        raise UserError(f"{prefix}{key} is {reprlib.repr(values[key])}, but {expected}.") from error


def parse_options(
    component: Callable[..., Any],
    raw_values: Mapping[str, Any],
    section: str,
    extra_keys: Iterable[str] = (),
    component_name: str = "",
) -> dict[str, Any]:
    """Return all keyword-only arguments of `component`: the validated `raw_values`, and defaults for the rest."""
    return parse_section(get_options_schema(component), raw_values, section, extra_keys, component_name).model_dump()


@functools.lru_cache
def get_options_schema(component: Callable[..., Any]) -> type[Section]:
    """Build a section whose fields are the keyword-only parameters of a class or function."""
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(component, eval_str=True).parameters.items():
        if parameter.kind is not parameter.KEYWORD_ONLY:
            continue
        accepts_any_value = parameter.annotation is parameter.empty or _get_role(parameter.annotation)
        annotation = Any if accepts_any_value else parameter.annotation
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[name] = (annotation, default)
    return pydantic.create_model("Options", __base__=Section, **fields)


@functools.lru_cache
def get_option_roles(component: Callable[..., Any]) -> dict[str, str]:
    """Return the role of each option that is annotated as `Teacher` or `Student`. The engine builds their values."""
    parameters = inspect.signature(component, eval_str=True).parameters
    return {name: role for name, parameter in parameters.items() if (role := _get_role(parameter.annotation))}


def _get_role(annotation: Any) -> str | None:
    for member in (annotation, *typing.get_args(annotation)):
        for metadata in getattr(member, "__metadata__", ()):
            if metadata in _ROLES:
                return metadata
    return None


def _normalize_value(value: Any, annotation: Any, key: str) -> Any:
    """Match string literals regardless of case, and reject a boolean that pydantic would coerce to 0 or 1."""
    type_arguments = typing.get_args(annotation)
    members = (annotation, *type_arguments)
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, bool) for item in items) and annotation is not Any and bool not in members:
        raise UserError(f"{key} is {reprlib.repr(value)}, but it is not a boolean setting.")
    if not isinstance(value, str):
        return value
    if typing.get_origin(annotation) is Literal and all(isinstance(literal, str) for literal in type_arguments):
        return match_choice(value, type_arguments, key)
    if value.lower() == "none" and type(None) in members:
        return None
    for member in members:
        if typing.get_origin(member) is Literal and value.lower() in typing.get_args(member):
            return value.lower()
    return value


def _describe_expected_value(schema: type[Section], key: str, error: pydantic.ValidationError) -> str:
    if description := schema.model_fields[key].description:
        return f"it should be {description}"
    # A union type fails once per member, possibly with the same message.
    messages = dict.fromkeys(details["msg"] for details in error.errors() if details["loc"][0] == key)
    return ", or ".join(message.removeprefix("Value error, ").replace("Input", "it", 1) for message in messages)
