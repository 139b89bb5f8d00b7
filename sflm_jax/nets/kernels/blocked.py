"""Attention for CPUs: a few heads at a time, so that their scores stay in the cache.

The backward pass recomputes the scores. They are laid out [key, query] there, because XLA's fast
CPU product cannot take a transposed left side.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

_SCORES_AT_ONCE = 2**18

Rows = Float[Array, "*heads l channels"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def blocked_attention(q: Rows, k: Rows, v: Rows, causal: bool) -> Rows:
    """softmax(q . k) v."""
    return _forward(q, k, v, causal)[0]


def _forward(q: Rows, k: Rows, v: Rows, causal: bool) -> tuple[Rows, tuple[Array, ...]]:
    def attend(q: Rows, k: Rows, v: Rows) -> tuple[Rows, Array]:
        scores = _hide(q @ k.mT, jnp.tril) if causal else q @ k.mT
        peak = scores.max(-1, keepdims=True)
        odds = jnp.exp(scores - peak)
        total = odds.sum(-1, keepdims=True)
        return odds @ v / total, peak + jnp.log(total)

    mixed, log_total = (checkpoint_name(x, "attention") for x in _by_groups(attend, q, k, v))
    return mixed, (q, k, v, mixed, log_total)


def _backward(causal: bool, saved: tuple[Array, ...], d_mixed: Rows) -> tuple[Rows, ...]:
    def pull(q: Rows, k: Rows, v: Rows, mixed: Rows, log_total: Array, d_mixed: Rows) -> Any:
        scores = _hide(k @ q.mT, jnp.triu) if causal else k @ q.mT
        weights = jnp.exp(scores - log_total.mT)
        d_scores = weights * (v @ d_mixed.mT - jnp.sum(mixed * d_mixed, -1)[..., None, :])
        barrier = jax.lax.optimization_barrier
        return barrier(barrier(k.mT) @ d_scores).mT, d_scores @ q, weights @ d_mixed

    return _by_groups(pull, *saved, d_mixed)


blocked_attention.defvjp(_forward, _backward)


def _hide(scores: Array, visible: Callable[[Array], Array]) -> Array:
    return jnp.where(visible(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)


def _by_groups(fn: Callable[..., tuple[Array, ...]], *arrays: Array) -> tuple[Array, ...]:
    batch, heads, length, _ = arrays[0].shape
    most = max(_SCORES_AT_ONCE // length**2, 1)
    size = max(n for n in range(1, most + 1) if batch * heads % n == 0)
    groups = [x.reshape(-1, size, *x.shape[2:]) for x in arrays]
    results = jax.lax.map(lambda group: fn(*group), groups)
    return tuple(x.reshape(batch, heads, *x.shape[2:]) for x in results)
