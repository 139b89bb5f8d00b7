"""One key for each example, so that no result depends on how examples are batched or sharded."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Key, PRNGKeyArray

Keys = Key[Array, " b"]


def example_keys(key: PRNGKeyArray, indices: Int[Array, " b"]) -> Keys:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, indices)


@jax.jit
def seeded_keys(seed: Int[ArrayLike, ""], indices: Int[Array, " b"]) -> Keys:
    return example_keys(jax.random.key(seed), indices)


def key_at(keys: Keys, index: Int[ArrayLike, ""]) -> Keys:
    """The key that `position_keys` and `split` give at `index`, without making the others."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, index)


def fold(keys: Keys, stream: Int[ArrayLike, ""]) -> Keys:
    """Keys for a numbered purpose, independent of those from `split` and `position_keys`."""
    return key_at(key_at(keys, jnp.uint32(2**32 - 1)), stream)  # No sequence is that long.


def fold_each(keys: Keys, numbers: Int[Array, " b"]) -> Keys:
    return jax.vmap(jax.random.fold_in)(keys, numbers)


def split(keys: Keys, count: int = 2) -> Key[Array, "count b"]:
    """Independent keys for `count` purposes; unpack the result."""
    return position_keys(keys, count).T


def position_keys(keys: Keys, length: int) -> Key[Array, "b l"]:
    return each(jax.random.split, keys, length)


def uniform(keys: Keys, *shape: int) -> Float[Array, "b ..."]:
    return each(jax.random.uniform, keys, shape)


def each(sampler: Callable[..., Array], keys: Keys, *args: object) -> Array:
    """sampler(key, *args) for each example."""
    return jax.vmap(lambda key: sampler(key, *args))(keys)


def quick_bits(keys: Keys, stream: Int[Array, ""], rows: int, columns: int) -> Array:
    """Random uint32 [b, rows, columns] for dropout: a keyed MurmurHash3 finaliser, applied twice.

    It fuses into its consumer, where JAX's own generator would take a tenth of a CPU step.
    """
    bits = jnp.arange(rows * columns, dtype=jnp.uint32).reshape(rows, columns)
    for word in jax.random.key_data(key_at(keys, stream)).T[:2]:
        bits ^= word[:, None, None]
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits
