"""What the two backbones share."""

import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sflm_jax import randomness, sharding
from sflm_jax.nets.attention import Cache
from sflm_jax.nets.settings import ModelSettings, Wiring
from sflm_jax.randomness import Keys

Hidden = Float[Array, "b l d"]
Initializer = Callable[..., Array]


class Context(NamedTuple):
    """What every block sees unchanged."""

    condition: Float[Array, "b 1 c"] | None  # The embedded noise level.
    dropout_keys: Keys | None  # None turns dropout off.


def fan_in_uniform(fan_in: int) -> Initializer:
    """Uniform on +-1 / sqrt(fan_in), as in the paper."""

    def init(key: PRNGKeyArray, shape: tuple[int, ...], dtype: jnp.dtype = jnp.float32) -> Array:
        return jax.random.uniform(key, shape, dtype, -1, 1) / math.sqrt(fan_in)

    return init


def linear(
    x: Array, features: int, name: str, dtype: jnp.dtype | None = None, *, bias: bool = True
) -> Array:
    init = fan_in_uniform(x.shape[-1])
    return nn.Dense(features, bias, dtype, kernel_init=init, bias_init=init, name=name)(x)


def modulation(context: Context, count: int, width: int) -> list[Array]:
    """`count` vectors that depend on the noise level and start at zero; zeros if there is none."""
    if context.condition is None:
        return [jnp.zeros(width)] * count
    layer = nn.Dense(count * width, kernel_init=nn.initializers.zeros, name="modulation")
    return jnp.split(layer(context.condition), count, -1)


class NoiseEmbedding(nn.Module):
    width: int

    @nn.compact
    def __call__(self, level: Float[Array, " b"]) -> Float[Array, "b 1 c"]:
        angle = level[:, None, None] * 10000.0 ** (-jnp.arange(128) / 128)
        features = jnp.concatenate([jnp.cos(angle), jnp.sin(angle)], -1)
        return nn.silu(linear(nn.silu(linear(features, self.width, "up")), self.width, "down"))


class Block(nn.Module):
    """One layer. Subclasses write `transform`."""

    settings: ModelSettings
    wiring: Wiring

    def transform(
        self, h: Hidden, cache: Cache | None, layer: Int[Array, ""], context: Context
    ) -> tuple[Hidden, Cache | None]:
        raise NotImplementedError

    @nn.compact
    def __call__(
        self, carry: tuple[Hidden, Cache | None], layer: Int[Array, ""], context: Context
    ) -> tuple[tuple[Hidden, Cache | None], None]:
        h, cache = self.transform(sharding.keep_split(carry[0]), carry[1], layer, context)
        return (sharding.keep_split(h), cache), None

    def dropout(self, x: Hidden, context: Context, site: Int[Array, ""]) -> Hidden:
        rate = self.settings.dropout
        if context.dropout_keys is None or rate == 0:
            return x
        # Each 32-bit draw serves two channels, which halves the cost of the mask.
        keys = randomness.fold(context.dropout_keys, site)
        bits = randomness.each(jax.random.bits, keys, (x.shape[1], x.shape[2] // 2))
        keep = jnp.concatenate([bits >> 16, bits & 0xFFFF], -1) >= round(rate * 2**16)
        return jnp.where(keep, x / (1 - rate), 0)
