"""Settings that imply others: `recipe`, and `sample.velocity`."""

from collections.abc import Mapping
from typing import Any

from sflm_jax.errors import UserError
from sflm_jax.options import parsing

ODE = {"sample.renoise": 0.0, "sample.commit": None, "sample.settle": None}
RECIPES: dict[str, dict[str, Any]] = {
    "paper": {
        "optimizer.name": "adamw",
        "model.block": None,
        "model.mixing": 0,
        "model.unigram_start": False,
        "method.sflm.self_conditioning": 0.0,
        "method.sflm.noise_logits": False,
        "method.sflm.posterior_input": False,
        "method.sflm.stagger": 0.0,
        "sample.guidance": None,
        **ODE,
    },
    # The winner of docs/ablation.md, unless the task has its own. Neither sets the data, the
    # model's size or the learning rate.
    "best": {
        "optimizer.name": "muon",
        "method.sflm.self_conditioning": 0.9,
        "sample.renoise": 1.0,
        "sample.settle": 0.99,
    },
}


def expand(
    layer: Mapping[str, Any], only: str = "", best: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The layer by dotted key, plus the implied keys that start with `only`. Given keys win.

    `best` is what the task changes in that recipe.
    """
    values, implied = parsing.flatten(layer), {}
    if (name := values.pop("recipe", None)) is not None:
        if str(name) not in RECIPES:
            raise UserError(f"There is no recipe {name!r}; choose from {', '.join(RECIPES)}.")
        implied = RECIPES[name] | dict(best or {}) if name == "best" else RECIPES[name]
    if "sample.velocity" in values:  # Only the ODE uses it.
        implied = implied | ODE
    return {key: value for key, value in implied.items() if key.startswith(only)} | values
