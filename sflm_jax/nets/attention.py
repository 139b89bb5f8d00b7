"""Attention with rotary positions and an optional key-value cache."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sflm_jax.nets.kernels import Heads, fused_kernel
from sflm_jax.nets.settings import Wiring
from sflm_jax.runtime import autodiff, sharding


class Cache(NamedTuple):
    """The keys and values of all positions before `position`, for a causal network."""

    keys: Float[Array, "depth b heads length channels"]
    values: Float[Array, "depth b heads length channels"]
    position: Int[Array, ""]


def soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def split_heads(qkv: Float[Array, "b l 3*d"], heads: int, cache: Cache | None) -> list[Heads]:
    """Queries, keys and values, the first two rotated by their position."""
    batch, length, _ = qkv.shape
    # Columns are ordered (head, q/k/v, channel), so that splitting them over devices splits heads.
    q, k, v = jnp.split(qkv.reshape(batch, length, heads, 6, -1), 3, 3)
    half = q.shape[-1]
    angle = _positions(length, cache)[:, None, None, None] * 10000.0 ** (-jnp.arange(half) / half)
    signs = jnp.array([[-1.0], [1.0]])
    # Computed once: fused into its consumers, each sine would be recomputed for every head.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angle), signs * jnp.sin(angle)))
    q, k = ((x * cos + jnp.flip(x, 3) * sin).astype(x.dtype) for x in (q, k))
    return [x.reshape(batch, length, heads, -1).swapaxes(1, 2) for x in (q, k, v)]


def attend(
    q: Heads, k: Heads, v: Heads, scale: float, wiring: Wiring, cache: Cache | None, layer: Array
) -> tuple[Float[Array, "b l d"], Cache | None]:
    """softmax(scale q . k) v, with the heads joined."""
    batch, _, length, _ = q.shape
    q, k = q.astype(v.dtype), k.astype(v.dtype)
    if cache is not None:
        corner = (layer, 0, 0, cache.position, 0)
        cache = cache._replace(
            keys=jax.lax.dynamic_update_slice(cache.keys, k[None], corner),
            values=jax.lax.dynamic_update_slice(cache.values, v[None], corner),
        )
        k, v = cache.keys[layer], cache.values[layer]
    plain = functools.partial(_plain, scale=scale, wiring=wiring, cache=cache)
    if cache is None and (kernel := fused_kernel(v.dtype, length, v.shape[-1], wiring)):
        fused = functools.partial(kernel, scale=scale, wiring=wiring)
        # XLA cannot split a kernel, so each device gets its own examples and heads.
        mixed = sharding.on_own_heads(autodiff.with_fallback(fused, plain), q, k, v)
    else:
        mixed = plain(q, k, v)
    return mixed.swapaxes(1, 2).reshape(batch, length, -1), cache


def _plain(
    q: Heads, k: Heads, v: Heads, scale: float, wiring: Wiring, cache: Cache | None
) -> Heads:
    scores = jnp.einsum("bhqc,bhkc->bhqk", q, k, preferred_element_type=jnp.float32)
    scores = soft_cap(scores * scale, wiring.attention_cap)
    if wiring.causal:
        visible = jnp.arange(k.shape[2]) <= _positions(q.shape[2], cache)[:, None]
        scores = jnp.where(visible, scores, -jnp.inf)
    return jax.nn.softmax(scores).astype(v.dtype) @ v


def _positions(length: int, cache: Cache | None) -> Int[Array, " l"]:
    return jnp.arange(length) + (0 if cache is None else cache.position)
