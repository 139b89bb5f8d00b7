"""Converts the values of configs, flags and saved JSON to checked, frozen settings."""

import ast
import contextlib
import dataclasses
import difflib
import functools
import os
import typing
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

import pydantic

from sflm_jax.errors import UserError

T = TypeVar("T")


class Flag(str):
    """A value typed on the command line, which may spell a number, None or a list."""


def build(cls: type[T], values: Mapping[str, Any], prefix: str, **context: Any) -> T:
    """A settings dataclass from the values whose keys are `prefix` and a field's name."""
    given = {key: field for key, field in _fields(cls, prefix).items() if key in values}
    return cls(**{f.name: convert(f.type, values[key], key) for key, f in given.items()}, **context)


def values_of(settings: Any, prefix: str) -> dict[str, Any]:
    """The inverse of `build`. Of a class, it gives the defaults."""
    return {key: getattr(settings, f.name) for key, f in _fields(settings, prefix).items()}


def _fields(cls: Any, prefix: str) -> dict[str, dataclasses.Field]:
    return {prefix + f.name: f for f in dataclasses.fields(cls) if f.metadata.get("key", True)}


def check_keys(keys: Iterable[str], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            raise _unknown_key(key, known)


def _unknown_key(key: str, known: Collection[str]) -> UserError:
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


def unflatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *groups, name = key.split(".")
        functools.reduce(lambda group, n: group.setdefault(n, {}), groups, nested)[name] = value
    return nested


def convert(hint: Any, value: Any, key: str) -> Any:
    """The value as the type `hint`. `key` is for the error message."""
    problems = []
    for reading in _readings(value):
        try:
            return _adapter(hint).validate_python(reading)
        except pydantic.ValidationError as error:
            problems.append(error.errors()[0]["msg"])
    reason = problems[-1 if typing.get_origin(hint) is tuple else 0].replace("Input", "It")
    raise UserError(f"{key}={value!r} is not allowed. {reason}.")


@functools.cache
def _adapter(hint: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(hint, config=pydantic.ConfigDict(allow_inf_nan=False))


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
    # Names need no quotes, so `a` and `a,b` are tuples too.
    names = [name.strip() for name in value.strip("()[]").split(",")]
    return [*readings, list(filter(None, names))]
