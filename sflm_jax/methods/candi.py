"""CANDI: masked diffusion in which a hidden position also shows its token under Gaussian noise.

As in FLM, a noisy one-hot vector w is kept only as its product with the (here unit) table.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, Float

from sflm_jax import randomness, sphere, vocab
from sflm_jax.methods.base import Alpha, Mask, Method, Step, Tokens, Vectors, noise_level
from sflm_jax.methods.mdlm import masked_loss
from sflm_jax.nets import Net, Network, Wiring
from sflm_jax.randomness import Keys
from sflm_jax.tokens import FREE, Vocabulary

# The authors' sampler has 0.1% more noise than training, and reveals 0.1% faster than its grid
# implies. Both are kept under any schedule, so that the samples are theirs.
_EXCESS = 1 / 0.999


class Hybrid(NamedTuple):
    tokens: Tokens  # Read only where revealed.
    revealed: Mask
    gaussian: Vectors  # w @ table; read only where hidden.
    scale: Float[Array, " b"]  # The standard deviation of the noise in w.


def noise_scale(size: int, level: Array) -> Array:
    """The s at which a share 0.01 + 0.24 level of the other ids overtakes the true one."""
    scales = jnp.linspace(0.2, 4, 1000)
    overtaking = (size - 1) / size * ndtr(-1 / (scales * jnp.sqrt(2)))
    return jnp.interp(0.01 + 0.24 * level, overtaking, scales)


def _sampling_scale(net: Net, alpha: Alpha) -> Array:
    return noise_scale(net.vocabulary.size, _EXCESS * (1 - alpha))


def _embed(net: Net, tokens: Tokens | int) -> Array:
    return sphere.normalize(net.table[tokens])


def _unit_table(net: Net) -> Float[Array, "v d"]:
    return sphere.normalize(net.table[:-1])


@dataclasses.dataclass(frozen=True, kw_only=True)
class CANDI(Method):
    """Its loss bounds no likelihood, since the noisy vector gives part of the answer away."""

    has_velocity = False

    dense_noise: bool = False  # Draws a number for every id, as published; see `project_noise`.

    def wiring(self, vocabulary: Vocabulary) -> Wiring:
        return Wiring(rows=vocabulary.size + 1, outputs=vocabulary.size)

    def noisy_shape(self, network: Network) -> tuple[int, ...]:
        return (network.vocabulary.size,)

    def encode(self, net: Net, noisy: Float[Array, "b l v"], alpha: Alpha) -> Hybrid:
        """The positions whose vector is exactly one-hot are the revealed ones."""
        revealed = (noisy.max(-1) == 1) & (jnp.count_nonzero(noisy, -1) == 1)
        scale = noise_scale(net.vocabulary.size, 1 - alpha)
        return Hybrid(noisy.argmax(-1), revealed, noisy @ _unit_table(net), scale)

    def denoise(self, net: Net, noisy: Hybrid, alpha: Alpha) -> Vectors:
        gaussian = noisy.gaussian / jnp.sqrt(1 + noisy.scale**2)[:, None, None]
        hidden = 0.5 * _embed(net, -1) + 0.5 * gaussian
        inputs = jnp.where(noisy.revealed[..., None], _embed(net, noisy.tokens), hidden)
        return net(inputs, noise_level(alpha))

    def logits(self, net: Net, noisy: Array, alpha: Alpha) -> Float[Array, "b l v"]:
        return super().logits(net, noisy, alpha)[..., :-1]

    def sampling_times(self, steps: int, length: int) -> Float[Array, " calls+1"]:
        return jnp.linspace(1e-3, 1 - 1e-5, steps + 1)

    def corrupt(self, net: Net, keys: Keys, tokens: Tokens, mask: Mask, alpha: Alpha) -> Hybrid:
        reveal_keys, noise_keys = randomness.split(keys)
        length = tokens.shape[1]
        # A position that is redrawn from all the rows may come out as itself.
        survival = alpha + (1 - alpha) / len(net.table)
        revealed = ~mask | (randomness.uniform(reveal_keys, length) < survival[:, None])
        scale = noise_scale(net.vocabulary.size, 1 - alpha)
        noise = vocab.project_noise(noise_keys, _unit_table(net), length, dense=self.dense_noise)
        return Hybrid(tokens, revealed, _embed(net, tokens) + scale[:, None, None] * noise, scale)

    def loss(self, net: Net, noisy: Hybrid, tokens: Tokens, mask: Mask, alpha: Alpha) -> vocab.Loss:
        hidden = self.denoise(net, noisy, alpha)
        masked = mask & ~noisy.revealed
        return masked_loss(net.head, hidden, tokens, masked, alpha, self.slope(net, alpha))

    def start(self, net: Net, step: Step) -> Hybrid:
        scale = _sampling_scale(net, step.alpha)
        noise = vocab.project_noise(step.keys, _unit_table(net), step.template.shape[1])
        return Hybrid(step.template, ~step.free, scale[:, None, None] * noise, scale)

    def clamp(self, net: Net, noisy: Hybrid, template: Tokens) -> Hybrid:
        given = template != FREE
        tokens = jnp.where(given, template, noisy.tokens)
        return noisy._replace(tokens=tokens, revealed=noisy.revealed | given)

    def decided(self, net: Net, noisy: Hybrid) -> Tokens:
        return jnp.where(noisy.revealed, noisy.tokens, FREE)

    def hidden_states(self, net: Net, noisy: Hybrid, step: Step) -> Vectors:
        # The network is given this step's alpha but the next step's scale, as in the authors' code.
        scaled = noisy._replace(scale=_sampling_scale(net, step.next_alpha))
        return step.shared("hidden", net, noisy, lambda: self.denoise(net, scaled, step.alpha))

    def step(self, net: Net, noisy: Hybrid, step: Step) -> Hybrid:
        reveal_keys, token_keys = randomness.split(step.keys)
        scale, next_scale = _sampling_scale(net, step.alpha), _sampling_scale(net, step.next_alpha)
        drawn = self.draw(
            net, self.hidden_states(net, noisy, step), ~noisy.revealed, token_keys, step
        )
        pull = ((scale - next_scale) / next_scale**2)[:, None, None]
        chance = _EXCESS * (step.next_alpha - step.alpha) / (1 - step.alpha)
        return Hybrid(
            jnp.where(noisy.revealed, noisy.tokens, drawn),
            noisy.revealed | (randomness.uniform(reveal_keys, drawn.shape[1]) < chance[:, None]),
            noisy.gaussian - pull * (noisy.gaussian - _embed(net, drawn)),
            next_scale,
        )

    def finish(self, net: Net, noisy: Hybrid, step: Step) -> Tokens:
        return self.step(net, noisy, step).tokens
