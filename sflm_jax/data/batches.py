"""The endless stream of training batches."""

import functools
import sys
from collections.abc import Iterator

import numpy as np

from sflm_jax.data.preparation import PreparedData
from sflm_jax.data.splits import Batch
from sflm_jax.errors import UserError


def train_batches(
    data: PreparedData,
    *,
    batch_size: int,
    seed: int,
    start: int,
    process_index: int = 0,
    process_count: int = 1,
) -> Iterator[Batch]:
    """This process's slice of each global batch, after the first `start` examples.

    An example depends only on the seed and its position in the stream, so a run may resume with
    another batch size or number of processes.
    """
    import grain  # It imports JAX, which preparing data has no use for.

    local_size, extra = divmod(batch_size, process_count)
    if extra:
        raise UserError(
            f"train.batch_size={batch_size} does not split evenly over {process_count} processes. "
            f"Use a multiple of {process_count}, such as {batch_size - extra + process_count}."
        )
    count = len(data.train)

    # Grain's own shuffle costs some 20 microseconds of Python an example, so it gets whole batches.
    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> np.ndarray:
        indices = np.arange(count, dtype=np.min_scalar_type(count))
        np.random.RandomState([seed, epoch]).shuffle(indices)  # NumPy never changes this stream.
        return indices

    def load(position: int) -> Batch:
        end = position + local_size
        indices = [
            order(epoch)[max(position - epoch * count, 0) : end - epoch * count]
            for epoch in range(position // count, (end - 1) // count + 1)
        ]
        batch = data.train.take(np.concatenate(indices))
        return _with_prompts(batch, data.prompt_rate, seed, position) if data.prompt_rate else batch

    positions = grain.MapDataset.range(start + process_index * local_size, sys.maxsize, batch_size)
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
    return iter(positions.map(load).to_iter_dataset(options))


def _with_prompts(batch: Batch, rate: float, seed: int, position: int) -> Batch:
    """Keeps a prefix clean in a share of the rows, and in half of those a suffix too."""
    rows, length = batch.mask.shape
    # Philox yields four numbers for each step of its counter: one step for each example.
    draws = np.random.Generator(np.random.Philox(key=seed, counter=position)).random((4 * rows, 1))
    prompted, infilled, start, stop = (draws[i::4] for i in range(4))
    start = 1 + (start * (length - 1)).astype(int)
    stop = np.where(infilled < 0.5, start + 1 + (stop * (length - 1 - start)).astype(int), length)
    span = (start <= np.arange(length)) & (np.arange(length) < stop)
    return batch._replace(mask=span | (prompted >= rate))
