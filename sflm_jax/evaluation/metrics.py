"""Users' own metrics, which `eval.metrics` adds to those of the task."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from sflm_jax.errors import UserError
from sflm_jax.tasks import Evaluation, intervals

Metric = Callable[[Evaluation], ArrayLike]
"""Returns a number, or one for each example. The mean of those is reported with its interval."""

METRICS: dict[str, Metric] = {}


def register(name: str, metric: Metric) -> None:
    """Lets `--config.eval.metrics=NAME` choose this function."""
    METRICS[name] = metric


def check_registered(name: str) -> None:
    if name not in METRICS:
        raise UserError(
            f"There is no metric {name!r}. First import the module that registers it, or pass its "
            "file as --config."
        )


def measure(name: str, evaluation: Evaluation) -> dict[str, float]:
    values = np.asarray(returned := METRICS[name](evaluation))
    if values.dtype.kind in "OSU":  # Objects and strings.
        raise UserError(f"The metric {name} returned {returned!r:.60}. Return numbers.")
    if values.ndim > 1:
        raise UserError(f"The metric {name} has shape {values.shape}. Give one number an example.")
    has_interval = values.ndim and values.size and np.isfinite(values).all()
    low, high = intervals.bootstrap(values) if has_interval else (0, 0)
    interval = {f"{name}_low": low, f"{name}_high": high} if low < high else {}
    return {name: float(values.mean(dtype=float)) if values.size else np.nan, **interval}
