"""95% percentile-bootstrap intervals, resampling whole examples."""

import numpy as np
from numpy.typing import ArrayLike

from sflm_jax.errors import UserError

RESAMPLES = 10_000


def bootstrap(
    outcomes: ArrayLike, *, resamples: int = RESAMPLES, seed: int = 1
) -> tuple[float, float]:
    """The interval of the mean of `outcomes`."""
    return bootstrap_ratio(outcomes, np.ones(np.shape(outcomes)), resamples=resamples, seed=seed)


def bootstrap_ratio(
    totals: ArrayLike, counts: ArrayLike, *, resamples: int = RESAMPLES, seed: int = 1
) -> tuple[float, float]:
    """The interval of sum(totals) / sum(counts), where each example has a total and a count."""
    totals, counts = np.asarray(totals, float), np.asarray(counts, float)
    if totals.ndim != 1 or totals.size == 0 or counts.shape != totals.shape:
        raise UserError(
            f"Cannot resample values of shape {totals.shape} with counts of shape {counts.shape}. "
            "Give one number for each example, and at least one example."
        )
    if not (np.isfinite(totals).all() and (counts > 0).all()):
        raise UserError("Values must be finite and counts positive. Leave the other examples out.")
    if resamples < 2:
        raise UserError(f"resamples={resamples} gives no interval. Use at least 1000.")
    # Sorted, so that the interval does not depend on the order of the examples.
    order = np.lexsort((totals, counts))
    rng = np.random.default_rng(seed)
    draws = (order[rng.integers(order.size, size=order.size)] for _ in range(resamples))
    ratios = [totals[draw].sum() / counts[draw].sum() for draw in draws]
    low, high = np.percentile(ratios, [2.5, 97.5])
    return float(low), float(high)
