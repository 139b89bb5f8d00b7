"""Reads config files, and merges them with flags into settings."""

import pathlib
import runpy
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import ml_collections

from sflm_jax.errors import UserError
from sflm_jax.options import parsing, recipes
from sflm_jax.runtime import paths
from sflm_jax.tasks import TASKS
from sflm_jax.tasks.tables import SHIPPED_CONFIGS
from sflm_jax.training.settings import REGISTRIES, Settings, defaults

Config: TypeAlias = paths.PathLike | ml_collections.ConfigDict
"""A config file, the name of one that ships with the package, or what `get_config` returns."""

_PACKAGE = pathlib.Path(__file__).parents[1]
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class ConfigValues(NamedTuple):
    """By dotted key."""

    all: dict[str, Any]
    named: dict[str, Any]  # Those that the user's own code assigned, and not a shipped config.


class _Tracked(ml_collections.ConfigDict):
    """A group of settings that remembers which of them were assigned."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self.__dict__.setdefault("assigned", set()).add(key)

    def __setstate__(self, state: dict[str, Any]) -> None:  # Copying assigns every key.
        super().__setstate__(state)
        self.__dict__["assigned"] = set(state["assigned"])

    def copy_and_resolve_references(self, visit_map: Any = None) -> "_Tracked":  # So does this.
        return _tracked(self.to_dict(), _assigned(self))


def _tracked(values: Mapping[str, Any], named: Mapping[str, Any]) -> _Tracked:
    group = _Tracked(type_safe=False)
    for key, value in values.items():
        group[key] = _tracked(value, named.get(key, {})) if isinstance(value, dict) else value
    group.__dict__["assigned"] = set(named)
    return group


def _assigned(group: ml_collections.ConfigDict) -> dict[str, Any]:
    return {
        key: _assigned(value) if isinstance(value, ml_collections.ConfigDict) else value
        for key, value in group.items()
        if isinstance(value, ml_collections.ConfigDict)
        or key in group.__dict__.get("assigned", [key])
    }


def default_config(
    base: Config | None = None, recipe: str | None = None, task: str | None = None
) -> ml_collections.ConfigDict:
    """Every key at its default, or as another config has it. Locked, so a misspelt key fails.

    The recipe "best" is the winner for the `task`, or for the base's.
    """
    values, named = ({}, {}) if base is None else read_config(base)
    values = values | ({TASKS.key: task} if task else {})
    values = defaults() | values | recipes.expand({"recipe": recipe}, best=best_for(values))
    return _tracked(parsing.unflatten(values), parsing.unflatten(named)).lock()


def read_config(config: Config) -> ConfigValues:
    if isinstance(config, ml_collections.ConfigDict):
        return _values(config)
    path, shipped = pathlib.Path(config).expanduser(), _SHIPPED / f"{config}.py"
    if not path.is_file() and shipped.is_file():
        path = shipped
    if not path.is_file():
        names = ", ".join(sorted(file.stem for file in _SHIPPED.glob("*.py")))
        raise UserError(f"There is no config {config}. Give a Python file, or one of: {names}.")
    try:
        values = _values(runpy.run_path(str(path), run_name=path.stem)["get_config"]())
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        reason = f"line {lines[-1]}: {error}" if lines else f"{type(error).__name__}: {error}"
        raise UserError(
            f"Cannot read {path}, which should define get_config() -> ConfigDict; {reason}"
        ) from error
    # A fork's own files may lie beside the shipped ones.
    is_shipped = path.resolve().parent == _SHIPPED.resolve() and path.stem in SHIPPED_CONFIGS
    return values._replace(named={}) if is_shipped else values


def _values(config: ml_collections.ConfigDict) -> ConfigValues:
    values = parsing.flatten(config.to_dict())
    if isinstance(config, _Tracked):
        named = parsing.flatten(_assigned(config))
    else:
        usual = defaults()
        named = {key: x for key, x in values.items() if x != usual.get(key, ...)}
    return ConfigValues(values | recipes.expand(named, best=best_for(values)), named)


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Nested or dotted values by dotted key, with what they imply. Later layers win."""
    known = [*defaults(), "recipe"]
    merged: dict[str, Any] = {}
    best = best_for({key: x for layer in layers for key, x in parsing.flatten(layer).items()})
    for layer in layers:
        values = recipes.expand(layer, best=best)
        # A run may name a part that is not registered now. That is an error only if it is chosen.
        absent = tuple(
            f"{kind.group}.{values[kind.key]}."
            for kind in REGISTRIES
            if values.get(kind.key, "") not in ("", None, *kind)
        )
        parsing.check_keys((key for key in values if not key.startswith(absent)), known)
        merged |= passed_on(values)
    return merged


def best_for(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """What the task that these values name changes in the recipe "best"."""
    return getattr(TASKS.get(str(values.get(TASKS.key))), "best", {})


def passed_on(values: dict[str, Any]) -> dict[str, Any]:
    """The values, also under the keys of the subclasses that inherit them."""
    for kind in REGISTRIES:
        values = kind.passed_on(values)
    return values


def resolve(*layers: Mapping[str, Any]) -> Settings:
    return Settings(merge(*layers))


def with_length(settings: Settings, length: int) -> Settings:
    """For a task that `needs_length`. Saved settings then hold the number."""
    key = TASKS.option_keys(settings.values[TASKS.key])["length"]
    return Settings(settings.values | {key: length})
