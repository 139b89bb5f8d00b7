"""Sampling under `model.block`: any sampler writes one block, which then joins the cache."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from sflm_jax.methods import blocks
from sflm_jax.methods.base import Mask, Method, Tokens
from sflm_jax.nets import Net
from sflm_jax.nets.network import Prefix
from sflm_jax.runtime import devices


@devices.jit(static_argnames="method")
def read_prompt(method: Method, net: Net, template: Tokens, position: int) -> Prefix:
    """The prefix of the block at `position`, in one pass. What follows it is never read."""
    empty = net.empty_cache(*template.shape)
    hidden, cache = blocks.read_clean(method, net, jnp.maximum(template, 0), empty)
    last = jnp.where(position > 0, hidden[:, position - 1], 0)
    return Prefix(cache._replace(position=empty.position + position), last)


@devices.jit(static_argnames="method", donate_argnames="prefix")
def read_block(method: Method, net: Net, prefix: Prefix, tokens: Tokens) -> Prefix:
    hidden, cache = blocks.read_clean(method, net, tokens, prefix.cache)
    return Prefix(cache, hidden[:, -1])


@devices.jit(static_argnames="method")
def next_token_log_prob(method: Method, net: Net, tokens: Tokens, mask: Mask) -> Float[Array, " b"]:
    """Of the tokens in `mask`, each given all before it, by the clean text's own predictions."""
    hidden, _ = blocks.read_clean(method, net, tokens, net.empty_cache(*tokens.shape))
    return -blocks.next_token_losses(net, hidden, tokens, mask).by_position.sum(1)
