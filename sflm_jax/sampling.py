"""The one integrator that every method samples with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sflm_jax import randomness, schedules, vocab
from sflm_jax.methods.base import Method, Moves, Noisy, Step, Tokens
from sflm_jax.nets import Net
from sflm_jax.randomness import Keys
from sflm_jax.runtime import devices
from sflm_jax.tokens import FREE


class Frames(NamedTuple):
    """The model's best guess at each network call, and the probability that it gave it."""

    tokens: Int[Array, "b calls l"]
    confidence: Float[Array, "b calls l"]


class Integrated(NamedTuple):
    tokens: Tokens
    passes: Int[Array, " b"]  # The network calls that each sample needed.
    frames: Frames | None
    before_last: Noisy  # The input of the last network call.


@devices.jit(static_argnames=("method", "steps", "record"))
def integrate(
    method: Method,
    net: Net,
    learned: schedules.Table | None,
    template: Tokens,
    keys: Keys,
    decoding: vocab.Decoding,
    steps: int,
    initial: Array | None = None,
    moves: Moves | None = None,
    record: bool = False,
) -> Integrated:
    """Fills the FREE positions of `template` in `steps` network calls, from noise or `initial`.

    Calls are skipped once every position of the batch is decided.
    """
    batch, length = template.shape
    net = method.for_sampling(net)
    alphas = method.alpha(net.network, learned, method.sampling_times(steps, length))
    calls = len(alphas) - 1
    start_keys, step_keys = randomness.split(keys)

    def at(call: Int[Array, ""] | int) -> Step:
        alpha, next_alpha = jnp.full(batch, alphas[call]), jnp.full(batch, alphas[call + 1])
        keys = randomness.key_at(step_keys, call)
        return Step(template, keys, decoding, alpha, next_alpha, calls, moves or Moves())

    def known(noisy: Noisy) -> Tokens:
        return jnp.where(template == FREE, method.decided(net, noisy), template)

    def look(noisy: Noisy, step: Step) -> tuple[Bool[Array, " b"], Frames | None]:
        undecided = known(noisy) == FREE
        if not record:
            return undecided.any(1), None

        def guessed(frame: Frames) -> Frames:
            guess = Frames(*method.guess(net, noisy, step))
            return jax.tree.map(lambda new, old: jnp.where(undecided, new, old), guess, frame)

        certain = Frames(known(noisy), jnp.ones(template.shape))
        return undecided.any(1), _only_if(undecided.any(), guessed, certain)

    def move(noisy: Noisy, call: Int[Array, ""]) -> tuple[Noisy, Any]:
        def advance(noisy: Noisy) -> Noisy:
            return method.clamp(net, method.step(net, noisy, at(call)), template)

        busy, frame = look(noisy, at(call))
        return _only_if(busy.any(), advance, noisy), (busy, frame)

    first, last = at(0)._replace(keys=start_keys), at(calls - 1)
    noisy = (
        method.start(net, first) if initial is None else method.encode(net, initial, first.alpha)
    )
    noisy = method.clamp(net, noisy, template)
    noisy, (were_busy, frames) = jax.lax.scan(move, noisy, jnp.arange(calls - 1))
    busy, frame = look(noisy, last)

    def finish(tokens: Tokens) -> Tokens:
        return jnp.where(tokens == FREE, method.finish(net, noisy, last), tokens)

    tokens = _only_if(busy.any(), finish, known(noisy))
    if frame is not None:
        frames = jax.tree.map(
            lambda before, end: jnp.concatenate([before, end[None]]).swapaxes(0, 1),
            frames,
            frame._replace(tokens=tokens),
        )
    return Integrated(tokens, were_busy.sum(0) + busy, frames, noisy)


def _only_if(needed: Bool[Array, ""], fn: Callable[[Any], Any], state: Any) -> Any:
    """A loop that runs once or not at all. A `cond` would copy the state, such as AR's cache."""
    return jax.lax.fori_loop(0, needed.astype(jnp.int32), lambda _, state: fn(state), state)
