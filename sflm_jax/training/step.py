"""The training state, and the one step that every method and backbone shares."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from sflm_jax import randomness, schedules
from sflm_jax.methods.base import Mask, Method, Tokens
from sflm_jax.nets import Net, Network, Params
from sflm_jax.runtime import platforms, sharding

_INIT, _TRAIN = 0, 1  # Streams of the seed.


@struct.dataclass
class TrainState:
    """With the settings, this decides the rest of a run: keys and data follow from the step."""

    step: Int[Array, ""]
    params: Params
    ema: Params
    optimizer: optax.OptState
    schedule: schedules.Adaptive | None

    @property
    def learned(self) -> schedules.Table | None:
        return None if self.schedule is None else self.schedule.table


class StepMetrics(NamedTuple):
    loss: Float[Array, ""]
    grad_norm: Float[Array, ""]
    applied: Bool[Array, ""]  # False if either is not finite; the step then changes nothing.
    stop: Bool[Array, ""]  # Whether any host has asked to stop.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trainer:
    method: Method
    network: Network
    optimizer: optax.GradientTransformation
    ema_decay: float
    batch_size: int
    micro_batches: int = 1

    def initial_state(self, seed: Int[Array, ""], params: Params | None = None) -> TrainState:
        if params is None:
            params = self.network.initial_params(jax.random.fold_in(jax.random.key(seed), _INIT))
        return TrainState(
            step=jnp.zeros((), jnp.int32),
            params=params,
            ema=params,
            optimizer=self.optimizer.init(params),
            schedule=self.method.adaptive_schedule(self.network, self.batch_size),
        )

    def step(
        self,
        state: TrainState,
        seed: Int[Array, ""],
        tokens: Tokens,
        mask: Mask,
        stop: Bool[Array, " b"],
    ) -> tuple[TrainState, StepMetrics]:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), _TRAIN), state.step)
        counts = self.method.scored(mask).sum(1)
        total = jnp.maximum(counts.sum(), 1)
        grads, sums, alphas = self._gradients(state, key, tokens, mask, total)
        loss, grad_norm = sums.sum() / total, optax.tree.norm(grads)

        def update(state: TrainState) -> TrainState:
            if state.schedule is not None:
                losses = sums / jnp.maximum(counts, 1)
                schedule = state.schedule.record(state.step, alphas, losses, counts > 0)
                state = dataclasses.replace(state, schedule=schedule)
            return self.apply(state, grads)

        applied = jnp.isfinite(loss) & jnp.isfinite(grad_norm)
        if platforms.current().skip_by_branch:
            updated = jax.lax.cond(applied, update, lambda state: state, state)
        else:
            updated = optax.tree.where(applied, update(state), state)
        metrics = StepMetrics(loss, grad_norm, applied, stop.any())
        return dataclasses.replace(updated, step=state.step + 1), metrics

    def apply(self, state: TrainState, grads: Params) -> TrainState:
        """The optimiser, then the EMA, then the backbone's constraint, in the paper's order."""
        updates, optimizer = self.optimizer.update(grads, state.optimizer, state.params)
        params: Any = optax.apply_updates(state.params, updates)
        rate = jnp.maximum(1 - self.ema_decay, 9 / (state.step + 11))
        ema = jax.tree.map(lambda mean, new: mean + rate * (new - mean), state.ema, params)
        params = self.network.constrain(params)
        return dataclasses.replace(state, params=params, ema=ema, optimizer=optimizer)

    def _gradients(
        self, state: TrainState, key: Array, tokens: Tokens, mask: Mask, total: Int[Array, ""]
    ) -> tuple[Params, Float[Array, " b"], Float[Array, " b"]]:
        """Of the mean loss over the whole batch; with each example's summed loss and its alpha."""

        def objective(params: Params, index: Array, tokens: Tokens, mask: Mask) -> Any:
            index, tokens, mask = map(sharding.keep_split, (index, tokens, mask))
            keys, dropout_keys = randomness.split(randomness.example_keys(key, index))
            net = Net.bind(self.network, params, dropout_keys)
            strata = (index, self.batch_size)
            loss, alpha = self.method.example_losses(net, state.learned, keys, strata, tokens, mask)
            return loss.total / total, (loss.by_position.sum(1), alpha)

        gradient = jax.grad(objective, has_aux=True)
        batch = (jnp.arange(self.batch_size), tokens, mask)
        if self.micro_batches == 1:
            grads, (sums, alphas) = gradient(state.params, *batch)
            return grads, sums, alphas

        def accumulate(grads: Params, part: Any) -> Any:
            new, extras = gradient(state.params, *part)
            return optax.tree.add(grads, new), extras

        # Strided, so that every device holds its share of every micro-batch.
        parts = [x.reshape(-1, self.micro_batches, *x.shape[1:]).swapaxes(0, 1) for x in batch]
        grads, (sums, alphas) = jax.lax.scan(accumulate, optax.tree.zeros_like(state.params), parts)
        return grads, sums.T.ravel(), alphas.T.ravel()
