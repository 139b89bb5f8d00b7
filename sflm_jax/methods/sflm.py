"""S-FLM: tokens are unit vectors, noise is a rotation, and sampling is an ODE on the sphere."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sflm_jax import randomness, schedules, sphere, vocab
from sflm_jax.errors import UserError
from sflm_jax.methods.base import Alpha, Mask, Method, Scoring, Step, Tokens, Vectors, noise_level
from sflm_jax.methods.sphere_bound import drift_error
from sflm_jax.nets import Net, Network, Wiring
from sflm_jax.options.parts import Unused
from sflm_jax.options.ranges import BelowOne, NonNegative, Positive, PositiveShare, Share
from sflm_jax.randomness import Keys
from sflm_jax.tokens import FREE, Vocabulary

_CARRY = 2**31  # An index that no position's key has.
_LAST_BOUND = (
    0.9  # The bound's diffusion stops here at the latest; its weight diverges at alpha = 1.
)


class Flow(NamedTuple):
    z: Vectors
    carry: Vectors  # The last pass's posterior-mean embedding; zeros if there was none.
    committed: Tokens  # FREE where the token is still open.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SFLM(Method):
    sampler, likelihood = "sphere", "bound"

    truncation: PositiveShare | None = 0.1  # The delta of alpha*(delta); None runs up to 1.
    alpha_max: PositiveShare | None = None  # Takes the place of alpha*.
    alpha_min: BelowOne = 1e-3
    shape: Literal["linear", "cosine"] = "linear"  # The schedule, unless `schedule.name` is set.
    adaptive: bool = True
    adapt_after: NonNegative = 1000  # Steps before the losses that the first refit uses.
    adapt_every: Positive = 50
    # The time input is -log(alpha), or -log(1 - alpha).
    condition_on: Literal["signal", "noise"] = "signal"
    self_conditioning: Share = 0.0  # The share of training examples that get a first pass's mean.

    def unused(self) -> Unused:
        unused = dict.fromkeys(
            ("adapt_after", "adapt_every") * (not self.adaptive), "`adaptive` is off"
        )
        if self.alpha_max and self.truncation:
            unused["truncation"] = "`alpha_max` takes its place"
        return unused | ({"shape": "schedule.name takes its place"} if self.named_schedule else {})

    def wiring(self, vocabulary: Vocabulary) -> Wiring:
        return Wiring(rows=vocabulary.size, table_init="normal", carries=self.self_conditioning > 0)

    def noisy_shape(self, network: Network) -> tuple[int, ...]:
        return (network.settings.width,)

    def encode(self, net: Net, noisy: Vectors, alpha: Alpha) -> Flow:
        return Flow(noisy, jnp.zeros_like(noisy), jnp.full(noisy.shape[:2], FREE))

    def denoise(self, net: Net, noisy: Flow, alpha: Alpha) -> Vectors:
        share = alpha if self.condition_on == "signal" else 1 - alpha
        inputs = jnp.concatenate([noisy.z, noisy.carry], -1) if self.self_conditioning else noisy.z
        return net(inputs, noise_level(share))

    def base_schedule(self, network: Network) -> schedules.Rescaled:
        high = self.alpha_max or 1.0
        if self.alpha_max is None and self.truncation is not None:
            size, width = network.vocabulary.size, network.settings.width
            high = schedules.truncation_bound(size, width, self.truncation)
        if self.alpha_min >= high:
            raise UserError(f"method.sflm.alpha_min={self.alpha_min} must be below {high}.")
        shape = self.named_schedule or schedules.SCHEDULES[self.shape]()
        return schedules.Rescaled(low=self.alpha_min, high=high, shape=shape)

    def adaptive_schedule(self, network: Network, batch_size: int) -> schedules.Adaptive | None:
        base = self.base_schedule(network)
        if not self.adaptive:
            return None
        return schedules.Adaptive.create(
            base, batch_size=batch_size, every=self.adapt_every, warmup=self.adapt_after
        )

    def alpha(self, network: Network, table: schedules.Table | None, t: Array) -> Array:
        if table is None:
            return self.base_schedule(network)(t)
        return schedules.interpolate(table, t)

    def corrupt(self, net: Net, keys: Keys, tokens: Tokens, mask: Mask, alpha: Alpha) -> Flow:
        z = self.rotate(net, self.draw_noise(net, keys, tokens.shape[1]), tokens, mask, alpha)
        noisy = self.encode(net, z, alpha)
        if not self.self_conditioning:
            return noisy
        used = randomness.uniform(randomness.key_at(keys, _CARRY), 1) < self.self_conditioning
        return self._with_carry(net, noisy, alpha, mask & used)

    def _with_carry(self, net: Net, noisy: Flow, alpha: Alpha, active: Mask) -> Flow:
        """Makes a first pass as the sampler would: with no gradient and no dropout."""
        net, first = jax.lax.stop_gradient((dataclasses.replace(net, dropout_keys=None), noisy))
        hidden = self.denoise(net, first, alpha)
        table = vocab.aligned_table(sphere.normalize(net.table), net.head)
        carry = vocab.map_logits(vocab.posterior_mean, net.head, hidden, active, shared=(table,))
        return noisy._replace(carry=carry)

    def nll_bound(self, net: Net, batch: Scoring) -> Float[Array, "b l"]:
        """The integral of `drift_error` over alpha, plus the cross-entropy where it ends."""
        if net.table.shape[1] < 6:
            raise UserError("S-FLM's bound has no finite variance below model.width=6.")
        # Past this level next to nothing is undecided, so draws there would be wasted.
        decided = schedules.truncation_bound(len(net.table), net.table.shape[1], 1e-3)
        end = min(self.base_schedule(net.network).high, decided, _LAST_BOUND)
        alpha, at_end, weight = batch.level(end)
        table, tokens = sphere.normalize(net.table), batch.tokens
        noise = randomness.each(sphere.uniform, batch.keys, (tokens.shape[1], table.shape[1]))
        z = sphere.slerp(
            noise, table[tokens], jnp.where(batch.given, 1, batch.scored * alpha[:, None])
        )
        noisy = self.encode(net, z, alpha)
        if self.self_conditioning:
            noisy = self._with_carry(net, noisy, alpha, ~batch.given)
        hidden, last = self.denoise(net, noisy, alpha), batch.scored & at_end[:, None]
        rows = (z, tokens, jnp.broadcast_to(alpha[:, None], tokens.shape))
        shared = (table.astype(net.head.kernel.dtype),)
        errors = vocab.map_logits(
            drift_error, net.head, hidden, batch.scored & ~last, *rows, shared=shared
        )
        final = vocab.map_logits(vocab.cross_entropy, net.head, hidden, last, tokens)
        return weight[:, None] * (errors + final)

    def draw_noise(self, net: Net, keys: Keys, length: int) -> Vectors:
        return randomness.each(sphere.uniform, keys, (length, net.table.shape[1]))

    def rotate(self, net: Net, noise: Vectors, tokens: Tokens, mask: Mask, alpha: Alpha) -> Vectors:
        """z = slerp(noise, e_x, alpha). The embeddings learn through it."""
        clean = sphere.normalize(net.table[tokens])
        return jnp.where(mask[..., None], sphere.slerp(noise, clean, alpha), clean)

    def for_sampling(self, net: Net) -> Net:
        return dataclasses.replace(super().for_sampling(net), table=sphere.normalize(net.table))

    def start(self, net: Net, step: Step) -> Flow:
        return self.encode(net, self.draw_noise(net, step.keys, step.template.shape[1]), step.alpha)

    def clamp(self, net: Net, noisy: Flow, template: Tokens) -> Flow:
        """A committed token becomes part of the prompt."""
        fixed = jnp.where(template == FREE, noisy.committed, template)
        is_open = fixed[..., None] == FREE
        z = jnp.where(is_open, noisy.z, net.table[fixed])
        return Flow(z, jnp.where(is_open, noisy.carry, 0), fixed)

    def decided(self, net: Net, noisy: Flow) -> Tokens:
        return noisy.committed

    def step(self, net: Net, noisy: Flow, step: Step) -> Flow:
        """One Euler step along the geodesic: z <- exp_z(v (alpha' - alpha) / (1 - alpha))."""

        def read(decoding: vocab.Decoding, table: Array, logits: Array, *rows: Array) -> tuple:
            if self.self_conditioning:
                v, mean, guess = vocab.velocity_mean_and_argmax(decoding, table, logits, *rows)
            else:
                v, mean = vocab.velocity(decoding, table, logits, *rows), None
                guess = vocab.argmax_with_prob(logits)
            return v, mean, guess if step.wants_guess else None

        hidden, is_open = self.hidden_states(net, noisy, step), noisy.committed == FREE
        keys = randomness.position_keys(step.keys, is_open.shape[1])
        shared = (step.decoding, vocab.aligned_table(net.table, net.head))
        v, carry, guess = vocab.map_logits(
            read, net.head, hidden, is_open, noisy.z, keys, shared=shared
        )
        if step.wants_guess:
            step.shared("guess", net, noisy, lambda: guess)
        size = (step.next_alpha - step.alpha) / jnp.maximum(1 - step.alpha, 1e-6)
        z = sphere.exp_map(noisy.z, size[:, None, None] * v)
        return noisy._replace(z=z, carry=noisy.carry if carry is None else carry)

    def finish(self, net: Net, noisy: Flow, step: Step) -> Tokens:
        return self.likeliest(net, noisy, step._replace(template=noisy.committed))
