"""From one tile of logits to tokens: temperature, filters, the likeliest ids and random draws.

Searches go through blocks of about sqrt(v) ids, so that only one cheap pass touches every logit.
"""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key

from sflm_jax import randomness
from sflm_jax.vocab.tiles import IMPOSSIBLE, block_size, fusion_barrier

Logits = Float[Array, "n v"]
Velocity = Literal["exact", "stochastic"]


@struct.dataclass
class Decoding:
    """How logits become a distribution. A new temperature or top_p does not recompile."""

    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = struct.field(pytree_node=False, default=None)
    velocity: Velocity = struct.field(pytree_node=False, default="exact")

    def shortlist(self, logits: Logits) -> tuple[Float[Array, "n k"], Int[Array, "n k"] | None]:
        """The tempered, filtered logits of the `top_k` likeliest ids, and those ids.

        Without `top_k` every id stays in its place and the ids are None.
        """
        scale, ids = 1 / self.temperature, None
        if self.top_p is not None:
            logits = jnp.where(_nucleus(logits * scale, self.top_p), logits, -jnp.inf)
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            logits, ids = _top_k(logits, self.top_k)
        return logits * scale, ids

    def log_probability(self, logits: Logits, ids: Int[Array, " n"]) -> Float[Array, " n"]:
        """The log-probability of one id in each row, after the temperature and the filters."""
        logits, kept = self.shortlist(logits)
        if kept is None:
            chosen = _take(logits, ids)
        else:
            chosen = jnp.where(kept == ids[:, None], logits, -jnp.inf).max(-1)
        return chosen - jax.nn.logsumexp(logits, -1)


def argmax(logits: Logits) -> Int[Array, " n"]:
    return _top_k(logits, 1)[1][:, 0]


def argmax_with_prob(logits: Logits) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    """The likeliest id in each row, and its probability."""
    peak, ids = _top_k(logits, 1)
    return ids[:, 0], 1 / jnp.exp(logits - peak).sum(-1)


def pick(decoding: Decoding, logits: Logits, keys: Key[Array, " n"]) -> Int[Array, " n"]:
    """Draws one id in each row from the tempered and filtered distribution."""
    if decoding.top_k is None and decoding.top_p is None:
        return draw(logits, keys, 1 / decoding.temperature)
    logits, ids = decoding.shortlist(logits)
    return draw(logits, keys) if ids is None else _take(ids, draw(logits, keys))


def draw(logits: Logits, keys: Key[Array, " n"], scale: float = 1.0) -> Int[Array, " n"]:
    """Draws from softmax(scale logits): a block, then an id within it, each drawn the same way.

    Each choice uses the Gumbel-max trick, so no running sum swallows small terms. The noise is
    built from 64 random bits, so it reaches about 32 where plain float32 noise stops at 16. That
    resolves probabilities down to about 1e-14.
    """
    rows, ids = logits.shape
    if ids <= 32:
        noise = randomness.each(functools.partial(jax.random.gumbel, mode="high"), keys, (ids,))
        return jnp.argmax(scale * (logits - logits.max(-1, keepdims=True)) + noise, -1)
    blocks, (block_keys, id_keys) = _blocks(logits), randomness.split(keys)
    peaks = fusion_barrier(jnp.maximum(blocks.max(-1, keepdims=True), IMPOSSIBLE))
    mass = fusion_barrier(jnp.exp(scale * (blocks - peaks))).sum(-1)
    # A no-op that ends XLA's CPU fusion, which would otherwise redo the sum for each use.
    mass = jax.lax.reduce_precision(mass, exponent_bits=8, mantissa_bits=23)
    block = draw(scale * (peaks[..., 0] - peaks.max(1)) + jnp.log(mass), block_keys)
    return block * blocks.shape[2] + draw(blocks[jnp.arange(rows), block], id_keys, scale)


def _take(x: Array, index: Int[Array, " n"]) -> Array:
    return jnp.take_along_axis(x, index[:, None], -1)[:, 0]


def _blocks(logits: Logits) -> Float[Array, "n count size"]:
    size = block_size(logits.shape[-1])
    padded = jnp.pad(logits, [(0, 0), (0, -logits.shape[-1] % size)], constant_values=-jnp.inf)
    return padded.reshape(len(logits), -1, size)


def _top_k(logits: Logits, k: int) -> tuple[Float[Array, "n k"], Int[Array, "n k"]]:
    blocks = _blocks(logits)
    if 4 * k > blocks.shape[1]:
        return jax.lax.top_k(logits, k)
    # The k largest logits lie in the k blocks with the largest maxima.
    best = jax.lax.top_k(blocks.max(-1), k)[1]
    rows, size = len(blocks), blocks.shape[2]
    values, index = jax.lax.top_k(blocks[jnp.arange(rows)[:, None], best].reshape(rows, -1), k)
    return values, size * jnp.take_along_axis(best, index // size, -1) + index % size


def _nucleus(logits: Logits, top_p: float) -> Bool[Array, "n v"]:
    """Marks each id for which the likelier ids together have at most `top_p` of the mass."""
    p = jax.nn.softmax(logits)
    # Positive floats are ordered like their bits, so 30 halvings find the exact cut with no sort.
    bits = jax.lax.bitcast_convert_type(p, jnp.int32)

    def refine(i: Array, cut: Array) -> Array:
        trial = cut + (1 << (29 - i))
        return jnp.where(jnp.where(bits >= trial, p, 0).sum(-1, keepdims=True) > top_p, trial, cut)

    cut = jax.lax.fori_loop(0, 30, refine, jnp.zeros((len(p), 1), jnp.int32))
    return bits >= cut
