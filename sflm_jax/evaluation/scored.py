"""Says which data a figure is of, and keeps each result with all that produced it."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from etils import epath

from sflm_jax.runtime import paths
from sflm_jax.inputs.shards import digest
from sflm_jax.evaluation.tasks import Result
from sflm_jax.model import LanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scored:
    name: str
    fingerprint: str
    examples: int
    left_out: int  # For being in the model's training data.
    held_out: bool  # False if that cannot be known.

    def __str__(self) -> str:
        if not self.examples:
            return f"Nothing was scored of {self.name}: it occurs in the training data."
        left_out = f", without {self.left_out:,} that occur in the training data" * (
            self.left_out > 0
        )
        unknown = " The model may have been trained on them."
        return (
            f"Scored {self.examples:,} {'held-out ' * self.held_out}example(s) of {self.name}"
            f"{left_out}.{unknown * (not self.held_out)}"
        )


def save_result(
    folder: epath.Path,
    result: Result,
    scored: Sequence[Scored],
    lm: LanguageModel,
    settings: dict[str, Any],
) -> epath.Path:
    """Writes `step-N-ID.json`, and the frontier's plot beside it. The ID hashes the content."""
    record = {
        "metrics": result.metrics,
        "scored": [dataclasses.asdict(part) for part in scored],
        "step": lm.step,
        "weights": lm.weights,
        "precision": lm.spec.model.dtype.name,
        "draws": "nested Gumbel races, float32 logits, 64 random bits",
        **settings,
        "samples": result.samples,
    }
    path = folder / f"step-{lm.step}-{digest(record)[:8]}.json"
    paths.write_atomically(path, json.dumps(record, indent=1))
    if points := [p for p in result.metrics.get("frontier", []) if p["judged_tokens"]]:
        from sflm_jax import plots  # Matplotlib is slow to import.

        paths.write_atomically(path.with_suffix(".png"), plots.frontier(points).png())
    return path
