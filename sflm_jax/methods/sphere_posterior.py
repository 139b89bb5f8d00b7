"""What a noisy point says of its token by itself, before any context.

The path's log-density given token j is nearly linear in z . e_j, so it folds into a product that
the head makes anyway. docs/text.md gives the slope.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from sflm_jax import sphere, vocab
from sflm_jax.nets import Net

_LARGEST_SIGNAL = 0.95  # The slope diverges at alpha = 1, long after the token is certain.


def evidence(z: Float[Array, "b l d"], levels: Float[Array, "b l"]) -> Float[Array, "b l d"]:
    """The vector whose dot product with e_j is ln p(z | j), up to a term that all tokens share.

    Its length is the slope of that log-density where z . e_j has its typical value.
    """
    signal = jnp.minimum(jnp.sin(jnp.pi / 2 * levels), _LARGEST_SIGNAL)
    return ((z.shape[-1] - 2) * signal / (1 - signal**2))[..., None] * z


def mean(
    net: Net,
    rows: Float[Array, "v d"],
    z: Float[Array, "b l d"],
    levels: Float[Array, "b l"],
    active: Bool[Array, "b l"],
) -> Float[Array, "b l d"]:
    """sum_j p(j | z) rows_j at the active positions. The prior is the head's bias."""
    bias = net.network.head_weights(net.params)[1]
    inputs = (sphere.normalize(net.table), evidence(z, levels), bias)
    table, point, bias = jax.lax.stop_gradient(inputs)  # Only `rows` learns here.
    head = vocab.Head(table.T.astype(net.head.kernel.dtype), bias)
    shared = (vocab.aligned_table(rows, head),)
    return vocab.map_logits(vocab.posterior_mean, head, point, active, shared=shared)
