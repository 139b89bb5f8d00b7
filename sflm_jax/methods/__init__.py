"""The methods, by name."""

from sflm_jax.methods.ar import AR
from sflm_jax.methods.base import Method, Step, Teacher, TrainingBatch
from sflm_jax.methods.candi import CANDI
from sflm_jax.methods.duo import Duo
from sflm_jax.methods.flm import FLM
from sflm_jax.methods.mdlm import MDLM
from sflm_jax.methods.sflm import SFLM
from sflm_jax.options.parts import Registry

METHODS = Registry("method", "method.name", Method, "sflm", context=["named_schedule"])
METHODS.update(sflm=SFLM, ar=AR, mdlm=MDLM, duo=Duo, flm=FLM, candi=CANDI)
register = METHODS.register

__all__ = ["METHODS", "SFLM", "Method", "Step", "Teacher", "TrainingBatch", "register"]
