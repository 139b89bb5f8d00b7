"""The edge where config files and flags become `Settings`."""

import dataclasses
import pathlib
import runpy
import traceback
from collections.abc import Mapping
from typing import Any, TypeAlias

import ml_collections
from flax import traverse_util

from sflm_jax.options import parsing
from sflm_jax.runtime import paths
from sflm_jax.errors import UserError
from sflm_jax.methods import METHODS
from sflm_jax.recipes import spelled_out
from sflm_jax.training.settings import Settings

Config: TypeAlias = paths.PathLike | ml_collections.ConfigDict
"""A config file, the name of one that ships with the package, or what `get_config` returns."""

_PACKAGE = pathlib.Path(__file__).parent
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def default_config(
    base: Config | None = None, recipe: str | None = None
) -> ml_collections.ConfigDict:
    """Every key at its default, or as another config has it. Locked, so a misspelt key fails."""
    if base is None:
        values = Settings().to_dict()
        values["method"] |= {name: dataclasses.asdict(kind()) for name, kind in METHODS.items()}
    else:
        values = read_config(base)
    config = ml_collections.ConfigDict(values, type_safe=False).lock()
    config.update_from_flattened_dict(spelled_out({"recipe": recipe}))
    return config


def read_config(config: Config) -> dict[str, Any]:
    if isinstance(config, ml_collections.ConfigDict):
        return config.to_dict()
    path, shipped = pathlib.Path(config).expanduser(), _SHIPPED / f"{config}.py"
    if not path.is_file() and shipped.is_file():
        path = shipped
    if not path.is_file():
        names = ", ".join(sorted(file.stem for file in _SHIPPED.glob("*.py")))
        raise UserError(f"There is no config {config}. Give a Python file, or one of: {names}.")
    try:
        return runpy.run_path(str(path), run_name=path.stem)["get_config"]().to_dict()
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        reason = f"line {lines[-1]}: {error}" if lines else f"{type(error).__name__}: {error}"
        raise UserError(
            f"Cannot read {path}, which should define get_config() -> ConfigDict; {reason}"
        ) from error


def resolve(*layers: Mapping[str, Any]) -> Settings:
    """Merges nested or dotted values over the defaults; later layers win."""
    values = parsing.flatten(default_config().to_dict())
    for layer in layers:
        for key, value in spelled_out(layer).items():
            if key not in values:
                raise parsing.unknown_key(key, [*values, "recipe"])
            values[key] = value
    nested = traverse_util.unflatten_dict(values, ".")
    for name, method in METHODS.items():  # A wrong value is wrong under another method too.
        parsing.build(method, nested["method"].get(name, {}), f"method.{name}.")
    return Settings.from_dict(nested)
