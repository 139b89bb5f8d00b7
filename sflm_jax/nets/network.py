"""The frame around a backbone's blocks: embedding table, noise level, positions and head."""

import functools
import math
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, PRNGKeyArray

from sflm_jax.nets.attention import Cache
from sflm_jax.nets.layers import Block, Context, Hidden, NoiseEmbedding, fan_in_uniform, linear
from sflm_jax.nets.settings import ModelSettings, Wiring
from sflm_jax.randomness import Keys
from sflm_jax.schedules import Table
from sflm_jax.tokens import Vocabulary
from sflm_jax.vocab import IMPOSSIBLE, Head

Params = dict[str, Any]


def _is_costly(primitive: Any, *_: Any, **__: Any) -> bool:
    """Whether to keep a result for the backward pass. Recomputing the rest beats storing it."""
    attention = ("name", "dot_product_attention_fwd_wrapper", "pallas_call")  # CPU, GPU and TPU.
    return primitive.name in ("dot_general", *attention)


class Network(nn.Module):
    """Maps input vectors and a noise level to hidden states; `sflm_jax.vocab` applies the head."""

    settings: ModelSettings
    wiring: Wiring
    vocabulary: Vocabulary
    length: int
    remat: bool = False  # Recomputes each block in the backward pass, to save memory.
    unroll: bool = False  # Compiles each block apart, so that no loop copies its activations.

    def transform(
        self, h: Hidden, cache: Cache | None, context: Context
    ) -> tuple[Hidden, Cache | None]:
        """Runs the blocks, and declares the head's parameters."""
        raise NotImplementedError

    @nn.nowrap
    def head_weights(self, params: Params) -> tuple[Float[Array, "d v"], Float[Array, " v"]]:
        raise NotImplementedError

    @nn.nowrap
    def constrain(self, params: Params) -> Params:
        """Applied at initialisation and after each optimiser step."""
        return params

    @nn.compact
    def __call__(
        self,
        h: Hidden,
        level: Float[Array, " b"] | None,
        dropout_keys: Keys | None = None,
        cache: Cache | None = None,
    ) -> tuple[Hidden, Cache | None]:
        width = self.settings.width
        normal = nn.initializers.normal(1 / math.sqrt(width))
        table_init = normal if self.wiring.table_init == "normal" else fan_in_uniform(width)
        self.param("table", table_init, (self.wiring.rows, width))
        if self.wiring.carries:  # The input is [z, c], and the blocks get z + Az + Bc.
            h = h[..., :width] + linear(h, width, "carry", bias=False, init=nn.initializers.zeros)
        if self.settings.learned_positions:
            positions = self.param("positions", normal, (self.length, width))
            first = 0 if cache is None else cache.position
            h = h + jax.lax.dynamic_slice_in_dim(positions, first, h.shape[1])
        condition = None
        if self.wiring.conditioned and level is not None:
            condition = NoiseEmbedding(self.settings.condition_width, name="noise")(level)
        return self.transform(h.astype(jnp.float32), cache, Context(condition, dropout_keys))

    def run_blocks(
        self, block: type[Block], h: Hidden, cache: Cache | None, context: Context
    ) -> tuple[Hidden, Cache | None]:
        """Scans over the layers, whose parameters are stacked on a first axis."""
        stack = nn.scan(
            nn.remat(block, prevent_cse=False, policy=None if self.remat else _is_costly),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast),
            unroll=self.settings.depth if self.unroll else 1,
        )
        layers = jnp.arange(self.settings.depth)
        return stack(self.settings, self.wiring, name="blocks")((h, cache), layers, context)[0]

    @nn.nowrap
    def initial_params(self, key: PRNGKeyArray) -> Params:
        inputs = jnp.zeros((1, 1, self.settings.width * (1 + self.wiring.carries)))
        variables = self.init(key, inputs, jnp.zeros(1))
        return self.constrain(dict(variables["params"]))

    @nn.nowrap
    def param_shapes(self) -> Params:
        return _param_shapes(self)

    @nn.nowrap
    def size(self) -> int:
        return sum(x.size for x in jax.tree.leaves(self.param_shapes()))


@functools.cache
def _param_shapes(network: Network) -> Params:
    return jax.eval_shape(lambda: network.initial_params(jax.random.key(0)))


@struct.dataclass
class Net:
    """A network with its weights: all that a method sees of the model."""

    network: Network = struct.field(pytree_node=False)
    params: Params
    table: Float[Array, "rows d"]
    head: Head
    dropout_keys: Keys | None
    schedule_table: Table | None = None  # The adaptive schedule that a loss's alphas came from.

    @classmethod
    def bind(cls, network: Network, params: Params, dropout_keys: Keys | None = None) -> Self:
        kernel, bias = network.head_weights(params)
        if outputs := network.wiring.outputs:
            bias = bias.at[outputs:].set(IMPOSSIBLE)
        head = Head(kernel.astype(network.settings.dtype), bias)
        return cls(network, params, params["table"], head, dropout_keys)

    @property
    def vocabulary(self) -> Vocabulary:
        return self.network.vocabulary

    def __call__(self, inputs: Hidden, level: Float[Array, " b"] | None) -> Hidden:
        return self.network.apply({"params": self.params}, inputs, level, self.dropout_keys)[0]

    def empty_cache(self, batch_size: int, length: int) -> Cache:
        s = self.network.settings
        zeros = jnp.zeros((s.depth, batch_size, s.heads, length, s.width // s.heads), s.dtype)
        return Cache(zeros, zeros, jnp.zeros((), jnp.int32))

    def extend(self, inputs: Hidden, cache: Cache) -> tuple[Hidden, Cache]:
        """Runs a causal network on the positions that follow those in the cache."""
        result: Any = self.network.apply({"params": self.params}, inputs, None, None, cache)
        hidden, filled = result
        return hidden, filled._replace(position=cache.position + inputs.shape[1])
