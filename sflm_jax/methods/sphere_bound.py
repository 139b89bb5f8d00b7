"""The integrand of S-FLM's likelihood bound. docs/likelihood.md derives it.

A diffusion on the sphere with noise g and drift b_j has the marginals of the path to token j. The
model's drift is the mean of the b_j under its posterior, and Girsanov's theorem compares the two.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sflm_jax import sphere
from sflm_jax.vocab.decoding import Logits
from sflm_jax.vocab.tiles import Head, cross_entropy, matmul

# The model has no drift towards a token from which z could only have come by starting this far
# away. The true drift is singular at pi, and any finite stand-in keeps the bound valid.
_FARTHEST_START = jnp.pi - 0.3

# Below this width the drift that `_FARTHEST_START` leaves out would bias the control variate.
NARROWEST_CONTROL = 16


def drift_error(
    table: Float[Array, "v d"],
    logits: Logits,
    z: Float[Array, "n d"],
    clean: Int[Array, " n"],
    alpha: Float[Array, " n"],
) -> Float[Array, " n"]:
    """|b_x - sum_j p_j b_j|^2 / (2 g^2), with g^2 = pi / ((d - 2) tan(pi alpha / 2))."""
    alpha, own = alpha[:, None], table[clean].astype(jnp.float32)
    tangent = jnp.tan(jnp.pi / 2 * alpha)

    def weight(cosine: Array) -> tuple[Array, Array]:
        """b_j as a multiple of e_j's tangent part, and the angle at which its path started."""
        start, sine = _start_and_sine(cosine, alpha)
        score = 1 / (jnp.tan(start) * (1 - alpha)) - cosine / sine  # d l / d theta, over d - 2.
        return (start - jnp.pi / 2 * score / tangent) / sine, start

    weights, starts = weight(_cosines(z, table))
    posterior = jax.nn.softmax(logits[:, : len(table)])
    modelled = matmul(posterior * jnp.where(starts < _FARTHEST_START, weights, 0), table)
    true = weight(_clipped(jnp.sum(z * own, -1, keepdims=True)))[0] * own
    error = jnp.square(sphere.tangent(z, true - modelled)).sum(-1)
    return error * (z.shape[-1] - 2) * tangent[:, 0] / (2 * jnp.pi)


def last_error(
    _: Array, logits: Logits, z: Array, clean: Array, alpha: Array
) -> Float[Array, " n"]:
    """The term where the integral ends. It takes what `drift_error` takes."""
    return cross_entropy(logits, clean)


def minus_control(error: Callable[..., Array]) -> Callable[..., Array]:
    """The error, less that of the exact posterior under a prior q that knows nothing of z.

    The bound is tight for that posterior, so what is taken off has the known mean -ln q(x). With a
    good q, both are large for the same noise, and most of the variance cancels.
    """

    def difference(
        table: Array, head: Head, logits: Logits, z: Array, clean: Array, alpha: Array, prior: Array
    ) -> Float[Array, " n"]:
        start, sine = _start_and_sine(_cosines(z, table), alpha[:, None])
        density = (z.shape[-1] - 2) * jnp.log(jnp.sin(jnp.minimum(start, 3.14)) / sine)
        exact = head(prior)[:, : len(table)] + density
        return error(table, logits, z, clean, alpha) - error(table, exact, z, clean, alpha)

    return difference


def _cosines(z: Float[Array, "n d"], table: Float[Array, "v d"]) -> Float[Array, "n v"]:
    return _clipped(matmul(z, table.T))


def _clipped(cosine: Array) -> Array:
    return jnp.clip(cosine, -1 + 1e-6, 1 - 1e-6)


def _start_and_sine(cosine: Array, alpha: Array) -> tuple[Array, Array]:
    return jnp.arccos(cosine) / (1 - alpha), jnp.sqrt(1 - cosine**2)
