"""Figures of results. None touches pyplot, so they need no display and leave no global state."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure

from sflm_jax.errors import UserError

_FRONTIER_KEYS = ("steps", "temperature", "generative_perplexity", "entropy")


def frontier(points: Sequence[Mapping[str, Any]]) -> Figure:
    """Log perplexity against entropy: for each step count, a line through its temperatures."""
    if not points:
        raise UserError("The frontier has no points. Evaluate at one temperature or more first.")
    for point in points:
        for key in _FRONTIER_KEYS:
            if point.get(key) is None or not math.isfinite(point[key]):
                raise UserError(f"The point {point} has no finite {key}. Add it or drop the point.")

    figure = Figure(figsize=(6.4, 4.4), dpi=150, layout="constrained")
    axes = figure.subplots()
    for steps in sorted({point["steps"] for point in points}):
        sweep = sorted((p for p in points if p["steps"] == steps), key=lambda p: p["temperature"])
        places = [(point["entropy"], point["generative_perplexity"]) for point in sweep]
        (line,) = axes.plot(*zip(*places, strict=True), marker="o", markersize=4, label=f"{steps}")
        for point, place in zip(sweep, places, strict=True):
            axes.annotate(
                f"T={point['temperature']:g}",
                place,
                xytext=(-3, 4),
                textcoords="offset points",
                horizontalalignment="right",
                fontsize="x-small",
                color=line.get_color(),
            )
    axes.set(
        xlabel="Unigram entropy in nats (higher is more varied)",
        ylabel="Generative perplexity (lower is more fluent)",
        yscale="log",
    )
    axes.yaxis.set_major_formatter(ticker.LogFormatter())
    axes.yaxis.set_minor_formatter(ticker.LogFormatter(minor_thresholds=(2, 0.5)))
    axes.margins(0.1)
    axes.grid(which="both", alpha=0.2)
    axes.legend(title="Sampling steps", frameon=False)
    return figure
