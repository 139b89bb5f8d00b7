"""95% confidence intervals over the examples, and their printed form."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sflm_jax.errors import UserError

RESAMPLES = 10_000
_MAX_DECIMALS = 8
_Z = statistics.NormalDist().inv_cdf(0.975)


def wilson(successes: int, tries: int) -> tuple[float, float]:
    """Wilson's interval for a proportion. It is not empty even at 0% and 100%."""
    if tries < 1 or not 0 <= successes <= tries:
        raise UserError(f"{successes} of {tries} is not a share. Give 0 to n successes of n > 0.")
    centre, total = successes + _Z**2 / 2, tries + _Z**2
    radius = _Z * math.sqrt(successes * (tries - successes) / tries + _Z**2 / 4)
    low = float((centre - radius) / total) if successes else 0.0
    return low, float((centre + radius) / total) if successes < tries else 1.0


def bootstrap(
    outcomes: ArrayLike, *, resamples: int = RESAMPLES, seed: int = 1
) -> tuple[float, float]:
    """The interval of the mean of `outcomes`; Wilson's if each is true or false."""
    values = np.asarray(outcomes, float)
    if values.ndim == 1 and values.size and np.isin(values, (0, 1)).all():
        return wilson(int(values.sum()), values.size)
    return bootstrap_ratio(values, np.ones(values.shape), resamples=resamples, seed=seed)


def bootstrap_ratio(
    totals: ArrayLike, counts: ArrayLike, *, resamples: int = RESAMPLES, seed: int = 1
) -> tuple[float, float]:
    """The interval of sum(totals) / sum(counts), where each example has a total and a count.

    Both ends are NaN if the examples all have one ratio, which says nothing about the spread.
    """
    from scipy.special import stdtrit as student_quantile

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
    if np.allclose(totals / counts, totals[0] / counts[0], rtol=1e-12, atol=0):
        return math.nan, math.nan
    # Sorted, so that the interval does not depend on the order of the examples.
    order = np.lexsort((totals, counts))
    rng = np.random.default_rng(seed)
    draws = (order[rng.integers(order.size, size=order.size)] for _ in range(resamples))
    ratios = [totals[draw].sum() / counts[draw].sum() for draw in draws]
    # Percentiles are too close together for few examples: for two they cover 50%, not 95%.
    # This is the factor by which Student's interval is wider than theirs for a normal mean.
    n, ratio = totals.size, totals.sum() / counts.sum()
    widening = student_quantile(n - 1, 0.975) / _Z * (n / (n - 1)) ** 0.5
    low, high = ratio + widening * (np.percentile(ratios, [2.5, 97.5]) - ratio)
    return float(low), float(high)


def ratio_interval(totals: np.ndarray, counts: np.ndarray, noise: float = 0) -> tuple[float, float]:
    """Student's interval of sum(totals) / sum(counts), in time linear in the examples.

    `noise` is the standard error of sum(totals), if they are estimates. Their spread includes it,
    but that of a few may fall short of it by chance, and one has no spread.
    """
    from scipy.special import stdtrit  # Slow to import.

    ratio, half = totals.sum() / counts.sum(), _Z * noise
    if (n := len(totals)) > 1:
        error = np.std(totals - ratio * counts, ddof=1) * math.sqrt(n)
        half = max(half, stdtrit(n - 1, 0.975) * error)
    return ratio - half / counts.sum(), ratio + half / counts.sum()


def describe(metrics: Mapping[str, Any], name: str, decimals: int, *, percent: bool = False) -> str:
    """A figure and its interval, if it has one, such as "99.96% (99.8% to 99.99%)".

    Decimals are added where the ends would look equal, or a share would round to 0% or 100%.
    """

    def formatted(value: float, places: int) -> str:
        if not percent and abs(value) > 1e6:
            return f"{value:.{places}e}"
        if not percent:
            return f"{value:.{places}f}"
        while 0 < value < 1 and round(100 * value, places) in (0, 100) and places < _MAX_DECIMALS:
            places += 1
        return f"{value:.{places}%}"

    value, low, high = (metrics.get(name + end, math.nan) for end in ("", "_low", "_high"))
    if not low < high:
        return formatted(value, decimals)
    while formatted(low, decimals) == formatted(high, decimals) and decimals < _MAX_DECIMALS:
        decimals += 1
    return "{} ({} to {})".format(*(formatted(x, decimals) for x in (value, low, high)))
