"""A schedule that spends more of training and of sampling at high noise, for S-FLM or MDLM.

python -m sflm_jax.main --config=examples/exponential_schedule.py
python -m sflm_jax.main --config=examples/exponential_schedule.py --config.method.name=mdlm \
    --workdir=runs/exponential_mdlm
"""

import jax.numpy as jnp

import sflm_jax
from sflm_jax import schedules
from sflm_jax.options.ranges import PositiveFloat


class Exponential(schedules.Schedule):
    rate: PositiveFloat = 3.0  # It ends e^rate times as steep as it starts. Near 0 it is linear.

    def __call__(self, t):
        """(e^(rate t) - 1) / (e^rate - 1). MDLM's loss gets the slope by differentiating this."""
        return jnp.expm1(self.rate * t) / jnp.expm1(self.rate)


schedules.register("exponential", Exponential)


def get_config():
    config = sflm_jax.default_config("quickstart")
    config.schedule.name = "exponential"
    config.method.sflm.adaptive = False  # Otherwise training would refit the schedule.
    return config
