"""The samplers, by name, and the one scan that runs them."""

from sflm_jax.samplers.base import SAMPLERS, Sampler
from sflm_jax.samplers.options import SampleOptions
from sflm_jax.samplers.scan import Frames, integrate
from sflm_jax.samplers.sphere import Sphere

SAMPLERS.update(plain=Sampler, sphere=Sphere)
register = SAMPLERS.register

__all__ = ["SAMPLERS", "Frames", "SampleOptions", "Sampler", "Sphere", "integrate", "register"]
