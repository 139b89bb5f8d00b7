"""Geometry of the unit sphere. Vectors lie along the last axis.

Values and gradients are finite everywhere. Results are at least float32 whatever comes in,
because bfloat16 cannot resolve the small rotations of a sampling step.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

_TINY = 1e-20  # Inside square roots, whose slope at 0 is infinite.
_MIN_SINC = 1e-6  # Opposite points have no unique geodesic; this keeps the answer finite.


def _widen(x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _dot(x: Float[Array, "*batch d"], y: Float[Array, "*batch d"]) -> Float[Array, "*batch 1"]:
    return jnp.sum(x * y, -1, keepdims=True)


def _norm(x: Float[Array, "*batch d"]) -> Float[Array, "*batch 1"]:
    return jnp.sqrt(_dot(x, x) + _TINY)


def _angle(x: Float[Array, "*batch d"], y: Float[Array, "*batch d"]) -> Float[Array, "*batch 1"]:
    # Unlike arccos(x . y), this resolves small angles and has a bounded slope.
    return 2 * jnp.arctan2(_norm(x - y), _norm(x + y))


def _sinc(angle: Array) -> Array:
    """sin(w) / w. The series near 0 avoids the cancellation in the quotient's gradient."""
    small = jnp.abs(angle) < 1e-2
    safe = jnp.where(small, 1, angle)
    return jnp.where(small, 1 - angle**2 / 6 + angle**4 / 120, jnp.sin(safe) / safe)


@functools.partial(jax.jit, static_argnames=("axis", "floor"))
def normalize(x: Float[ArrayLike, "*shape"], axis: int = -1, floor: float = 1e-12) -> Array:
    """x / max(|x|, floor)."""
    x = _widen(x)
    return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, axis, keepdims=True), floor**2))


@functools.partial(jax.jit, static_argnames="shape")
def uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*batch d"]:
    """Points drawn uniformly from the sphere."""
    return normalize(jax.random.normal(key, shape))


@jax.jit
def tangent(z: Float[Array, "*batch d"], v: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
    """The part of v that is tangent to the sphere at z."""
    return v - _dot(v, z) * z


@jax.jit
def log_map(z: Float[ArrayLike, "*batch d"], x: Float[ArrayLike, "*batch d"]) -> Array:
    """The tangent vector at z that points along the geodesic to x and is as long as it.

    w / sin(w) * (x - cos(w) z), with w the angle between z and x.
    """
    z, x = _widen(z), _widen(x)
    # x - z and x + z have the tangent part of x, and the shorter one loses no digits to it.
    chord = jnp.where(_dot(z, x) > 0, x - z, x + z)
    return tangent(z, chord) / jnp.maximum(_sinc(_angle(z, x)), _MIN_SINC)


@jax.jit
def exp_map(z: Float[ArrayLike, "*batch d"], v: Float[ArrayLike, "*batch d"]) -> Array:
    """The point reached from z by following the tangent vector v: z cos|v| + v sin|v| / |v|."""
    z, v = _widen(z), _widen(v)
    distance = _norm(v)
    return z * jnp.cos(distance) + v * _sinc(distance)


@jax.jit
def slerp(
    z0: Float[ArrayLike, "*batch d"],
    z1: Float[ArrayLike, "*batch d"],
    alpha: Float[ArrayLike, "..."],
) -> Float[Array, "*batch d"]:
    """The great-circle path from z0 (alpha = 0) to z1 (alpha = 1).

    (sin((1 - alpha) w) z0 + sin(alpha w) z1) / sin(w), with w the angle between them.
    The axes of alpha are the leading ones of the points: for points [batch, length, d] it may be
    a scalar, [batch], [batch, length] or [batch, length, 1].
    """
    z0, z1, alpha = _widen(z0), _widen(z1), _widen(alpha)
    alpha = alpha.reshape(alpha.shape + (1,) * max(max(z0.ndim, z1.ndim) - alpha.ndim, 0))
    # Walking from the nearer end keeps both ends exact, even for opposite points.
    first_half = alpha <= 0.5
    near, far = jnp.where(first_half, z0, z1), jnp.where(first_half, z1, z0)
    return exp_map(near, jnp.where(first_half, alpha, 1 - alpha) * log_map(near, far))


# With s = cos(w / 2), w / sin(w) = g(s) / s, and g(s) = arccos(s) / sqrt(1 - s^2) is smooth on
# [0, 1]: this polynomial is within 3e-7 of it.
_STRETCH = (
    np.polynomial.Chebyshev.interpolate(lambda s: np.arccos(s) / np.sqrt(1 - s * s), 8, [0, 1])
    .convert(kind=np.polynomial.Polynomial)
    .coef.tolist()
)


def stretch(cosine: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """w / sin(w) from cos(w): the factor in `log_map`, computed from a dot product alone."""
    squared = jnp.maximum(0.5 + 0.5 * cosine, 5e-7)
    inverse = jax.lax.rsqrt(squared)
    s = squared * inverse
    return inverse * functools.reduce(lambda total, c: total * s + c, reversed(_STRETCH))
