"""The endless stream of training batches."""

import functools
import sys
from collections.abc import Iterator

import numpy as np

from sflm_jax.inputs.splits import Batch, Split


def train_batches(
    split: Split, *, batch_size: int, seed: int, start: int, rows: np.ndarray | None = None
) -> Iterator[Batch]:
    """The global batches after the first `start` examples, or only the given rows of each.

    An example depends only on the seed and its position in the stream, so a run may resume with
    another batch size or number of processes.
    """
    import grain  # Slow to import.

    rows = np.arange(batch_size) if rows is None else rows
    count = len(split)

    # Grain's own shuffle costs some 20 microseconds of Python an example, so it gets whole batches.
    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> np.ndarray:
        indices = np.arange(count, dtype=np.min_scalar_type(count))
        np.random.RandomState([seed, epoch]).shuffle(indices)  # NumPy never changes this stream.
        return indices

    def load(position: int) -> Batch:
        end = position + batch_size
        indices = [
            order(epoch)[max(position - epoch * count, 0) : end - epoch * count]
            for epoch in range(position // count, (end - 1) // count + 1)
        ]
        chosen = np.concatenate(indices)[rows]
        if not split.draws:
            return split.take(chosen)
        return split.augmented(chosen, _draws(seed, position, batch_size, split.draws)[rows])

    positions = grain.MapDataset.range(start, sys.maxsize, batch_size)
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
    return iter(positions.map(load).to_iter_dataset(options))


def _draws(seed: int, position: int, rows: int, each: int) -> np.ndarray:
    """Uniform numbers [rows, each] for the examples from this position of the stream on."""
    steps = -(-each // 4)  # Philox yields four numbers for each step of its counter.
    bits = np.random.Philox(key=seed, counter=position * steps)
    return np.random.Generator(bits).random((rows, 4 * steps))[:, :each]
