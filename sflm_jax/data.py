"""Data from Python: prepare a task's examples, iterate over batches, and read puzzles."""

from collections.abc import Iterator
from typing import Any

from sflm_jax.inputs import batches
from sflm_jax.inputs.splits import Batch
from sflm_jax.options import parsing
from sflm_jax.options.parts import refuse_unused
from sflm_jax.tasks import TASKS, Task, task_from
from sflm_jax.tasks.prepared import PreparedData
from sflm_jax.tasks.sudoku.puzzles import parse_puzzle, read_puzzles

__all__ = ["DataSettings", "parse_puzzle", "prepare", "read_puzzles", "train_batches"]


def DataSettings(**keys: Any) -> Task:
    """A task, from the keys under `data`: DataSettings(task="pairs", path="sums.csv")."""
    values = parsing.flatten(keys, "data.")
    parsing.check_keys(values, TASKS.defaults())
    refuse_unused(values, TASKS.unused(values, TASKS.name_in(values)))
    return task_from(values)


def prepare(task: Task) -> PreparedData:
    """Makes the task's examples, or finds them in the cache."""
    return task.prepare()


def train_batches(prepared: PreparedData, **options: Any) -> Iterator[Batch]:
    """Endless training batches. It takes `batch_size`, `seed` and the example to `start` at."""
    return batches.train_batches(prepared.train, **options)
