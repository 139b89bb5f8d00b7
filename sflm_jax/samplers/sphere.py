"""S-FLM's sampler: the ODE, with optional re-noising, committing and settling."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from sflm_jax import randomness, sphere, vocab
from sflm_jax.methods.base import Alpha, Method, Step, Tokens
from sflm_jax.methods.sflm import SFLM, Flow
from sflm_jax.nets import Net
from sflm_jax.options.parts import Unused, option
from sflm_jax.options.ranges import PositiveShare, Share
from sflm_jax.samplers.base import Sampler
from sflm_jax.tokens import FREE

_FRESH_NOISE = 2**31  # An index that no position's key has.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sphere(Sampler):
    needs, traced = SFLM, ("renoise", "commit", "settle")

    renoise: Share = option(0.0, "sample.renoise")  # The share of noise that a step draws afresh.
    commit: PositiveShare | None = option(None, "sample.commit")  # Fixes a token this probable.
    settle: PositiveShare | None = option(None, "sample.settle")  # Stops once all are.

    def step(self, method: SFLM, net: Net, noisy: Flow, step: Step) -> Flow:
        # Re-noising would redraw a finished token after its neighbours have been fitted to it.
        finishes = self.renoise is not None and method.stagger > 0
        commits = finishes or self.commit is not None or self.settle is not None
        step = step._replace(wants_guess=step.wants_guess or commits)
        if self.renoise is None:
            moved = method.step(net, noisy, step)
        else:
            moved = self._renoised(method, net, noisy, step)
        if not commits:
            return moved
        guess = Method.guess(method, net, noisy, step)  # A subclass's `guess` is only for display.
        committed = self._commit(moved.committed, *guess)
        if finishes:
            done = method.levels(net, step.alpha, committed.shape[1]) >= method.last_level(net)
            committed = jnp.where(done & (committed == FREE), guess[0], committed)
        return moved._replace(committed=committed)

    def _renoised(self, method: SFLM, net: Net, noisy: Flow, step: Step) -> Flow:
        """Steps past alpha', and then rotates back towards fresh noise.

        The signal is sin(alpha pi / 2) and such a rotation multiplies it, so it ends at alpha'.
        """

        def alpha_of(signal: Alpha) -> Alpha:
            return jnp.arcsin(jnp.minimum(signal, 1)) * 2 / jnp.pi

        signal = jnp.sin(method.levels(net, step.next_alpha, noisy.z.shape[1]) * jnp.pi / 2)
        kept = jnp.sqrt(1 - self.renoise + self.renoise * signal**2)
        # The step overshoots, so it aims at one sampled token and not at the posterior's mean.
        decoding = dataclasses.replace(step.decoding, velocity="stochastic")
        target = alpha_of(signal / jnp.maximum(kept, 1e-30))
        far = step._replace(
            next_alpha=target if method.stagger else target[:, 0], decoding=decoding
        )
        moved = method.step(net, noisy, far)
        fresh = method.draw_noise(net, randomness.key_at(step.keys, _FRESH_NOISE), noisy.z.shape[1])
        return moved._replace(z=sphere.slerp(fresh, moved.z, alpha_of(kept)))

    def _commit(self, committed: Tokens, best: Tokens, confidence: Array) -> Tokens:
        is_open = committed == FREE
        sure = jnp.zeros_like(is_open) if self.commit is None else confidence >= self.commit
        if self.settle is not None:
            sure |= (~is_open | (confidence >= self.settle)).all(1, keepdims=True)
        return jnp.where(is_open & sure, best, committed)

    def unused(self, decoding: vocab.Decoding) -> Unused:
        if self.renoise and decoding.velocity == "exact":
            return {"sample.velocity": "re-noising always aims at one sampled token"}
        return {}
