"""The training loss on held-out examples."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from sflm_jax import randomness
from sflm_jax.inputs.splits import Split
from sflm_jax.methods import blocks
from sflm_jax.methods.base import Mask, Method, Tokens
from sflm_jax.model import LanguageModel
from sflm_jax.nets import Net
from sflm_jax.runtime import devices, sharding


class ExampleLosses(NamedTuple):
    alphas: Float[np.ndarray, " n"]
    sums: Float[np.ndarray, " n"]
    counts: Int[np.ndarray, " n"]  # How many positions each sum covers.


def example_losses(
    lm: LanguageModel, split: Split, seed: int, batch_size: int | None
) -> ExampleLosses:
    """Times are stratified over the whole set and follow the base schedule, so the figures do not
    depend on the batch size and can be compared between steps."""
    strata, parts = np.random.RandomState(seed).permutation(len(split)), []
    for index, real in lm.batches(len(split), lm.codec.length, batch_size):
        arrays = sharding.put_batch((strata[index], *split.take(index)), lm.mesh)
        with lm.computing():
            found = _losses(lm.method, lm.net, np.uint32(seed), len(split), *arrays)
        parts.append([sharding.fetch(x)[real] for x in found])
    return ExampleLosses(*map(np.concatenate, zip(*parts, strict=True)))


def mean_loss(losses: ExampleLosses, perplexity_key: str | None) -> dict[str, float]:
    """The mean loss of a token, and the perplexity or its bound if the method has one."""
    _, sums, counts = losses
    tokens = int(counts.sum())
    loss = float(sums.sum(dtype=float)) / max(tokens, 1)
    metrics = {"validation_loss": loss, "validation_tokens": tokens}
    if perplexity_key:
        metrics[perplexity_key] = math.exp(min(loss, 700))
    return metrics


@devices.jit(static_argnames="method")
def _losses(
    method: Method, net: Net, seed: Array, count: int, strata: Array, tokens: Tokens, mask: Mask
) -> tuple[Array, Array, Array]:
    net = dataclasses.replace(net, schedule_table=None)
    keys, alphas = method.draw_alphas(net, randomness.seeded_keys(seed, strata), strata, count)
    loss = blocks.denoising_loss(method, net, keys, tokens, mask, alphas)
    return alphas, loss.by_position.sum(1), method.scored(mask).sum(1)
