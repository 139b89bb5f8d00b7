"""Applies the output head to a few positions at a time, so the logits never exist all at once."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PyTree

from sflm_jax.runtime import platforms, sharding

IMPOSSIBLE = -1e30
"""The logit of an id that is never predicted. Finite, so that products with it stay defined."""


@struct.dataclass
class Head:
    """The linear map from hidden states to logits."""

    kernel: Float[Array, "d v"]  # In the dtype to compute in.
    bias: Float[Array, " v"] | None  # None: it is the kernel's last row.
    tile_size: int | None = struct.field(pytree_node=False, default=None)  # Logits in a tile.

    def __call__(self, hidden: Float[Array, "n d"], dtype: Any = "float32") -> Float[Array, "n v"]:
        """Float32 logits. Unless the bias is folded in, they pass through memory as `dtype`."""
        if self.bias is None:
            return fusion_barrier(
                matmul(jnp.hstack([hidden, jnp.ones((len(hidden), 1))]), self.kernel)
            )
        logits = matmul(hidden, self.kernel, dtype) + self.bias.astype(dtype)
        return logits.astype(jnp.float32)

    def padded(self) -> Self:
        """The same map, with impossible ids added up to a multiple of the `block_size`."""
        if self.bias is None:
            return self
        extra = -len(self.bias) % block_size(len(self.bias))
        kernel = jnp.pad(self.kernel, [(0, 0), (0, extra)])
        bias = jnp.pad(self.bias, (0, extra), constant_values=IMPOSSIBLE)
        return dataclasses.replace(self, kernel=kernel, bias=bias).folded()

    def folded(self) -> Self:
        """The same map. A CPU gets the bias into the kernel, which saves a pass over the logits."""
        if self.bias is None or not platforms.current().fold_bias:
            return self
        kernel = jnp.vstack([self.kernel, self.bias.astype(self.kernel.dtype)])
        return dataclasses.replace(self, kernel=kernel, bias=None)


class Loss(NamedTuple):
    """Weighted losses. Only `total` carries a gradient."""

    total: Float[Array, ""]
    by_position: Float[Array, "b l"]


def block_size(ids: int) -> int:
    """The power of two at or above sqrt(ids). Searches and sums go through blocks of this size."""
    return 2 ** math.ceil(math.log2(ids) / 2)


def fusion_barrier(x: PyTree) -> PyTree:
    """Has x computed once, on its own. XLA's CPU fusions of a product and more are slow."""
    return jax.lax.optimization_barrier(x) if platforms.current().fusion_barriers else x


def matmul(
    x: Float[Array, "*batch n"], y: Float[Array, "n m"], dtype: Any = "float32"
) -> Float[Array, "*batch m"]:
    """x @ y as `dtype`, multiplied in y's dtype and summed in float32."""
    return jnp.matmul(x.astype(y.dtype), y, preferred_element_type=dtype)


def cross_entropy(logits: Float[Array, "n v"], targets: Int[Array, " n"]) -> Float[Array, " n"]:
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, targets[:, None], -1)[:, 0]


def map_logits(
    fn: Callable[..., PyTree],
    head: Head,
    hidden: Float[Array, "b l d"],
    active: Bool[Array, "b l"],
    *per_position: Array,
    shared: tuple[Any, ...] = (),
) -> PyTree:
    """fn(*shared, logits, *per_position) at the active positions, and zeros at the others.

    fn gets logits [n, v] and the same n rows of each [b, l, ...] array, and returns n rows.
    Some ids with the logit IMPOSSIBLE follow the real ones. Arrays that fn needs whole must come
    through `shared`, not a closure.
    """

    def local(whole: tuple[Head, Any], batch: Any) -> PyTree:
        head, shared = whole

        def visit(_: None, __: Array, hidden: Array, *rest: Array) -> tuple[None, PyTree]:
            return None, fn(*shared, head(hidden), *rest)

        return _fold_tiles(visit, None, head, *batch)[1]

    return sharding.on_each_device(local, (head.padded(), shared), (active, hidden, *per_position))


def sum_losses(
    fn: Callable[..., Float[Array, " n"]],
    head: Head,
    hidden: Float[Array, "b l d"],
    weights: Float[Array, "b l"],
    *per_position: Array,
) -> Loss:
    """The sum of weights * fn(logits, *per_position), differentiable in `head` and `hidden`.

    Each tile's gradients are formed while its logits exist: three matrix products and no
    recomputation. Positions of weight 0 are skipped.
    """

    @jax.custom_vjp
    def local(head: Head, batch: Any) -> tuple[Array, Array]:
        def visit(_: None, __: Array, hidden: Array, weights: Array, *rest: Array) -> Any:
            return None, weights * fn(head(hidden), *rest)

        losses = _fold_tiles(visit, None, head, *batch)[1]
        return losses, losses

    def forward(head: Head, batch: Any) -> Any:
        (width, ids), dtype = head.kernel.shape, head.kernel.dtype
        head = head.padded() if platforms.current().alignment > 1 else head
        folded, extra = head.folded(), platforms.current().alignment

        def visit(sums: Any, live: Array, hidden: Array, weights: Array, *rest: Array) -> Any:
            losses, scale, d_logits = _with_d_logits(fn, folded(hidden, dtype), ids, dtype, *rest)
            scale = jnp.where(live, weights * scale, 0)[:, None]
            # A column of ones gives the bias's gradient in the same pass.
            inputs = scale * jnp.pad(hidden, [(0, 0), (0, extra)], constant_values=1)
            # Rounded first, so that a GPU can fold the transpose into the product.
            inputs = fusion_barrier(inputs.astype(dtype).T)
            d_hidden = scale * fusion_barrier(matmul(d_logits, head.kernel.T))
            return sums + matmul(inputs, d_logits), (weights * losses, d_hidden)

        zeros = jnp.zeros((width + extra, head.kernel.shape[1]))
        sums, (losses, d_hidden) = _fold_tiles(visit, zeros, head, *batch)
        return (losses, losses), (sums[: width + 1, :ids], d_hidden)

    def backward(gradients: Any, cotangents: tuple[Array, Array]) -> Any:
        # The first output is only ever summed, so all its cotangents are equal.
        sums, d_hidden = (cotangents[0][0, 0] * gradient for gradient in gradients)
        d_head = Head(sums[:-1].astype(head.kernel.dtype), sums[-1], head.tile_size)
        return d_head, (None, d_hidden.astype(hidden.dtype), None, *[None] * len(per_position))

    local.defvjp(forward, backward)
    batch = (weights != 0, hidden, weights.astype(jnp.float32), *per_position)
    totals, losses = sharding.on_each_device(local, head, batch)
    return Loss(totals.sum(), jax.lax.stop_gradient(losses))


def _with_d_logits(
    fn: Callable[..., Array], logits: Float[Array, "n v"], ids: int, dtype: Any, *rest: Array
) -> tuple[Float[Array, " n"], Float[Array, " n"], Float[Array, "n v"]]:
    """Each row's loss over its first `ids` logits, and its gradient as a factor times a row.

    Cross-entropy leaves the softmax's division to that factor, which saves a pass over the tile.
    """
    if fn is not cross_entropy:
        losses, pullback = jax.vjp(lambda logits: fn(logits[:, :ids], *rest), logits)
        return losses, jnp.ones_like(losses), pullback(jnp.ones_like(losses))[0].astype(dtype)
    targets, peak = (jnp.arange(len(logits)), *rest), logits.max(-1)
    gap, logits = fusion_barrier((peak - logits[targets], logits))
    odds = fusion_barrier(jnp.exp(logits - peak[:, None]))
    total = odds.sum(-1)
    d_logits = odds.astype(dtype).at[targets].set((jnp.exp(-gap) - total).astype(dtype))
    return jnp.log(total) + gap, 1 / total, d_logits


def _fold_tiles(
    visit: Callable[..., tuple[PyTree, PyTree]],
    carry: PyTree,
    head: Head,
    active: Bool[Array, "b l"],
    *arrays: Array,
) -> tuple[PyTree, PyTree]:
    """Calls visit(carry, live, *rows) -> (carry, result rows) until all active rows are seen.

    `live` is False at the rows that only fill up the last tile; their results are dropped.
    """
    count, flat = active.size, active.ravel()
    rows = [jnp.asarray(x).reshape(count, *x.shape[2:]) for x in arrays]
    limit = head.tile_size or platforms.current().tile_size
    tiles = -(-count // max(limit // head.kernel.shape[1], 1))
    size = -(-count // tiles)
    size += -size % platforms.current().alignment

    if tiles == 1:
        carry, results = visit(carry, flat, *rows)
        results = jax.tree.map(lambda x: jnp.where(flat, x.T, jnp.zeros_like(x.T)).T, results)
    else:
        order = jnp.nonzero(flat, size=tiles * size, fill_value=count)[0].reshape(tiles, size)

        def visit_rows(carry: PyTree, index: Array) -> tuple[PyTree, PyTree]:
            return visit(carry, index < count, *(x[jnp.minimum(index, count - 1)] for x in rows))

        def body(tile: Array, state: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            carry, part = visit_rows(state[0], index := order[tile])
            return carry, jax.tree.map(lambda x, y: x.at[index].set(y, mode="drop"), state[1], part)

        shapes = jax.eval_shape(visit_rows, carry, order[0])[1]
        results = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), shapes)
        carry, results = jax.lax.fori_loop(0, -(-flat.sum() // size), body, (carry, results))
    return carry, jax.tree.map(lambda x: x.reshape(*active.shape, *x.shape[1:]), results)
