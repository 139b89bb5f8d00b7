"""S-arch, after nGPT: hidden states and weight vectors all lie on the sphere.

Some vectors are stored at 1 / sqrt(d) and scaled up at use, which sets their learning rate.
"""

import functools
import math

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sflm_jax import sphere
from sflm_jax.nets.attention import attend, split_heads
from sflm_jax.nets.cache import Cache
from sflm_jax.nets.layers import Block, Context, Hidden, linear, modulation
from sflm_jax.nets.network import Network, Params

# The axis of each kernel that faces the residual stream.
_UNIT_AXES = {"qkv": -2, "attention_out": -1, "mlp_in": -2, "mlp_out": -1}
_NORMAL = nn.initializers.normal(1.0)


def _unit(x: Array, axis: int = -1) -> Array:
    return sphere.normalize(x, axis, floor=1e-6)


def _move(h: Hidden, target: Hidden, rate: Array) -> Hidden:
    h = _unit(h)
    return _unit(h + jnp.abs(rate) * (_unit(target) - h))


class SArchBlock(Block):
    def transform(
        self, h: Hidden, cache: Cache | None, layer: Int[Array, ""], context: Context
    ) -> tuple[Hidden, Cache | None]:
        width, heads, dtype = self.settings.width, self.settings.heads, self.settings.dtype
        root = math.sqrt(width)

        def gain(name: str, size: int = width, start: float = 1 / root) -> Array:
            return root * self.param(name, nn.initializers.constant(start), (size,), jnp.float32)

        dense = functools.partial(linear, dtype=dtype, init=_NORMAL)
        attention_shift, mlp_shift = modulation(context, 2, width)

        q, k, v = split_heads(dense(h, 3 * width, "qkv", bias=False), heads, cache)
        qk_gain = gain("qk_gain").reshape(heads, 1, -1)
        q, k = qk_gain * _unit(q), qk_gain * _unit(k)
        y, cache = attend(q, k, v, math.sqrt(width / heads), self.wiring, cache, layer)
        y = self.dropout(dense(y, width, "attention_out", bias=False), context, 2 * layer)
        h = _move(h, y, 0.05 * gain("attention_rate") + attention_shift)

        y = gain("mlp_gain", 4 * width, 1.0) * dense(h, 4 * width, "mlp_in")
        y = self.dropout(dense(nn.gelu(y), width, "mlp_out"), context, 2 * layer + 1)
        return _move(h, y, 0.05 * gain("mlp_rate") + mlp_shift), cache


class SArch(Network):
    standard = True

    def transform(
        self, h: Hidden, cache: Cache | None, context: Context
    ) -> tuple[Hidden, Cache | None]:
        return self.run_blocks(SArchBlock, h, cache, context)

    def declare_head(self) -> None:
        width, rows = self.settings.width, self.wiring.rows
        self.param("head_kernel", _NORMAL, (width, rows))
        self.param("head_gain", nn.initializers.constant(width**-0.5), (rows,), jnp.float32)

    @nn.nowrap
    def head_weights(self, params: Params) -> tuple[Float[Array, "d v"], Float[Array, " v"]]:
        gain = math.sqrt(self.settings.width) * params["head_gain"]
        return gain * params["head_kernel"], jnp.zeros_like(gain)

    @nn.nowrap
    def constrain(self, params: Params) -> Params:
        blocks = dict(params["blocks"])
        for name, axis in _UNIT_AXES.items():
            blocks[name] = {**blocks[name], "kernel": _unit(blocks[name]["kernel"], axis)}
        return {**params, "blocks": blocks, "head_kernel": _unit(params["head_kernel"], 0)}
