"""metrics.jsonl and TensorBoard."""

import dataclasses
import json
import os
from typing import Any, Self

from etils import epath

from sflm_jax import paths
from sflm_jax.errors import UserError
from sflm_jax.training.workdir import METRICS


@dataclasses.dataclass
class Window:
    """Sums over the steps since the last log line. Checkpoints hold it, so no line is lost."""

    steps: int = 0
    skipped: int = 0
    loss: float = 0.0
    grad_norm: float = 0.0
    seconds: float = 0.0

    def means(self, tokens_per_step: int) -> dict[str, Any]:
        applied = self.steps - self.skipped
        return {
            "loss": self.loss / applied if applied else None,
            "tokens_per_second": self.steps * tokens_per_step / self.seconds,
            "grad_norm": self.grad_norm / applied if applied else None,
            **({"skipped_steps": self.skipped} if self.skipped else {}),
        }


def read_metrics(workdir: epath.Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, without the half line that a kill can leave at its end."""
    path = workdir / METRICS
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Mend it, or move it away.") from error


class Logs:
    """Opens the logs as they were at `step`: later lines belong to work that will be redone."""

    def __init__(self, workdir: epath.Path, step: int) -> None:
        from tensorboardX import SummaryWriter  # Slow to import.

        self._path = workdir / METRICS
        self._lines = [json.dumps(m) + "\n" for m in read_metrics(workdir) if m["step"] <= step]
        paths.write_atomically(self._path, "".join(self._lines))
        events = os.fspath(workdir / "tensorboard")
        self._board = SummaryWriter(events, purge_step=(self.last_step or 0) + 1)

    @property
    def last_step(self) -> int | None:
        return json.loads(self._lines[-1])["step"] if self._lines else None

    def write(self, step: int, metrics: dict[str, Any]) -> None:
        self._lines.append(json.dumps({"step": step, **metrics}) + "\n")
        if paths.is_remote(self._path):  # An object in a bucket can only be replaced.
            self._path.write_text("".join(self._lines))
        else:
            with open(self._path, "a", encoding="utf-8") as file:
                file.write(self._lines[-1])
        for name, value in metrics.items():
            if isinstance(value, int | float):
                self._board.add_scalar(name, value, step)
        self._board.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._board.close()
