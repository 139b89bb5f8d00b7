"""Records which data a figure was measured on, and saves each result with its settings."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from etils import epath

from sflm_jax.inputs.shards import digest
from sflm_jax.model import LanguageModel
from sflm_jax.runtime import paths
from sflm_jax.tasks import Result


@dataclasses.dataclass(frozen=True)
class Scored:
    name: str
    fingerprint: str
    examples: int
    available: int  # More than `examples` if `eval.examples` limits them.
    left_out: int  # Examples skipped because the model was trained on them.
    held_out: bool  # False if that cannot be known.

    def __str__(self) -> str:
        if not self.examples:
            return f"Nothing was scored of {self.name}: it occurs in the training data."
        kind = "held-out example(s)" if self.held_out else "example(s)"
        total = f" of the {self.available:,}" * (self.available > self.examples)
        line = f"Scored {self.examples:,}{total} {kind} of {self.name}"
        if self.left_out:
            line += f", without {self.left_out:,} that occur in the training data"
        return f"{line}." if self.held_out else f"{line}. The model may have been trained on them."


def save_result(
    folder: epath.Path,
    result: Result,
    scored: Sequence[Scored],
    lm: LanguageModel,
    settings: dict[str, Any],
) -> epath.Path:
    """Writes `step-N-ID.json`. The ID hashes the content."""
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
    return path
