"""How metrics are named and printed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sflm_jax.tasks import intervals

# These are printed first, in this order. Any other figure gets four decimals.
_DECIMALS = {
    "accuracy": 1,
    "validity": 1,
    "generative_perplexity": 1,
    "entropy": 3,
    "perplexity": 2,
    "perplexity_bound": 2,
}
_PERCENTAGES = ("accuracy", "validity")
_NOT_PRINTED = ("_low", "_high", "passes", "tokens_per_second", "grad_norm", "learning_rate")
# Counts of answers that were marked wrong for another reason than their content.
CAUSES = {
    "too_long": "questions too long for the model",
    "cut_off": "answers cut off by the model's length",
    "unsupported": "programs that the sandbox cannot run",
    "barred": "programs with an import or builtin that the paper's rules bar",
}


def accuracy(correct: Sequence[bool] | np.ndarray) -> dict[str, float]:
    """The share of correct answers, with its 95% interval."""
    low, high = intervals.wilson(int(np.sum(correct)), len(correct))
    share = float(np.mean(correct))
    return {"accuracy": share, "accuracy_low": low, "accuracy_high": high, "tried": len(correct)}


def summary(metrics: dict[str, Any]) -> str:
    """The figures on one line, with their 95% intervals. Integer counts are omitted."""
    figures = ", ".join(
        f"{name.replace('_', ' ')} "
        + intervals.describe(metrics, name, _DECIMALS.get(name, 4), percent=name in _PERCENTAGES)
        for name in sorted(_DECIMALS | metrics, key=lambda name: name == "loss")
        if isinstance(metrics.get(name), float) and not name.endswith(_NOT_PRINTED)
    )
    notes = [f"{cause}: {metrics[key]:,.0f}" for key, cause in CAUSES.items() if metrics.get(key)]
    if metrics.get("judged_tokens") == 0:
        notes.append("no generative perplexity: the samples hold no text")
    return "; ".join(filter(None, [figures, *notes]))
