"""Pictures of runs and their results."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from matplotlib import ticker
from numpy.typing import ArrayLike
from scipy.special import stdtrit as student_quantile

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
_CURVES = (
    "bits_per_byte",
    "loss",
    "validation_loss",
    "accuracy",
    "exact_match",
    "generative_perplexity",
)
_LABEL_STYLE: dict[str, Any] = {"textcoords": "offset points", "ha": "right", "fontsize": "x-small"}


class Line(NamedTuple):
    label: str
    logs: Sequence[Sequence[Mapping[str, Any]]]  # For each seed, the entries of its metrics.jsonl.
    scale: float = 1  # The length of a step on the horizontal axis.


def curves(runs: Sequence[paths.PathLike], keys: Sequence[str] = _CURVES) -> Picture:
    """A panel for each of the keys that was logged, with a line for each run's folder."""
    if isinstance(runs, str | os.PathLike) or isinstance(keys, str):
        raise UserError('Give lists, as in curves(["runs/a", "runs/b"], ["loss"]).')
    folders = [paths.resolve(run) for run in runs]
    logs = [read_metrics(folder) for folder in folders]
    for folder, lines in zip(folders, logs, strict=True):
        if not lines:
            raise UserError(f"{folder} has no logged steps. Train there first.")
    names = [folder.name for folder in folders]
    names = names if len(set(names)) == len(names) else [str(run) for run in runs]
    return bands([Line(name, [log]) for name, log in zip(names, logs, strict=True)], keys)


def bands(lines: Sequence[Line], keys: Sequence[str], xlabel: str = "Step") -> Picture:
    """A panel for each of the keys that was logged: means over seeds, with their 95% intervals."""
    entries = [entry for line in lines for log in line.logs for entry in log]
    logged = [key for key in keys if any(entry.get(key) is not None for entry in entries)]
    if not logged:
        raise UserError(f"None of {list(keys)} is in the logs of {[x.label for x in lines]}.")
    columns = min(len(logged), 4)
    rows, width = math.ceil(len(logged) / columns), max(3.2 * columns, 5)
    # The legend has as many columns as fit, at about 11 characters an inch.
    across = int(np.clip(11 * width // (max(len(line.label) for line in lines) + 6), 1, 4))
    figure = Picture(width, 3.2 * rows + 0.22 * ((len(lines) - 1) // across))
    for index, key in enumerate(logged):
        axes = figure.add_subplot(rows, columns, index + 1)
        for number, line in enumerate(lines):
            seeds = [
                {x["step"]: x[key] for x in log if x.get(key) is not None} for log in line.logs
            ]
            steps = sorted(set(seeds[0]).intersection(*seeds))
            mean, low, high = mean_and_interval([[seed[step] for step in steps] for seed in seeds])
            x, color = line.scale * np.array(steps), f"C{number}"
            style = ("-", "--", ":", "-.")[number // 10 % 4]  # There are ten colours.
            axes.plot(x, mean, style, color=color, marker="o" if len(steps) < 12 else None)
            if len(seeds) > 1 and len(steps) > 1:
                axes.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)
            elif len(seeds) > 1:
                axes.vlines(x, low, high, color=color, alpha=0.4)
        axes.set(xlabel=xlabel, title=_literal(key.replace("_", " ").capitalize()), xlim=(0, None))
        axes.grid(alpha=0.2)
        if key in ("accuracy", "exact_match"):
            axes.set_ylim(-0.03, 1.03)
    if len(lines) > 1:
        labels = [_literal(line.label) for line in lines]
        figure.legend(axes.lines, labels, loc="outside upper center", ncols=across, frameon=False)
    return figure


def mean_and_interval(seeds: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean over the first axis, and its 95% interval by Student's t: NaN for one seed."""
    values = np.asarray(seeds, float)
    count, mean = len(values), values.mean(0)
    deviation = values.std(0, ddof=1) if count > 1 else math.nan
    radius = student_quantile(count - 1, 0.975) * deviation / math.sqrt(count)
    return mean, mean - radius, mean + radius


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # Matplotlib reads $ as a formula.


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
