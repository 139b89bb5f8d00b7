"""The integrand of S-FLM's likelihood bound. docs/likelihood.md derives it.

A diffusion on the sphere with noise g and drift b_j has the marginals of the path to token j. The
model's drift is the mean of the b_j under its posterior, and Girsanov's theorem compares the two.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sflm_jax import sphere
from sflm_jax.vocab.tiles import matmul

# The model has no drift towards a token from which z could only have come by starting this far
# away. The true drift is singular at pi, and any finite stand-in keeps the bound valid.
_FARTHEST_START = jnp.pi - 0.3


def drift_error(
    table: Float[Array, "v d"],
    logits: Float[Array, "n v"],
    z: Float[Array, "n d"],
    clean: Int[Array, " n"],
    alpha: Float[Array, " n"],
) -> Float[Array, " n"]:
    """|b_x - sum_j p_j b_j|^2 / (2 g^2), with g^2 = pi / ((d - 2) tan(pi alpha / 2))."""
    alpha, own = alpha[:, None], table[clean].astype(jnp.float32)
    tangent = jnp.tan(jnp.pi / 2 * alpha)

    def weight(cosine: Array) -> tuple[Array, Array]:
        """b_j as a multiple of e_j's tangent part, and the angle at which its path started."""
        cosine = jnp.clip(cosine, -1 + 1e-6, 1 - 1e-6)
        start, sine = jnp.arccos(cosine) / (1 - alpha), jnp.sqrt(1 - cosine**2)
        score = 1 / (jnp.tan(start) * (1 - alpha)) - cosine / sine  # d l / d theta, over d - 2.
        return (start - jnp.pi / 2 * score / tangent) / sine, start

    weights, starts = weight(matmul(z, table.T))
    posterior = jax.nn.softmax(logits[:, : len(table)])
    modelled = matmul(posterior * jnp.where(starts < _FARTHEST_START, weights, 0), table)
    true = weight(jnp.sum(z * own, -1, keepdims=True))[0] * own
    error = jnp.square(sphere.tangent(z, true - modelled)).sum(-1)
    return error * (z.shape[-1] - 2) * tangent[:, 0] / (2 * jnp.pi)
