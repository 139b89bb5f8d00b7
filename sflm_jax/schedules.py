"""Schedules map time t to the signal level alpha. Both run from noise (0) to clean (1)."""

import dataclasses
import functools
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from sflm_jax.options.parts import Registry

GRID = np.linspace(0, 1, 1000)
"""The times at which a learned schedule is tabulated."""

Table = Float[Array, " grid"]

_KNOTS, _DEGREE, _RIDGE = 20, 3, 1e-3
_UNIFORM_MIX = 1e-3
_TABLE_DECAY = 0.9


def truncation_bound(vocabulary_size: int, width: int, delta: float) -> float:
    """alpha*: from here on, a token is the nearest embedding with a chance near 1 - delta.

    (2 / pi) arcsin sqrt(2 ln(2 (V - 1) / delta) / d), or 1 where the sphere is too small for it.
    """
    squared = 2 * math.log(2 * (vocabulary_size - 1) / delta) / width
    return 2 / math.pi * math.asin(math.sqrt(min(squared, 1)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """The linear schedule. A subclass's fields appear as `schedule.NAME.FIELD` in configs."""

    def __call__(self, t: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Rises from 0 at t = 0 to 1 at t = 1. The method rescales it to its range of alpha."""
        return t


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cosine(Schedule):
    def __call__(self, t: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return jnp.sin(jnp.pi / 2 * t) ** 2


SCHEDULES = Registry("schedule", "schedule.name", Schedule, None)
SCHEDULES.update(linear=Schedule, cosine=Cosine)
register = SCHEDULES.register


@functools.cache
def has_jumps(schedule: Schedule) -> bool:
    """Whether it rises by more than its derivative accounts for. The steep ends are left out."""
    with jax.core.eval_context():
        t = jnp.linspace(0.01, 0.99, 2**14)
        progress, slope = map(np.asarray, jax.jvp(schedule, (t,), (jnp.ones_like(t),)))
    return not abs(progress[-1] - progress[0] - 0.98 * slope.mean()) < 2e-3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rescaled:
    """A schedule that runs from `low` to `high`."""

    low: float = 1e-3
    high: float = 1.0
    shape: Schedule = Schedule()

    def __call__(self, t: Float[ArrayLike, "*shape"]) -> Float[Array, "*shape"]:
        return self.low + (self.high - self.low) * self.shape(jnp.asarray(t))


def interpolate(table: Table, t: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The monotone cubic (PCHIP) through a rising table on even times from 0 to 1."""
    rise = jnp.diff(table)
    before, after = rise[:-1], rise[1:]
    inner = 2 * before * after / jnp.maximum(before + after, 1e-30)
    first, last = 1.5 * rise[:1] - 0.5 * rise[1:2], 1.5 * rise[-1:] - 0.5 * rise[-2:-1]
    slope = jnp.maximum(jnp.concatenate([first, inner, last]), 0)

    position = t * len(rise)
    cell = jnp.clip(position.astype(jnp.int32), 0, len(rise) - 1)
    x = position - cell
    bend = (1 - x) * (slope[cell] - rise[cell]) - x * (slope[cell + 1] - rise[cell])
    return table[cell] + x * rise[cell] + x * (1 - x) * bend


@struct.dataclass
class Adaptive:
    """A schedule that learns to spend more time where the loss changes fastest.

    Each loss is stored with its alpha, not its time, so it keeps its meaning when the table moves.
    """

    table: Table
    refits: Int[Array, ""]
    alphas: Float[Array, "every batch"]  # One row for each step since the last refit.
    losses: Float[Array, "every batch"]
    filled: Bool[Array, "every batch"]
    base: Rescaled = struct.field(pytree_node=False)
    warmup: int = struct.field(pytree_node=False)

    @classmethod
    def create(cls, base: Rescaled, *, batch_size: int, every: int, warmup: int) -> Self:
        shape = (every, batch_size)
        return cls(
            table=base(GRID),
            refits=jnp.zeros((), jnp.int32),
            alphas=jnp.zeros(shape),
            losses=jnp.zeros(shape),
            filled=jnp.zeros(shape, bool),
            base=base,
            warmup=warmup,
        )

    def record(
        self,
        step: Int[Array, ""],
        alphas: Float[Array, " batch"],
        losses: Float[Array, " batch"],
        valid: Bool[Array, " batch"],
    ) -> Self:
        row = step % len(self.alphas)
        return dataclasses.replace(
            self,
            alphas=self.alphas.at[row].set(alphas),
            losses=self.losses.at[row].set(jnp.where(valid, losses, 0)),
            filled=self.filled.at[row].set(valid),
        )

    def is_due(self, steps_done: int) -> bool:
        every = len(self.alphas)
        return steps_done >= self.warmup + every and steps_done % every == 0

    def refit(self) -> Self:
        """Moves the table towards the fit to the recorded losses. On the host, in float64."""
        filled = np.asarray(self.filled)
        alphas, losses = (np.asarray(x, np.float64)[filled] for x in (self.alphas, self.losses))
        # The fit runs over the base schedule's noise time, 1 - t, along which the loss rises.
        noise_times = 1 - np.interp(alphas, np.asarray(self.base(GRID)), GRID)
        if len(np.unique(noise_times)) < 2:
            return self
        target = self.base(1 - _equalize(_loss_curve(noise_times, losses))[::-1])
        refits = self.refits + 1
        rate = (1 - _TABLE_DECAY) / (1 - _TABLE_DECAY**refits)  # A bias-corrected average.
        table = self.table + rate * (target - self.table)
        return dataclasses.replace(self, table=table, refits=refits)


def _loss_curve(times: np.ndarray, losses: np.ndarray) -> Float[np.ndarray, " grid"]:
    """A ridge regression on cubic B-splines, with a free intercept, evaluated on the grid."""
    from scipy.interpolate import BSpline  # Slow to import, and only training needs it.

    spacing = np.ptp(times) / (_KNOTS - 1)
    knots = times.min() + spacing * np.arange(-_DEGREE, _KNOTS + _DEGREE)
    basis = BSpline(knots, np.eye(_KNOTS + _DEGREE - 1), _DEGREE)
    features = basis(times)
    features -= features.mean(0)
    gram = features.T @ features + _RIDGE * np.eye(features.shape[1])
    weights = np.linalg.solve(gram, features.T @ losses)
    # A schedule that has left a region has no data there, and cubics extrapolate badly.
    return basis(np.clip(GRID, times.min() - spacing, times.max() + spacing)) @ weights


def _equalize(curve: Float[np.ndarray, " grid"]) -> Float[np.ndarray, " grid"]:
    """The times between which the curve rises by equal amounts."""
    from scipy.interpolate import PchipInterpolator

    density = (1 - _UNIFORM_MIX) * np.maximum(np.gradient(curve, GRID), 0) + _UNIFORM_MIX
    return PchipInterpolator(np.cumsum(density) / density.sum(), GRID)(GRID)
