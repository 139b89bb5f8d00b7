"""From one tile of logits to tokens: temperature, filters, the likeliest ids and random draws.

Searches go through blocks of about sqrt(v) ids, so that only one cheap pass touches every logit.
"""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, Key

Logits = Float[Array, "n v"]
Velocity = Literal["exact", "stochastic"]


@struct.dataclass
class Decoding:
    """How logits become a distribution. New values of the two floats compile nothing again."""

    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = struct.field(pytree_node=False, default=None)
    velocity: Velocity = struct.field(pytree_node=False, default="exact")

    def shortlist(self, logits: Logits) -> tuple[Float[Array, "n k"], Int[Array, "n k"] | None]:
        """The tempered, filtered logits of the `top_k` likeliest ids, and those ids.

        Without `top_k` every id stays in its place and the ids are None.
        """
        logits = logits * (1 / self.temperature)
        if self.top_p is not None:
            logits = _nucleus(logits, self.top_p)
        if self.top_k is None or self.top_k >= logits.shape[-1]:
            return logits, None
        return _top_k(logits, self.top_k)

    def log_probability(self, logits: Logits, ids: Int[Array, " n"]) -> Float[Array, " n"]:
        """Of one id in each row, under the tempered and filtered distribution."""
        logits, kept = self.shortlist(logits)
        if kept is None:
            chosen = _take(logits, ids)
        else:
            chosen = jnp.where(kept == ids[:, None], logits, -jnp.inf).max(-1)
        return chosen - jax.nn.logsumexp(logits, -1)


def argmax(logits: Logits) -> Int[Array, " n"]:
    return _top_k(logits, 1)[1][:, 0]


def pick(decoding: Decoding, logits: Logits, keys: Key[Array, " n"]) -> Int[Array, " n"]:
    """Draws one id in each row from the tempered and filtered distribution."""
    logits, ids = decoding.shortlist(logits)
    choice = draw(logits, keys)
    return choice if ids is None else _take(ids, choice)


def draw(logits: Logits, keys: Key[Array, " n"]) -> Int[Array, " n"]:
    """Draws from softmax(logits): first a block, then an id within it.

    Each stage is a Gumbel race, with no running sum to swallow small terms. The noise is built
    from 64 random bits, so it reaches about 32 where plain float32 noise stops at 16: a stage
    resolves chances down to about 1e-14.
    """
    blocks = _blocks(logits)
    count, size = blocks.shape[1:]
    noise = jax.vmap(lambda key: jax.random.gumbel(key, (count + size,), mode="high"))(keys)
    mass = jnp.exp(blocks - logits.max(-1)[:, None, None]).sum(-1)
    block = jnp.argmax(jnp.log(mass) + noise[:, :count], -1)
    within = _gather_blocks(logits, block[:, None], size)[0]
    return block * size + jnp.argmax(within + noise[:, count:], -1)


def _take(x: Array, index: Int[Array, " n"]) -> Array:
    return jnp.take_along_axis(x, index[:, None], -1)[:, 0]


def _blocks(logits: Logits) -> Float[Array, "n count size"]:
    size = 2 ** math.ceil(math.log2(logits.shape[-1]) / 2)
    padded = jnp.pad(logits, [(0, 0), (0, -logits.shape[-1] % size)], constant_values=-jnp.inf)
    return padded.reshape(len(logits), -1, size)


def _gather_blocks(logits: Logits, blocks: Int[Array, "n k"], size: int) -> tuple[Array, Array]:
    """The logits and ids in the given blocks of each row, side by side."""
    ids = (blocks[:, :, None] * size + jnp.arange(size)).reshape(len(logits), -1)
    return jnp.take_along_axis(logits, ids, -1, mode="fill", fill_value=-jnp.inf), ids


def _top_k(logits: Logits, k: int) -> tuple[Float[Array, "n k"], Int[Array, "n k"]]:
    blocks = _blocks(logits)
    if 4 * k > blocks.shape[1]:
        return jax.lax.top_k(logits, k)
    # The k largest logits lie in the k blocks with the largest maxima.
    best = jax.lax.top_k(blocks.max(-1), k)[1]
    candidates, ids = _gather_blocks(logits, best, blocks.shape[2])
    values, index = jax.lax.top_k(candidates, k)
    return values, jnp.take_along_axis(ids, index, -1)


def _nucleus(logits: Logits, top_p: float) -> Logits:
    """Keeps each id for which the likelier ids together have at most `top_p` of the mass."""
    p = jax.nn.softmax(logits)
    # Positive floats are ordered like their bits, so 30 halvings find the exact cut with no sort.
    bits = jax.lax.bitcast_convert_type(p, jnp.int32)

    def refine(i: Array, cut: Array) -> Array:
        trial = cut + (1 << (29 - i))
        return jnp.where(jnp.where(bits >= trial, p, 0).sum(-1, keepdims=True) > top_p, trial, cut)

    cut = jax.lax.fori_loop(0, 30, refine, jnp.zeros((len(p), 1), jnp.int32))
    return jnp.where(bits >= cut, logits, -jnp.inf)
