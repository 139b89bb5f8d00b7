"""What training costs, for plans and comparisons."""

from sflm_jax.methods import Method
from sflm_jax.storage import ModelSpec
from sflm_jax.training.plan import step_flops
from sflm_jax.training.settings import Settings


def known_step_flops(settings: Settings, spec: ModelSpec) -> int | None:
    """None for a backbone or a loss whose cost is not known."""
    standard_loss = type(spec.method).training_losses is Method.training_losses
    return (
        step_flops(settings, spec.network) if spec.network.is_standard and standard_loss else None
    )
