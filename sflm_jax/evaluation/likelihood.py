"""Bits a byte and perplexity on held-out text, or their bounds."""

import logging
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from sflm_jax import scoring
from sflm_jax.errors import UserError
from sflm_jax.inputs.splits import Subset
from sflm_jax.model import LanguageModel
from sflm_jax.tasks import intervals

_STANDARD_ERROR = 0.005  # In nats a token. The perplexity is then good to 1%, 19 times in 20.
_GOLDEN = (math.sqrt(5) - 1) / 2
_ROWS_AT_ONCE = 2**12


def held_out_likelihood(
    lm: LanguageModel, split: Subset, most_draws: int, seed: int, batch_size: int | None
) -> dict[str, Any]:
    """Draws each example's bound as often as `_STANDARD_ERROR` needs, up to `most_draws` times."""
    count, is_exact = len(split), lm.method.likelihood == "exact"
    order = np.random.RandomState(seed).permutation(count)
    tokens, sizes = np.zeros(count), np.zeros(count)

    def draw(rounds: range) -> np.ndarray:
        """Each example's sum over the rounds. A round gives each its own stratum of noise."""
        sums = np.zeros(count)
        for start in range(0, count * bool(rounds), _ROWS_AT_ONCE):
            some = np.arange(start, min(start + _ROWS_AT_ONCE, count))
            batch = split.take(some)
            tokens[some] = np.asarray(lm.method.scored(jnp.asarray(batch.mask))).sum(1)
            sizes[some] = lm.codec.count_bytes(batch)
            rows = scoring.Rows(batch.tokens, ~batch.mask, batch.mask)
            for number in rounds:
                # Steps of the golden ratio spread each example's own draws over the levels too.
                strata = (order[some] + round(number * _GOLDEN * count)) % count
                streams = np.stack([some, np.full_like(some, number)], 1)
                which = some - start
                sums[some] += scoring.estimate(
                    lm, rows, which, streams, strata, count, seed, batch_size
                )
        return sums

    try:
        nats, draws = draw(range(1)), 1
    except UserError as error:  # A model without a bound must still finish its training.
        logging.getLogger(__name__).warning("No bits a byte: %s", error)
        return {}
    if not np.isfinite(nats).all() or not sizes.any():
        return {}
    if not is_exact:
        # Differences between neighbouring strata give the variance of a round, or a little more.
        variance = np.square(np.diff(nats[np.argsort(order)])).sum() / 2 / tokens.sum() ** 2
        draws = min(max(math.ceil(variance / _STANDARD_ERROR**2), 1), most_draws)
        nats = (nats + draw(range(1, draws))) / draws

    def ratio(counts: np.ndarray) -> dict[str, float]:
        low, high = intervals.ratio_interval(nats, counts)
        ends = {"_low": max(low, 0), "_high": high} if low < high else {}
        return {"": nats.sum() / counts.sum(), **ends}

    name = "perplexity" if is_exact else "perplexity_bound"
    return {
        **{f"bits_per_byte{end}": float(x / math.log(2)) for end, x in ratio(sizes).items()},
        **{f"{name}{end}": math.exp(min(x, 700)) for end, x in ratio(tokens).items()},
        **({} if is_exact else {"draws": draws}),
    }
