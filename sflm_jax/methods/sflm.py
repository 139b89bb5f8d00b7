"""S-FLM: tokens are unit vectors, noise is a rotation, and sampling is an ODE on the sphere."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array

from sflm_jax import randomness, schedules, sphere, vocab
from sflm_jax.errors import UserError
from sflm_jax.fields import BelowOne, NonNegative, Positive, PositiveShare
from sflm_jax.methods.base import Alpha, Mask, Method, Step, Tokens, Vectors
from sflm_jax.nets import Net, Network, Wiring
from sflm_jax.randomness import Keys
from sflm_jax.tokens import FREE, Vocabulary


@dataclasses.dataclass(frozen=True, kw_only=True)
class SFLM(Method):
    truncation: PositiveShare | None = 0.1  # The delta of alpha*(delta); None runs up to 1.
    alpha_max: PositiveShare | None = None  # Takes the place of alpha*.
    alpha_min: BelowOne = 1e-3
    shape: schedules.Shape = "linear"
    adaptive: bool = True
    adapt_after: NonNegative = 1000  # Steps before the losses that the first refit uses.
    adapt_every: Positive = 50
    # The network is told -ln of this share: alpha, or 1 - alpha.
    condition_on: Literal["signal", "noise"] = "signal"

    def wiring(self, vocabulary: Vocabulary) -> Wiring:
        return Wiring(rows=vocabulary.size, table_init="normal")

    def noisy_shape(self, network: Network) -> tuple[int, ...]:
        return (network.settings.width,)

    def denoise(self, net: Net, noisy: Vectors, alpha: Alpha) -> Vectors:
        share = alpha if self.condition_on == "signal" else 1 - alpha
        return net(noisy, -jnp.log(jnp.maximum(share, 1e-6)))

    def base_schedule(self, network: Network) -> schedules.Fixed:
        high = self.alpha_max or 1.0
        if self.alpha_max is None and self.truncation is not None:
            size, width = network.vocabulary.size, network.settings.width
            high = schedules.truncation_bound(size, width, self.truncation)
        if self.alpha_min >= high:
            raise UserError(f"method.sflm.alpha_min={self.alpha_min} must be below {high}.")
        return schedules.Fixed(low=self.alpha_min, high=high, shape=self.shape)

    def adaptive_schedule(self, network: Network, batch_size: int) -> schedules.Adaptive | None:
        base = self.base_schedule(network)
        if not self.adaptive:
            return None
        return schedules.Adaptive.create(
            base, batch_size=batch_size, every=self.adapt_every, warmup=self.adapt_after
        )

    def alpha(self, network: Network, learned: schedules.Table | None, t: Array) -> Array:
        if learned is None:
            return self.base_schedule(network)(t)
        return schedules.interpolate(learned, t)

    def corrupt(self, net: Net, keys: Keys, tokens: Tokens, mask: Mask, alpha: Alpha) -> Vectors:
        return self.rotate(net, self._noise(net, keys, tokens), tokens, mask, alpha)

    def rotate(self, net: Net, noise: Vectors, tokens: Tokens, mask: Mask, alpha: Alpha) -> Vectors:
        """z = slerp(noise, e_x, alpha). The embeddings learn through it."""
        clean = sphere.normalize(net.table[tokens])
        return jnp.where(mask[..., None], sphere.slerp(noise, clean, alpha), clean)

    def for_sampling(self, net: Net) -> Net:
        return dataclasses.replace(super().for_sampling(net), table=sphere.normalize(net.table))

    def start(self, net: Net, step: Step) -> Vectors:
        return self._noise(net, step.keys, step.template)

    def clamp(self, net: Net, noisy: Vectors, template: Tokens) -> Vectors:
        return jnp.where(template[..., None] == FREE, noisy, net.table[template])

    def step(self, net: Net, noisy: Vectors, step: Step) -> Vectors:
        """One Euler step along the geodesic: z <- exp_z(v (alpha' - alpha) / (1 - alpha))."""
        hidden = self.denoise(net, noisy, step.alpha)
        keys = randomness.position_keys(step.keys, noisy.shape[1])
        shared = (step.decoding, net.table.astype(net.head.kernel.dtype))
        v = vocab.map_logits(
            vocab.velocity, net.head, hidden, step.free, noisy, keys, shared=shared
        )
        size = (step.next_alpha - step.alpha) / jnp.maximum(1 - step.alpha, 1e-6)
        return sphere.exp_map(noisy, size[:, None, None] * v)

    def finish(self, net: Net, noisy: Vectors, step: Step) -> Tokens:
        return self.likeliest(net, noisy, step)

    def _noise(self, net: Net, keys: Keys, like: Tokens) -> Vectors:
        return randomness.each(sphere.uniform, keys, (like.shape[1], net.table.shape[1]))
