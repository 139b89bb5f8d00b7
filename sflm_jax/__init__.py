"""Hyperspherical flow language models and their baselines."""

import importlib
from typing import TYPE_CHECKING, Any

from sflm_jax.errors import TransientError, UserError

if TYPE_CHECKING:
    from sflm_jax import plots, sphere
    from sflm_jax.commands.config import default_config
    from sflm_jax.commands.evaluate import evaluate
    from sflm_jax.commands.export import export
    from sflm_jax.commands.train import train
    from sflm_jax.model import LanguageModel, load

__all__ = [
    "LanguageModel",
    "TransientError",
    "UserError",
    "default_config",
    "evaluate",
    "export",
    "load",
    "plots",
    "sphere",
    "train",
]

# JAX takes seconds to import, so each name is fetched on first use.
_HOMES = {
    "LanguageModel": "model",
    "default_config": "commands.config",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "load": "model",
    "train": "commands.train",
}


def __getattr__(name: str) -> Any:
    if name in ("plots", "sphere"):
        return importlib.import_module(f"sflm_jax.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"sflm_jax.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'sflm_jax' has no attribute {name!r}")
