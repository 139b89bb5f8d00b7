"""The training loss on held-out examples."""

import math

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from sflm_jax import randomness, sharding
from sflm_jax.data import Split
from sflm_jax.methods.base import Mask, Method, Tokens
from sflm_jax.model import LanguageModel
from sflm_jax.nets import Net


def spread(count: int, most: int | None) -> Int[np.ndarray, " n"]:
    """At most `most` of `count` indices, evenly spaced."""
    chosen = min(count, most or count)
    return np.arange(chosen) * count // max(chosen, 1)


def validation_loss(
    lm: LanguageModel, split: Split, *, examples: int | None, seed: int, batch_size: int | None
) -> dict[str, float]:
    """The mean loss of a token, and the perplexity or its bound if the method has one.

    Times are stratified over the whole set and follow the base schedule, so the figure does not
    depend on the batch size and can be compared between steps.
    """
    indices = spread(len(split), examples)
    strata = np.random.RandomState(seed).permutation(len(indices))
    total, tokens = 0.0, 0
    for index, real in lm.batches(len(indices), lm.codec.length, batch_size):
        batch = split.take(indices[index])
        mask = batch.mask & real[:, None]
        arrays = sharding.put_batch((strata[index], batch.tokens, mask), lm.mesh)
        with lm.computing():
            total += float(_summed_loss(lm.method, lm.net, np.uint32(seed), len(indices), *arrays))
        tokens += int(np.sum(lm.method.scored(mask)))
    loss = total / max(tokens, 1)
    metrics = {"validation_loss": loss, "validation_tokens": tokens}
    if lm.method.perplexity_key:
        metrics[lm.method.perplexity_key] = math.exp(min(loss, 700))
    return metrics


@jax.jit(static_argnames="method")
def _summed_loss(
    method: Method, net: Net, seed: Array, count: int, strata: Array, tokens: Tokens, mask: Mask
) -> Float[Array, ""]:
    keys = randomness.seeded_keys(seed, strata)
    return method.example_losses(net, None, keys, (strata, count), tokens, mask)[0].total
