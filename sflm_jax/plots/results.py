"""Pictures of runs and their results."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from matplotlib import ticker

from sflm_jax.errors import UserError
from sflm_jax.evaluation.validation import ExampleLosses, example_losses
from sflm_jax.model import LanguageModel, load
from sflm_jax.plots.figure import Picture
from sflm_jax.runtime import paths
from sflm_jax.schedules import GRID
from sflm_jax.tasks.provenance import held_out
from sflm_jax.training.logs import read_metrics
from sflm_jax.training.settings import Settings
from sflm_jax.training.workdir import saved_settings

_FRONTIER_KEYS = ("steps", "temperature", "generative_perplexity", "entropy")
_CURVES = ("loss", "validation_loss", "accuracy", "generative_perplexity")
_LABEL_STYLE: dict[str, Any] = {"textcoords": "offset points", "ha": "right", "fontsize": "x-small"}


def curves(runs: Sequence[paths.PathLike], keys: Sequence[str] = _CURVES) -> Picture:
    """A panel for each of the keys that was logged, with a line for each run's folder."""
    if isinstance(runs, str | os.PathLike) or isinstance(keys, str):
        raise UserError('Give lists, as in curves(["runs/a", "runs/b"], ["loss"]).')
    folders = [paths.resolve(run) for run in runs]
    logs = [read_metrics(folder) for folder in folders]
    for folder, lines in zip(folders, logs, strict=True):
        if not lines:
            raise UserError(f"{folder} has no logged steps. Train there first.")
    logged = [key for key in keys if any(line.get(key) is not None for log in logs for line in log)]
    if not logged:
        raise UserError(f"None of {list(keys)} is in the logs of {list(map(str, runs))}.")
    names = [folder.name for folder in folders]
    names = names if len(set(names)) == len(names) else [str(run) for run in runs]

    figure = Picture(max(3.2 * len(logged), 5), 3.2)
    for key, axes in zip(logged, figure.subplots(1, len(logged), squeeze=False)[0], strict=True):
        for log in logs:
            points = [(line["step"], line[key]) for line in log if line.get(key) is not None]
            axes.plot(*np.reshape(points, (-1, 2)).T, marker="o" if len(points) < 12 else None)
        axes.set(xlabel="Step", title=key.replace("_", " ").capitalize(), xlim=(0, None))
        axes.grid(alpha=0.2)
        if key == "accuracy":
            axes.set_ylim(-0.03, 1.03)
    if len(logs) > 1:
        names = [name.replace("$", r"\$") for name in names]  # Matplotlib reads $ as a formula.
        figure.legend(axes.lines, names, loc="outside upper center", ncols=4, frameon=False)
    return figure


def noise_levels(run: paths.PathLike, examples: int = 512) -> Picture:
    """A run's held-out loss against the signal level, beside the schedule that it learned."""
    if (saved := saved_settings(folder := paths.resolve(run))) is None:
        raise UserError(f"{run} holds no run. Train there first.")
    settings = Settings(saved)
    lm, task = load(run, settings.sample.ema), settings.task
    prepared = lm.provenance.own_data(task, lm.codec, settings.not_data(folder))
    split = held_out(task, prepared, lm.provenance.recovered(lm.codec, task.cache_dir)).nonempty()
    return draw_levels(lm, example_losses(lm, split.spread(examples), 0, None))


def draw_levels(lm: LanguageModel, losses: ExampleLosses) -> Picture:
    figure = Picture(8.4, 3.4)
    left, right = figure.subplots(1, 2)
    order = np.argsort(losses.alphas)
    alphas, means = losses.alphas[order], (losses.sums / np.maximum(losses.counts, 1))[order]
    left.plot(alphas, means, ".", color="0.7", markersize=3, label="One example")
    bins = np.array_split(np.arange(len(order)), math.isqrt(len(order)))
    left.plot(*([x[part].mean() for part in bins] for x in (alphas, means)), label="Mean")
    left.set(xlabel=r"Signal level $\alpha$", ylabel="Validation loss of a token")

    base = lm.method.alpha(lm.net.network, None, jnp.asarray(GRID))
    right.plot(GRID, base, ":", color="C0", label="Base")
    if (table := lm.net.schedule_table) is not None:
        right.plot(GRID, table, color="C3", label="Learned")
        visited = np.asarray(table)[:: len(GRID) // 32]
        left.plot(visited, np.zeros_like(visited), "|", color="C3", label="Learned steps")
    right.set(xlabel="Time", ylabel=r"Signal level $\alpha$")
    for axes in (left, right):
        axes.grid(alpha=0.2)
        axes.legend(frameon=False)
    return figure


def frontier(points: Sequence[Mapping[str, Any]]) -> Picture:
    """Log perplexity against entropy: for each step count, a line through its temperatures."""
    if not points:
        raise UserError("The frontier has no points. Evaluate at one temperature or more first.")
    for point in points:
        for key in _FRONTIER_KEYS:
            if point.get(key) is None or not math.isfinite(point[key]):
                raise UserError(f"The point {point} has no finite {key}. Add it or drop the point.")

    figure = Picture(6.4, 4.4)
    axes = figure.subplots()
    for steps in sorted({point["steps"] for point in points}):
        sweep = sorted((p for p in points if p["steps"] == steps), key=lambda p: p["temperature"])
        places = [(point["entropy"], point["generative_perplexity"]) for point in sweep]
        (line,) = axes.plot(*zip(*places, strict=True), marker="o", markersize=4, label=f"{steps}")
        for point, place in zip(sweep, places, strict=True):
            label = f"T={point['temperature']:g}"
            axes.annotate(label, place, (-3, 4), color=line.get_color(), **_LABEL_STYLE)
    axes.set_xlabel("Unigram entropy in nats (higher is more varied)")
    axes.set(ylabel="Generative perplexity (lower is more fluent)", yscale="log")
    axes.yaxis.set_major_formatter(ticker.LogFormatter())
    axes.yaxis.set_minor_formatter(ticker.LogFormatter(minor_thresholds=(2, 0.5)))
    axes.margins(0.1)
    axes.grid(which="both", alpha=0.2)
    axes.legend(title="Sampling steps", frameon=False)
    return figure
