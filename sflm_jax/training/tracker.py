"""Weights & Biases, for the runs that ask for it."""

import contextlib
import importlib.util
import os
import uuid
from collections.abc import Iterator
from typing import Any

from etils import epath

from sflm_jax import paths
from sflm_jax.errors import Interrupted, UserError


def check_installed() -> None:
    if importlib.util.find_spec("wandb") is None:
        raise UserError("train.wandb_project needs the extra `wandb`: pip install wandb.")


@contextlib.contextmanager
def open_run(
    project: str, workdir: epath.Path, settings: dict[str, Any], *, resumed: bool
) -> Iterator[Any]:
    """A resumed run goes on in the same W&B run."""
    import wandb

    identity = workdir / "wandb-id"
    if not (resumed and identity.exists()):
        paths.write_atomically(identity, uuid.uuid4().hex)
    try:
        run = wandb.init(
            project=project,
            name=workdir.name,
            id=identity.read_text(),
            resume="allow",
            config=settings,
            dir=os.fspath(paths.cache_root() if paths.is_remote(workdir) else workdir),
        )
    except wandb.Error as error:
        raise UserError(f"Weights & Biases did not start: {error}") from error
    # W&B's own step cannot go back, as ours does when a run resumes from a checkpoint.
    run.define_metric("*", step_metric="step")
    status = 1
    try:
        yield run
        status = 0
    except Interrupted:
        run.mark_preempting()
        raise
    finally:
        run.finish(status)
