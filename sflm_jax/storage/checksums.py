"""Checksums of arrays that do not depend on how the arrays are stored or sharded."""

from typing import Any

import jax
import numpy as np
import xxhash
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree

from sflm_jax.inputs.shards import digest
from sflm_jax.runtime import platforms


def checksum(tree: PyTree) -> str:
    """The checksum of a tree's arrays. With several hosts, all of them must call this.

    Stored files hold these values, so the result must never change.
    """
    arrays = jax.tree.leaves(tree)
    on_devices = all(isinstance(getattr(x, "sharding", None), NamedSharding) for x in arrays)
    sum_on_devices = platforms.current().checksums_on_device or jax.process_count() > 1
    if arrays and on_devices and sum_on_devices:
        replicated = NamedSharding(arrays[0].sharding.mesh, PartitionSpec())
        sums = jax.device_get(jax.jit(_sums, out_shardings=replicated)(arrays))
    else:
        sums = _sums(list(map(np.asarray, arrays)))
    hashes = [
        [x.dtype.name, x.shape, *(xxhash.xxh3_64_hexdigest(s.tobytes()) for s in both)]
        for x, both in zip(arrays, sums, strict=True)
    ]
    return digest(sorted(hashes))  # Sorted, since Optax may reorder the fields of its state.


def signed(metadata: dict[str, Any]) -> dict[str, Any]:
    """The metadata with a checksum of itself."""
    return metadata | {"checksum": digest(metadata)}


def is_intact(metadata: dict[str, Any]) -> bool:
    """Whether the metadata matches its own checksum. Older metadata has none, and passes."""
    unsigned = {key: value for key, value in metadata.items() if key != "checksum"}
    return not metadata.keys() & {"checksum", "checksums"} or signed(unsigned) == metadata


def _sums(arrays: list[Any]) -> list[tuple[Any, Any]]:
    """Each array's row sums and column sums, with its bits read as integers.

    Damage shows unless it cancels in every row and every column that it touches. Unlike a CRC,
    sums can be taken on the devices that hold the shards.
    """
    words = [x.view(f"uint{8 * x.dtype.itemsize}").reshape(x.shape or 1) for x in arrays]
    return [
        (x.sum(-1, dtype=x.dtype), x.sum(tuple(range(x.ndim - 1)), dtype=x.dtype)) for x in words
    ]
