"""How metrics are named and printed."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from sflm_jax.tasks import intervals

# These are printed first, in this order. Any other figure gets four decimals.
_DECIMALS = {
    "bits_per_byte": 3,
    "accuracy": 1,
    "validity": 1,
    "exact_match": 1,
    "generative_perplexity_at_data_entropy": 1,
    "generative_perplexity": 1,
    "entropy": 3,
    "repeated_ngrams": 1,
    "diversity": 3,
    "perplexity": 2,
    "perplexity_bound": 2,
}
_PERCENTAGES = ("accuracy", "validity", "exact_match", "repeated_ngrams")
NOT_IN_FIRST_LINE = {
    "passes",
    "tokens_per_second",
    "grad_norm",
    "learning_rate",
    "bound_standard_error",
}

NOTES: list[Callable[[dict[str, Any]], Iterable[str]]] = []
"""Tasks add functions that return remarks on the metrics, which are printed after the figures."""

LINES: list[Callable[[dict[str, Any]], Iterable[str]]] = []
"""Tasks add functions that return whole lines, such as a frontier's, to print below the first."""


def accuracy(correct: Sequence[bool] | np.ndarray) -> dict[str, float]:
    """The share of correct answers, with its 95% interval."""
    low, high = intervals.wilson(int(np.sum(correct)), len(correct))
    share = float(np.mean(correct))
    return {"accuracy": share, "accuracy_low": low, "accuracy_high": high, "tried": len(correct)}


def printed(metrics: dict[str, Any]) -> dict[str, str]:
    """Each figure of a summary's first line with its 95% interval, by name and in order."""
    hidden = {*NOT_IN_FIRST_LINE, *(name + end for name in metrics for end in ("_low", "_high"))}
    return {
        name: intervals.describe(
            metrics, name, _DECIMALS.get(name, 4), percent=name in _PERCENTAGES
        )
        for name in sorted(_DECIMALS | metrics, key=lambda name: name == "loss")
        if isinstance(metrics.get(name), float) and name not in hidden
    }


def summary(metrics: dict[str, Any]) -> str:
    """The figures on one line, with their 95% intervals, then any `LINES`. Counts are omitted."""
    figures = ", ".join(f"{name.replace('_', ' ')} {x}" for name, x in printed(metrics).items())
    notes = [note for remarks in NOTES for note in remarks(metrics)]
    below = [line for lines in LINES for line in lines(metrics)]
    return "\n  ".join(["; ".join(filter(None, [figures, *notes])), *below])
