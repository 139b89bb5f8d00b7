"""Weights & Biases, for the runs that ask for it."""

import contextlib
import importlib.util
import os
import re
import uuid
from collections.abc import Iterator
from typing import Any

from etils import epath

from sflm_jax.errors import Interrupted, TransientError, UserError
from sflm_jax.runtime import paths
from sflm_jax.runtime.retries import retrying

# W&B raises CommError for a refusal as well as for an outage.
_REFUSED = re.compile(r"\b40[0134]\b|permission|not logged in|not found", re.IGNORECASE)


def check_installed() -> None:
    if importlib.util.find_spec("wandb") is None:
        raise UserError("train.wandb_project needs the extra `wandb`: pip install wandb.")


@contextlib.contextmanager
def open_run(
    project: str, workdir: epath.Path, settings: dict[str, Any], *, resumed: bool
) -> Iterator[Any]:
    """Starts a W&B run, or continues the same one if training is resumed."""
    import wandb

    id_file = workdir / "wandb-id"
    if not (resumed and id_file.exists()):
        paths.write_atomically(id_file, uuid.uuid4().hex)

    def start() -> Any:
        try:
            return wandb.init(
                project=project,
                name=workdir.name,
                id=id_file.read_text(),
                resume="allow",
                config=settings,
                dir=os.fspath(paths.cache_root() if paths.is_remote(workdir) else workdir),
            )
        except wandb.Error as error:
            if type(error) is wandb.errors.CommError and not _REFUSED.search(str(error)):
                raise TransientError(str(error)) from error
            raise UserError(f"Weights & Biases did not start: {error}") from error

    run = retrying("start Weights & Biases", start)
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
