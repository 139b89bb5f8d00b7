"""The training loss on held-out examples."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from sflm_jax.runtime import devices
from sflm_jax import randomness
from sflm_jax.runtime import sharding
from sflm_jax.data import Split
from sflm_jax.methods.base import Mask, Method, Tokens
from sflm_jax.model import LanguageModel
from sflm_jax.nets import Net


def spread(count: int, most: int | None) -> Int[np.ndarray, " n"]:
    """At most `most` of `count` indices, evenly spaced."""
    chosen = min(count, most or count)
    return np.arange(chosen) * count // max(chosen, 1)


class ExampleLosses(NamedTuple):
    alphas: Float[np.ndarray, " n"]
    sums: Float[np.ndarray, " n"]
    counts: Int[np.ndarray, " n"]  # Of the positions that each sum runs over.


def example_losses(
    lm: LanguageModel, split: Split, *, examples: int | None, seed: int, batch_size: int | None
) -> ExampleLosses:
    """Times are stratified over the whole set and follow the base schedule, so the figures do not
    depend on the batch size and can be compared between steps."""
    indices, parts = spread(len(split), examples), []
    strata = np.random.RandomState(seed).permutation(len(indices))
    for index, real in lm.batches(len(indices), lm.codec.length, batch_size):
        batch = split.take(indices[index])
        arrays = sharding.put_batch((strata[index], *batch), lm.mesh)
        with lm.computing():
            found = _losses(lm.method, lm.net, np.uint32(seed), len(indices), *arrays)
        parts.append([sharding.fetch(x)[real] for x in found])
    return ExampleLosses(*map(np.concatenate, zip(*parts, strict=True)))


def validation_loss(lm: LanguageModel, split: Split, **options: Any) -> dict[str, float]:
    """The mean loss of a token, and the perplexity or its bound if the method has one."""
    _, sums, counts = example_losses(lm, split, **options)
    tokens = int(counts.sum())
    loss = float(sums.sum(dtype=float)) / max(tokens, 1)
    metrics = {"validation_loss": loss, "validation_tokens": tokens}
    if lm.method.perplexity_key:
        metrics[lm.method.perplexity_key] = math.exp(min(loss, 700))
    return metrics


@devices.jit(static_argnames="method")
def _losses(
    method: Method, net: Net, seed: Array, count: int, strata: Array, tokens: Tokens, mask: Mask
) -> tuple[Array, Array, Array]:
    keys = randomness.seeded_keys(seed, strata)
    loss, alphas = method.example_losses(net, None, keys, (strata, count), tokens, mask)
    return alphas, loss.by_position.sum(1), method.scored(mask).sum(1)
