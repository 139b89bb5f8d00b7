"""The one scan that runs every sampler on every method."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sflm_jax import randomness, vocab
from sflm_jax.methods.base import Memo, Method, Noisy, Step, Tokens
from sflm_jax.nets import Net
from sflm_jax.randomness import Keys
from sflm_jax.runtime import devices
from sflm_jax.samplers.base import Sampler
from sflm_jax.tokens import FREE


class Frames(NamedTuple):
    """The model's best guess at each step, and the probability that it gave it."""

    tokens: Int[Array, "b calls l"]
    confidence: Float[Array, "b calls l"]


class Integrated(NamedTuple):
    tokens: Tokens
    passes: Int[Array, " b"]  # The network calls that each sample needed.
    frames: Frames | None
    state: Noisy  # The input of the last step. Unlike the tokens, it can carry a gradient.


@devices.jit(static_argnames=("method", "steps", "record"))
def integrate(
    sampler: Sampler,
    method: Method,
    net: Net,
    template: Tokens,
    keys: Keys,
    steps: int,
    decoding: vocab.Decoding = vocab.Decoding(),  # noqa: B008 (it is frozen)
    initial: Array | None = None,
    record: bool = False,
) -> Integrated:
    """Fills the FREE positions of `template` in `steps` steps, from noise or from `initial`.

    It follows `net.schedule_table` if there is one. Steps are skipped once the batch is decided.
    """
    batch, length = template.shape
    net = method.for_sampling(net)
    alphas = method.alpha(net.network, net.schedule_table, sampler.times(method, steps, length))
    calls = len(alphas) - 1
    start_keys, step_keys = randomness.split(keys)
    only_if = _loop_if if net.network.wiring.causal else _branch_if

    def at(call: Int[Array, ""] | int) -> Step:
        alpha, next_alpha = jnp.full(batch, alphas[call]), jnp.full(batch, alphas[call + 1])
        keys = randomness.key_at(step_keys, call)
        return Step(template, keys, decoding, alpha, next_alpha, calls, record, Memo())

    def known(noisy: Noisy) -> Tokens:
        return jnp.where(template == FREE, method.decided(net, noisy), template)

    def run(move: Callable, noisy: Noisy, call: Any, skipped: Any) -> tuple[Any, Any]:
        """(move's result, (passes, frame)). If nothing is undecided, the result is `skipped`."""
        undecided, passes = known(noisy) == FREE, []
        counting = dataclasses.replace(net, on_call=lambda: passes.append(1))

        def work(state: tuple[Any, Frames | None]) -> tuple[Any, Frames | None]:
            step, current = at(call), state[0] if skipped is noisy else noisy
            result, frame = move(method, counting, current, step), state[1]
            needed[:] = [max(len(passes), 1)]
            if frame is not None:
                guess = Frames(*method.guess(counting, current, step))
                frame = jax.tree.map(lambda new, old: jnp.where(undecided, new, old), guess, frame)
            return result, frame

        needed: list[int] = []
        certain = Frames(known(noisy), jnp.ones(template.shape)) if record else None
        result, frame = only_if(undecided.any(), work, (skipped, certain))
        return result, (needed[0] * undecided.any(1), frame)

    def advance(method: Method, net: Net, noisy: Noisy, step: Step) -> Noisy:
        return method.clamp(net, sampler.step(method, net, noisy, step), template)

    def finish(method: Method, net: Net, noisy: Noisy, step: Step) -> Tokens:
        tokens = known(noisy)
        return jnp.where(tokens == FREE, sampler.finish(method, net, noisy, step), tokens)

    first = at(0)._replace(keys=start_keys)
    if initial is None:
        noisy = sampler.start(method, net, first)
    else:
        noisy = method.encode(net, initial, first.alpha)
    noisy, (passes, frames) = jax.lax.scan(
        lambda noisy, call: run(advance, noisy, call, noisy),
        method.clamp(net, noisy, template),
        jnp.arange(calls - 1),
    )
    tokens, (last_passes, frame) = run(finish, noisy, calls - 1, known(noisy))
    if record:
        frames = jax.tree.map(
            lambda before, end: jnp.concatenate([before, end[None]]).swapaxes(0, 1),
            frames,
            frame._replace(tokens=tokens),
        )
    return Integrated(tokens, passes.sum(0) + last_passes, frames, noisy)


def _branch_if(needed: Bool[Array, ""], fn: Callable[[Any], Any], state: Any) -> Any:
    return jax.lax.cond(needed, fn, lambda state: state, state)


def _loop_if(needed: Bool[Array, ""], fn: Callable[[Any], Any], state: Any) -> Any:
    """A loop that runs once or not at all. A `cond` would copy a key-value cache."""
    return jax.lax.fori_loop(0, needed.astype(jnp.int32), lambda _, state: fn(state), state)
