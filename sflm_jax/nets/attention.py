"""Attention with rotary positions and an optional key-value cache."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sflm_jax.nets.cache import Cache, of_layer, positions, written
from sflm_jax.nets.kernels import Heads, fused_kernel
from sflm_jax.nets.settings import Wiring
from sflm_jax.runtime import autodiff, sharding


def soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def split_heads(qkv: Float[Array, "b l 3*d"], heads: int, cache: Cache | None) -> list[Heads]:
    """Queries, keys and values, the first two rotated by their position."""
    batch, length, _ = qkv.shape
    # Columns are ordered (head, q/k/v, channel), so that splitting them over devices splits heads.
    q, k, v = jnp.split(qkv.reshape(batch, length, heads, 6, -1), 3, 3)
    half = q.shape[-1]
    places = positions(batch, length, cache)[..., None, None, None]
    angle = places * 10000.0 ** (-jnp.arange(half) / half)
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
    if cache is not None and wiring.causal:
        cache = cache._replace(
            keys=written(cache.keys, k, layer, cache.position),
            values=written(cache.values, v, layer, cache.position),
        )
    plain = functools.partial(_plain, scale=scale, wiring=wiring)
    if wiring.isolated:
        mixed = v
    elif cache is not None and not wiring.causal:
        mixed = _after_prefix(q, k, v, scale, wiring, cache, layer)
    elif cache is not None and not cache.is_spanned_by(batch, length):
        k, v = of_layer(cache.keys, layer), of_layer(cache.values, layer)
        mixed = plain(q, k, v, cache=cache)
    elif kernel := fused_kernel(v.dtype, length, v.shape[-1], wiring):
        fused = functools.partial(kernel, scale=scale, wiring=wiring)
        # XLA cannot split a kernel, so each device gets its own examples and heads.
        mixed = sharding.on_own_heads(autodiff.with_fallback(fused, plain), q, k, v)
    else:
        mixed = plain(q, k, v)
    return mixed.swapaxes(1, 2).reshape(batch, length, -1), cache


def _scores(q: Heads, k: Heads, scale: float, wiring: Wiring) -> Float[Array, "b heads q k"]:
    scores = jnp.einsum("bhqc,bhkc->bhqk", q, k, preferred_element_type=jnp.float32)
    return soft_cap(scores * scale, wiring.attention_cap)


def _plain(
    q: Heads, k: Heads, v: Heads, scale: float, wiring: Wiring, cache: Cache | None = None
) -> Heads:
    scores = _scores(q, k, scale, wiring)
    if wiring.causal:
        visible = jnp.arange(k.shape[2]) <= positions(len(q), q.shape[2], cache).T
        scores = jnp.where(visible, scores, -jnp.inf)
    return jax.nn.softmax(scores).astype(v.dtype) @ v


def _after_prefix(
    q: Heads, k: Heads, v: Heads, scale: float, wiring: Wiring, cache: Cache, layer: Array
) -> Heads:
    """Each row is a block. It attends to itself and to the cached positions before it."""
    rows, heads, size, _ = q.shape
    batch, blocks = cache.batch_size, rows // cache.batch_size
    keys, values = of_layer(cache.keys, layer), of_layer(cache.values, layer)

    def by_example(x: Array) -> Array:
        joined = x.reshape(batch, blocks, heads, size, -1).swapaxes(1, 2)
        return joined.reshape(batch, heads, blocks * size, -1)

    def by_block(x: Array) -> Array:
        apart = x.reshape(batch, heads, blocks, size, -1).swapaxes(1, 2)
        return apart.reshape(rows, heads, size, -1)

    starts = cache.position + jnp.arange(blocks * size) // size * size
    visible = jnp.arange(keys.shape[2]) < starts[:, None]
    earlier = jnp.where(visible, _scores(by_example(q), keys, scale, wiring), -jnp.inf)
    own = by_example(_scores(q, k, scale, wiring))
    peak = jax.lax.stop_gradient(jnp.maximum(earlier.max(-1), own.max(-1)))[..., None]
    earlier, own = jnp.exp(earlier - peak), jnp.exp(own - peak)
    total = earlier.sum(-1, keepdims=True) + own.sum(-1, keepdims=True)
    mixed = by_block(earlier.astype(v.dtype) @ values) + by_block(own).astype(v.dtype) @ v
    return (mixed / by_block(total)).astype(v.dtype)
