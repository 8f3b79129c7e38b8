"""Builds frozen dataclasses from parsed TOML or JSON, validating each value against its type."""

from __future__ import annotations

import dataclasses
import difflib
import sys
import types
import typing
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from headtally.errors import HeadtallyError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T")

_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    str: "text in quotes",
}


class _TypeMismatchError(HeadtallyError):
    def __init__(self, location: str, expected: str, value: object) -> None:
        # Only numbers are echoed: strings and tables may contain a password.
        actual = f", not {value!r}" if isinstance(value, int | float) else ""
        super().__init__(f"{location} must be {expected}{actual}")
        self.location, self.expected = location, expected


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise HeadtallyError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise HeadtallyError(f"{path} is not valid TOML in UTF-8: {error}") from error


def build_settings(settings_type: type[T], values: object, location: str) -> T:
    """Build the dataclass `settings_type` from parsed values. `location` prefixes each error.

    A `ValueError` from the class's `__post_init__` is reported like a type mismatch.
    """
    try:
        return cast(T, _convert_value(settings_type, values, location))
    except _TypeMismatchError as error:  # the private type cannot be pickled
        raise HeadtallyError(str(error)) from None


def _convert_value(annotation: Any, value: Any, location: str) -> Any:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)

    def require(condition: bool, expected: str) -> None:
        if not condition:
            raise _TypeMismatchError(location, expected, value)

    if annotation is Any:
        return value
    if origin in (typing.Union, types.UnionType):
        return _convert_union(members, value, location)
    if origin is Literal:
        require(value in members, "one of " + ", ".join(map(repr, members)))
        return value
    if origin in (tuple, list):
        hint = "; in TOML, use double brackets: [[...]]" * isinstance(value, dict)
        require(
            isinstance(value, list | tuple), f"a list{hint * dataclasses.is_dataclass(members[0])}"
        )
        if origin is list or members[-1] is Ellipsis:
            members = members[:1] * len(value)
        require(len(members) == len(value), f"a list of {len(members)}")
        return origin(
            _convert_value(member, value[index], f"{location} {index + 1}")
            for index, member in enumerate(members)
        )
    if origin is dict:
        require(isinstance(value, dict), "a table")
        return {key: _convert_value(members[1], value[key], f"{location}: {key}") for key in value}
    if dataclasses.is_dataclass(annotation):
        require(isinstance(value, dict), "a table")
        return _build_dataclass(annotation, value, location)
    if annotation is float:  # the comparison is false for NaN
        require(type(value) in (int, float) and abs(value) <= sys.float_info.max, "a number")
        return float(value)
    require(type(value) is annotation, _TYPE_DESCRIPTIONS[annotation])
    return value


def _convert_union(members: tuple[Any, ...], value: Any, location: str) -> Any:
    """Convert to the first member that matches the type of `value`."""
    if value is None and types.NoneType in members:
        return None
    expected = []
    for member in members:
        if member is types.NoneType:
            continue
        try:
            return _convert_value(member, value, location)
        except _TypeMismatchError as error:
            if error.location != location:  # this member matched, but one of its items is invalid
                raise
            expected.append(error.expected)
    raise _TypeMismatchError(location, " or ".join(expected), value)


def _build_dataclass(dataclass_type: Any, values: dict[str, Any], location: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(dataclass_type)}
    for key in values:
        if key not in fields:
            suggestions = difflib.get_close_matches(key.lower(), fields, 1) or list(fields)
            raise HeadtallyError(
                f"{location}: unknown setting {key!r}; try {', '.join(suggestions)}"
            )
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise HeadtallyError(f"{location}: {name} is missing")
    hints = typing.get_type_hints(dataclass_type)
    converted = {
        key: _convert_value(hints[key], values[key], f"{location}: {key}") for key in values
    }
    try:
        return dataclass_type(**converted)
    except ValueError as error:
        raise HeadtallyError(f"{location}: {error}") from error
