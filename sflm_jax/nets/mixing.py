"""Local mixing: a depthwise convolution, with which a position reads its neighbours directly.

Attention can learn the same, but a small bidirectional model takes thousands of steps to do so.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sflm_jax.nets.cache import Cache, of_layer, written


class LocalMixing(nn.Module):
    reach: int  # Neighbours on each side.
    causal: bool

    @nn.compact
    def __call__(
        self, h: Float[Array, "b l d"], cache: Cache | None, layer: Array
    ) -> tuple[Float[Array, "b l d"], Cache | None]:
        (rows, length, width), reach = h.shape, self.reach
        taps = self.param("taps", nn.initializers.normal(0.3), (2 * reach + 1, width))
        before = jnp.zeros((rows, reach, width))
        if cache is not None and cache.states is not None:
            before = self._before(of_layer(cache.states, layer), cache.position, rows, length)
            if self.causal:
                states = written(cache.states, h, layer, cache.position + reach)
                cache = cache._replace(states=states)
        padded = jnp.concatenate([before, h, jnp.zeros_like(before)], 1)
        seen = range(reach + 1 if self.causal else 2 * reach + 1)
        return h + sum(taps[i] * padded[:, i : i + length] for i in seen), cache

    @nn.nowrap
    def _before(self, states: Array, position: Array, rows: int, length: int) -> Array:
        """The cached states that precede each row."""
        span = (rows // len(states) - 1) * length + 1
        window = jax.lax.dynamic_slice_in_dim(states, position, span + self.reach - 1, 1)
        before = [window[:, i : i + span : length] for i in range(self.reach)]
        return jnp.stack(before, 2).reshape(rows, self.reach, -1)
