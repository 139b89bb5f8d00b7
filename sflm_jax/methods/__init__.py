"""The methods, by name."""

from sflm_jax.errors import UserError
from sflm_jax.methods.ar import AR
from sflm_jax.methods.base import Method, Step
from sflm_jax.methods.candi import CANDI
from sflm_jax.methods.duo import Duo
from sflm_jax.methods.flm import FLM
from sflm_jax.methods.mdlm import MDLM
from sflm_jax.methods.sflm import SFLM

METHODS: dict[str, type[Method]] = {
    "sflm": SFLM,
    "ar": AR,
    "mdlm": MDLM,
    "duo": Duo,
    "flm": FLM,
    "candi": CANDI,
}


def register(name: str, method: type[Method]) -> None:
    """Makes `--config.method.name=NAME` choose this class."""
    METHODS[name] = method


def method_class(name: str) -> type[Method]:
    if name not in METHODS:
        raise UserError(
            f"There is no method {name!r}; choose from {', '.join(METHODS)}. For a method of your "
            "own, first import the module that registers it, or pass its file as --config."
        )
    return METHODS[name]


__all__ = ["METHODS", "Method", "Step", "method_class", "register"]
