"""The one integrator that every method samples with."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from sflm_jax import randomness, schedules, vocab
from sflm_jax.methods.base import Method, Noisy, Step, Tokens
from sflm_jax.nets import Net
from sflm_jax.randomness import Keys


class Integrated(NamedTuple):
    tokens: Tokens
    before_last: Noisy  # The input of the last network call.


@functools.partial(jax.jit, static_argnames=("method", "steps"))
def integrate(
    method: Method,
    net: Net,
    learned: schedules.Table | None,
    template: Tokens,
    keys: Keys,
    decoding: vocab.Decoding,
    steps: int,
    initial: Array | None = None,
) -> Integrated:
    """Fills the FREE positions of `template` in `steps` network calls, from noise or `initial`."""
    batch, length = template.shape
    net = method.for_sampling(net)
    alphas = method.alpha(net.network, learned, method.sampling_times(steps, length))
    calls = len(alphas) - 1
    start_keys, step_keys = randomness.split(keys)

    def at(call: Int[Array, ""] | int) -> Step:
        alpha, next_alpha = jnp.full(batch, alphas[call]), jnp.full(batch, alphas[call + 1])
        return Step(template, randomness.fold(step_keys, call), decoding, alpha, next_alpha, calls)

    def move(noisy: Noisy, call: Int[Array, ""]) -> tuple[Noisy, None]:
        return method.clamp(net, method.step(net, noisy, at(call)), template), None

    first = at(0)._replace(keys=start_keys)
    noisy = (
        method.start(net, first) if initial is None else method.encode(net, initial, first.alpha)
    )
    noisy, _ = jax.lax.scan(move, method.clamp(net, noisy, template), jnp.arange(calls - 1))
    tokens = method.finish(net, noisy, at(calls - 1))
    return Integrated(jnp.where(first.free, tokens, template), noisy)
