"""Sums over the embedding table: velocities, posterior means and projected noise."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from sflm_jax import randomness, sphere
from sflm_jax.runtime import platforms
from sflm_jax.vocab.decoding import Decoding, Logits, pick
from sflm_jax.vocab.tiles import fusion_barrier, matmul

Embeddings = Float[Array, "v d"]


def velocity(
    decoding: Decoding,
    table: Embeddings,
    logits: Logits,
    z: Float[Array, "n d"],
    keys: Key[Array, " n"],
) -> Float[Array, "n d"]:
    """sum_v p_v log_z(e_v) over the unit rows of `table`, or one drawn term of that sum.

    log_z(e) is the tangent part of stretch(z . e) e, so the sum is two matrix products.
    """
    logits, ids = _posterior(decoding, table, logits, keys)
    if ids is not None:
        rows = table[ids]
        weights = jax.nn.softmax(logits) * sphere.stretch(jnp.sum(z[:, None] * rows, -1))
        return sphere.tangent(z, jnp.sum(weights[..., None] * rows, 1))
    mean = _expectation(
        logits, table, lambda rows: sphere.stretch(fusion_barrier(matmul(z, rows.T)))
    )
    return sphere.tangent(z, mean)


def mean_embedding(
    decoding: Decoding, table: Embeddings, logits: Logits, keys: Key[Array, " n"]
) -> Float[Array, "n d"]:
    """sum_v p_v e_v, or one drawn e_v."""
    logits, ids = _posterior(decoding, table, logits, keys)
    if ids is not None:
        return jnp.sum(jax.nn.softmax(logits)[..., None] * table[ids], 1)
    return posterior_mean(table, logits)


def posterior_mean(table: Embeddings, logits: Logits) -> Float[Array, "n d"]:
    """sum_v softmax(logits)_v e_v."""
    return _expectation(logits, table, lambda _: 1.0)


def _posterior(
    decoding: Decoding, table: Embeddings, logits: Logits, keys: Key[Array, " n"]
) -> tuple[Float[Array, "n k"], Int[Array, "n k"] | None]:
    """The filtered logits with their ids, or over the whole vocabulary if the ids are None."""
    if decoding.velocity == "stochastic":
        return jnp.zeros((len(logits), 1)), pick(decoding, logits, keys)[:, None]
    kept, ids = decoding.shortlist(logits)
    if ids is not None and ids.shape[1] * table.shape[1] > len(table):
        # Gathering this many rows would take more memory than the logits do.
        return jnp.full_like(logits, -jnp.inf).at[jnp.arange(len(ids))[:, None], ids].set(
            kept
        ), None
    return kept, ids


def _expectation(
    logits: Logits, table: Embeddings, factor: Callable[[Embeddings], Array | float]
) -> Float[Array, "n d"]:
    """sum_v softmax(logits)_v factor(e_v) e_v. A CPU takes as many ids at a time as stay cached."""
    most = platforms.current().table_chunk
    if most is None:  # As many rows as logits, a size that its products like.
        table = jnp.pad(table, [(0, logits.shape[1] - len(table)), (0, 0)])
    ids = len(table)
    size = min(ids, most or ids)
    peak = logits.max(-1, keepdims=True)

    def add(chunk: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        start = jnp.minimum(chunk * size, ids - size)  # The last chunk overlaps the one before.
        rows = jax.lax.dynamic_slice_in_dim(table, start, size)
        part = jax.lax.dynamic_slice_in_dim(logits, start, size, 1)
        new = start + jnp.arange(size) >= chunk * size
        weights = fusion_barrier(jnp.where(new, jnp.exp(part - peak), 0))
        return sums[0] + matmul(fusion_barrier(weights * factor(rows)), rows), sums[
            1
        ] + weights.sum(-1)

    zeros = (jnp.zeros((len(logits), table.shape[1])), jnp.zeros(len(logits)))
    total, mass = jax.lax.fori_loop(0, -(-ids // size), add, zeros)
    return total / mass[:, None]


def project_noise(
    keys: Key[Array, " b"], table: Embeddings, length: int, *, dense: bool = False
) -> Float[Array, "b l d"]:
    """n @ table for standard normal n of shape [b, l, v].

    That product is Gaussian with covariance table.T @ table, so unless `dense` is set it is drawn
    from d numbers, not v. Any loss of it keeps its expected value and its expected gradient.
    """
    size, width = table.shape
    if not dense and size > 4 * width:  # A tall table has a well-conditioned covariance.
        covariance = jnp.matmul(jax.lax.optimization_barrier(table.T), table, precision="highest")
        jitter = 1e-6 * jnp.trace(covariance) / width * jnp.eye(width)
        table = jnp.linalg.cholesky(covariance + jitter).T
    return randomness.each(jax.random.normal, keys, (length, len(table))) @ table
