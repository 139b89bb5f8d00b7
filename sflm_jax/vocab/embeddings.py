"""Sums over the embedding table: velocities, posterior means and projected noise."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from sflm_jax import randomness, sphere
from sflm_jax.runtime import autodiff, platforms
from sflm_jax.vocab.decoding import Decoding, Logits, argmax, pick
from sflm_jax.vocab.tiles import Head, fusion_barrier, matmul

Embeddings = Float[Array, "v d"]


def aligned_table(table: Embeddings, head: Head) -> Embeddings:
    """The table as the functions here use it. Pass it in `shared`, or each tile pads it again."""
    return _padded(table.astype(head.kernel.dtype), head.padded().kernel.shape[1])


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
    return sphere.tangent(z, _expectations(logits, table, z)[0])


def velocity_mean_and_argmax(
    decoding: Decoding,
    table: Embeddings,
    logits: Logits,
    z: Float[Array, "n d"],
    keys: Key[Array, " n"],
) -> tuple[Float[Array, "n d"], Float[Array, "n d"], tuple[Int[Array, " n"], Float[Array, " n"]]]:
    """`velocity`, `posterior_mean` and `argmax_with_prob`, sharing their exponentials."""

    def apart(decoding: Decoding, table: Array, logits: Array, z: Array, keys: Array) -> Any:
        return [velocity(decoding, table, logits, z, keys), *_expectations(logits, table, None)]

    def together(_: Decoding, table: Array, logits: Array, z: Array, __: Array) -> Any:
        stretched, *rest = _expectations(logits, table, z, None)
        return [sphere.tangent(z, stretched), *rest]

    @jax.custom_jvp
    def read(decoding: Decoding, *arrays: Array) -> Any:
        if decoding.velocity != "exact" or decoding.top_k or decoding.top_p is not None:
            return apart(decoding, *arrays)
        return jax.lax.cond(decoding.temperature == 1, together, apart, decoding, *arrays)

    # Differentiating `together` would give the temperature no gradient.
    read.defjvp(functools.partial(autodiff.jvp, apart), symbolic_zeros=True)
    v, mean, probability = read(decoding, table, logits, z, keys)
    return v, mean, (argmax(logits), probability)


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
    return _expectations(logits, table, None)[0]


def _posterior(
    decoding: Decoding, table: Embeddings, logits: Logits, keys: Key[Array, " n"]
) -> tuple[Float[Array, "n k"], Int[Array, "n k"] | None]:
    """The filtered logits with their ids, or over the whole vocabulary if the ids are None."""
    if decoding.velocity == "stochastic":
        return jnp.zeros((len(logits), 1)), pick(decoding, logits, keys)[:, None]
    kept, ids = decoding.shortlist(logits)
    if ids is not None and ids.shape[1] * table.shape[1] > len(table):
        # Gathering this many rows would take more memory than the logits do.
        rows = jnp.arange(len(ids))[:, None]
        return jnp.full_like(logits, -jnp.inf).at[rows, ids].set(kept), None
    return kept, ids


def _padded(table: Embeddings, ids: int) -> Embeddings:
    """Where the table is multiplied whole, it needs a row for each logit, padding included."""
    whole = platforms.current().table_chunk is None
    return jnp.pad(table, [(0, ids - len(table)), (0, 0)]) if whole and ids > len(table) else table


def _expectations(logits: Logits, table: Embeddings, *points: Array | None) -> list[Array]:
    """With p = softmax(logits): sum_v p_v stretch(z . e_v) e_v for each z, and then max_v p_v.

    A z of None leaves out the stretch.
    """
    table = _padded(table, logits.shape[1])
    ids = len(table)
    size = min(ids, platforms.current().table_chunk or ids)
    peak = logits.max(-1, keepdims=True)

    def add(chunk: Array, sums: list[Array]) -> list[Array]:
        start = jnp.minimum(chunk * size, ids - size)  # The last chunk overlaps the one before.
        rows = jax.lax.dynamic_slice_in_dim(table, start, size)
        part = jax.lax.dynamic_slice_in_dim(logits, start, size, 1)
        new = start + jnp.arange(size) >= chunk * size
        weights = fusion_barrier(jnp.where(new, jnp.exp(part - peak), 0))

        def term(z: Array | None) -> Array:
            factor = 1.0 if z is None else sphere.stretch(fusion_barrier(matmul(z, rows.T)))
            return matmul(fusion_barrier(weights * factor), rows)

        return jax.tree.map(jnp.add, sums, [*map(term, points), weights.sum(-1)])

    zeros = [jnp.zeros((len(logits), table.shape[1]))] * len(points) + [jnp.zeros(len(logits))]
    *totals, mass = jax.lax.fori_loop(0, -(-ids // size), add, zeros)
    return [total / mass[:, None] for total in totals] + [1 / mass]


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
