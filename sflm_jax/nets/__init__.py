"""The backbones, as Flax modules."""

from sflm_jax.nets.dit import DiT
from sflm_jax.nets.network import Net, Network, Params
from sflm_jax.nets.sarch import SArch
from sflm_jax.nets.settings import ModelSettings, Wiring

BACKBONES: dict[str, type[Network]] = {"dit": DiT, "sarch": SArch}

__all__ = ["BACKBONES", "ModelSettings", "Net", "Network", "Params", "Wiring"]
