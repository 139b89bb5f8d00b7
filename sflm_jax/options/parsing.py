"""Turns nested mappings (configs, flags, saved JSON) into checked, frozen settings."""

import ast
import contextlib
import dataclasses
import difflib
import os
import typing
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import pydantic

from sflm_jax.errors import UserError

T = TypeVar("T")


class Flag(str):
    """A value typed on the command line, which may spell a number, None or a list."""


def build(cls: type[T], values: Any, prefix: str = "") -> T:
    """An instance of a settings dataclass. Missing keys take their defaults."""
    hints = typing.get_type_hints(cls, include_extras=True)
    names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    check_keys(values, names, prefix)
    return cls(**{name: _convert(hints[name], values[name], prefix + name) for name in values})


def check_keys(values: Any, known: Collection[str], prefix: str) -> None:
    if not isinstance(values, Mapping):
        raise UserError(f"{prefix[:-1]} is a group of settings. Set one of: {', '.join(known)}.")
    for name in values:
        if name not in known:
            raise unknown_key(prefix + name, [prefix + other for other in known])


def unknown_key(key: str, known: Collection[str]) -> UserError:
    leaf = key.rpartition(".")[2]
    close = [other for other in known if other.rpartition(".")[2] == leaf]
    close = difflib.get_close_matches(key, close or known, 1, 0 if close else 0.6)
    hint = f"Did you mean {close[0]}?" if close else "docs/configuration.md lists them all."
    return UserError(f"There is no setting {key}. {hint}")


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat = {}
    for name, value in values.items():
        nested = isinstance(value, Mapping)
        flat.update(flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value})
    return flat


def _convert(hint: Any, value: Any, key: str) -> Any:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return build(hint, value, f"{key}.")
    adapter = pydantic.TypeAdapter(hint, config=pydantic.ConfigDict(allow_inf_nan=False))
    problems = []
    for reading in _readings(value):
        try:
            return adapter.validate_python(reading)
        except pydantic.ValidationError as error:
            problems.append(error.errors()[0]["msg"])
    reason = problems[-1 if typing.get_origin(hint) is tuple else 0].replace("Input", "It")
    raise UserError(f"{key}={value!r} is not allowed. {reason}.")


def _readings(value: Any) -> list[Any]:
    """What the user may have meant, the likeliest first."""
    if not isinstance(value, Flag):
        return [os.fspath(value) if isinstance(value, os.PathLike) else value]
    if value in ("None", "none", "null"):
        return [None, str(value)]
    readings: list[Any] = [str(value)]
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        literal = ast.literal_eval(value)
        if not isinstance(literal, bool):  # Or True would pass for the number 1.
            readings += [literal] if isinstance(literal, list | tuple) else [literal, [literal]]
    return readings
