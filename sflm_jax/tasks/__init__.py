"""The tasks, by name. A task owns its data, its layout in tokens, its metrics and its display."""

from typing import Any

from sflm_jax.errors import UserError
from sflm_jax.options.parts import Registry
from sflm_jax.tasks.base import Evaluation, Result, Task
from sflm_jax.tasks.codec import Codec
from sflm_jax.tasks.figures import accuracy
from sflm_jax.tasks.pairs.task import Pairs
from sflm_jax.tasks.sudoku.task import Sudoku
from sflm_jax.tasks.text.task import Text

TASKS = Registry("task", "data.task", Task, "text")
TASKS.update(text=Text, pairs=Pairs, sudoku=Sudoku)


def register(name: str, cls: type[Task]) -> None:
    """Lets `data.task` choose the class. A codec is saved under the name of its first task."""
    if (codec := getattr(cls, "codec_class", None)) is None:
        raise UserError(f"The task {name!r} must be a subclass of Task that sets codec_class.")
    if cls.examples is not Task.examples and cls.shard is not Task.shard:
        raise UserError(f"{cls.__name__}.examples would never be called. Subclass tasks.Task.")
    TASKS.register(name, cls)
    if not (codec.task in TASKS and TASKS[codec.task].codec_class is codec):
        codec.task = name


def task_from(values: dict[str, Any]) -> Task:
    """Builds the task from settings by dotted key."""
    return TASKS.choose(values, TASKS.name_in(values)).make()


def codec_from_dict(saved: dict[str, Any]) -> Codec:
    """The inverse of `codec_to_dict`."""
    keywords = dict(saved)
    return TASKS[keywords.pop("task")].codec_class.from_dict(keywords)


def codec_to_dict(codec: Codec) -> dict[str, Any]:
    return {"task": codec.task, **codec.to_dict()}


__all__ = [
    "TASKS",
    "Codec",
    "Evaluation",
    "Pairs",
    "Result",
    "Sudoku",
    "Task",
    "Text",
    "accuracy",
    "register",
]
