"""Sums over the embedding table: velocities, posterior means and projected noise."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from sflm_jax import sphere
from sflm_jax.vocab.decoding import Decoding, Logits, pick
from sflm_jax.vocab.tiles import matmul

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
    p, ids = _posterior(decoding, table, logits, keys)
    if ids is not None:
        return jnp.sum(p[..., None] * sphere.log_map(z[:, None], table[ids]), 1)
    return sphere.tangent(z, matmul(p * sphere.stretch(matmul(z, table.T)), table))


def mean_embedding(
    decoding: Decoding, table: Embeddings, logits: Logits, keys: Key[Array, " n"]
) -> Float[Array, "n d"]:
    """sum_v p_v e_v, or one drawn e_v."""
    p, ids = _posterior(decoding, table, logits, keys)
    return matmul(p, table) if ids is None else jnp.sum(p[..., None] * table[ids], 1)


def _posterior(
    decoding: Decoding, table: Embeddings, logits: Logits, keys: Key[Array, " n"]
) -> tuple[Float[Array, "n k"], Int[Array, "n k"] | None]:
    """Probabilities with their ids, or over the whole vocabulary if the ids are None."""
    if decoding.velocity == "stochastic":
        return jnp.ones((len(logits), 1)), pick(decoding, logits, keys)[:, None]
    kept, ids = decoding.shortlist(logits)
    p = jax.nn.softmax(kept)
    if ids is not None and ids.shape[1] * table.shape[1] > len(table):
        # Gathering this many rows would take more memory than the logits do.
        return jnp.zeros_like(logits).at[jnp.arange(len(ids))[:, None], ids].set(p), None
    return p, ids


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
    return jax.vmap(lambda key: jax.random.normal(key, (length, len(table))))(keys) @ table
