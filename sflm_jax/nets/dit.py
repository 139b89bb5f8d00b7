"""The diffusion transformer: pre-norm blocks that the noise level shifts, scales and gates."""

import flax.linen as nn
from jaxtyping import Array, Int

from sflm_jax.nets.attention import attend, split_heads
from sflm_jax.nets.cache import Cache
from sflm_jax.nets.layers import Block, Context, Hidden, Norm, linear, modulation
from sflm_jax.nets.network import Network


class DiTBlock(Block):
    def transform(
        self, h: Hidden, cache: Cache | None, layer: Int[Array, ""], context: Context
    ) -> tuple[Hidden, Cache | None]:
        width, heads, dtype = self.settings.width, self.settings.heads, self.settings.dtype
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation(context, 6, width)
        if context.condition is None:
            gate1, gate2 = gate1 + 1, gate2 + 1

        qkv = linear(Norm(name="norm1")(h, shift1, scale1), 3 * width, "qkv", dtype, bias=False)
        q, k, v = split_heads(qkv, heads, cache)
        y, cache = attend(q, k, v, (width / heads) ** -0.5, self.wiring, cache, layer)
        y = linear(y, width, "attention_out", dtype, bias=False)
        h = h + gate1 * self.dropout(y, context, 2 * layer)

        y = linear(Norm(name="norm2")(h, shift2, scale2), 4 * width, "mlp_in", dtype)
        y = linear(nn.gelu(y), width, "mlp_out", dtype)
        return h + gate2 * self.dropout(y, context, 2 * layer + 1), cache


class DiT(Network):
    standard = True

    def transform(
        self, h: Hidden, cache: Cache | None, context: Context
    ) -> tuple[Hidden, Cache | None]:
        h, cache = self.run_blocks(DiTBlock, h, cache, context)
        shift, scale = modulation(context, 2, self.settings.width)
        return Norm(name="norm")(h, shift, scale), cache
