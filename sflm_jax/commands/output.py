"""What the modes print and save."""

import sys
from collections.abc import Sequence
from typing import Any

from etils import epath

from sflm_jax.evaluation import scored
from sflm_jax.model import LanguageModel
from sflm_jax.runtime import devices, paths
from sflm_jax.tasks import Result
from sflm_jax.tasks.samples import Samples


def say(text: str, *, to_stderr: bool = False) -> None:
    if devices.is_leader():
        print(text, file=sys.stderr if to_stderr else sys.stdout, flush=True)


def describe(samples: Samples, lm: LanguageModel) -> str:
    """Samples whose prompts, if any, are from the validation split."""
    source = "held-out" if lm.provenance.complete else "validation"
    pairs = zip(samples.templates, samples.text, strict=True)
    return "\n\n".join(lm.codec.describe(row, text, source) for row, text in pairs)


def save_result(
    workdir: epath.Path,
    context: dict[str, Any],
    result: Result,
    data: Sequence[scored.Scored],
    lm: LanguageModel,
) -> epath.Path:
    """Saves an evaluation under `eval/`, with the plot of its frontier if it has one."""
    path = scored.save_result(workdir / "eval", result, data, lm, context)
    if points := [p for p in result.metrics.get("frontier", []) if p["judged_tokens"]]:
        from sflm_jax import plots  # Matplotlib is slow to import.

        paths.write_atomically(path.with_suffix(".png"), plots.frontier(points).png())
    return path
