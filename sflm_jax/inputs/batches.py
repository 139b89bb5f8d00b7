"""The endless stream of training batches."""

import functools
import sys
from collections.abc import Iterator

import numpy as np

from sflm_jax.data.preparation import PreparedData
from sflm_jax.data.splits import Batch, SudokuSplit
from sflm_jax.data.sudoku import symmetry_draws


def train_batches(
    data: PreparedData,
    *,
    batch_size: int,
    seed: int,
    start: int,
    rows: np.ndarray | None = None,
) -> Iterator[Batch]:
    """The global batches after the first `start` examples, or only the given rows of each.

    An example depends only on the seed and its position in the stream, so a run may resume with
    another batch size or number of processes.
    """
    import grain  # It imports JAX, which preparing data has no use for.

    rows = np.arange(batch_size) if rows is None else rows
    count = len(data.train)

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
        if data.augment and isinstance(data.train, SudokuSplit):
            each = symmetry_draws(data.train.codec.size)
            return data.train.take(chosen, _draws(seed, position, batch_size, each)[rows])
        batch = data.train.take(chosen)
        if not data.settings.prompt_rate:
            return batch
        draws = _draws(seed, position, batch_size, 4)[rows]
        return batch._replace(
            mask=_prompt_masks(draws, data.codec.length, data.settings.prompt_rate)
        )

    positions = grain.MapDataset.range(start, sys.maxsize, batch_size)
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
    return iter(positions.map(load).to_iter_dataset(options))


def _draws(seed: int, position: int, rows: int, each: int) -> np.ndarray:
    """Uniform numbers [rows, each] for the examples from this position of the stream on."""
    steps = -(-each // 4)  # Philox yields four numbers for each step of its counter.
    bits = np.random.Philox(key=seed, counter=position * steps)
    return np.random.Generator(bits).random((rows, 4 * steps))[:, :each]


def _prompt_masks(draws: np.ndarray, length: int, rate: float) -> np.ndarray:
    """Keeps a prefix clean in a share of the rows, and in half of those a suffix too."""
    prompted, infilled, start, stop = np.split(draws, 4, 1)
    start = 1 + (start * (length - 1)).astype(int)
    stop = np.where(infilled < 0.5, start + 1 + (stop * (length - 1 - start)).astype(int), length)
    span = (start <= np.arange(length)) & (np.arange(length) < stop)
    return span | (prompted >= rate)
