"""What a method is: a way to corrupt, a loss, and a sampler's start, step and finish."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sflm_jax import randomness, schedules, vocab
from sflm_jax.nets import Net, Network, Wiring
from sflm_jax.randomness import Keys
from sflm_jax.tokens import FREE, Vocabulary

Tokens = Int[Array, "b l"]
Mask = Bool[Array, "b l"]  # True at the positions to generate, False on the prompt.
Alpha = Float[Array, " b"]
Vectors = Float[Array, "b l d"]
Noisy = Any  # A method's own state: ids, vectors or any pytree of them.


class Moves(NamedTuple):
    """How S-FLM's sampler departs from the ODE; see `SampleOptions`. None leaves a part out."""

    renoise: float | None = None
    commit: float | None = None
    settle: float | None = None


class Step(NamedTuple):
    """One call of the network while sampling."""

    template: Tokens  # The prompt's ids, and FREE at the positions to generate.
    keys: Keys  # Fresh at each step.
    decoding: vocab.Decoding
    alpha: Alpha
    next_alpha: Alpha
    calls: int  # How many calls there are in all.
    moves: Moves = Moves()

    @property
    def free(self) -> Mask:
        return self.template == FREE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """Hashable options and pure functions. The fields appear as `method.NAME.FIELD` in configs.

    The defaults describe a denoiser of token ids with a linear schedule and a cross-entropy loss.
    """

    infills: ClassVar[bool] = True  # Whether a prompt can be more than a prefix.
    perplexity_key: ClassVar[str | None] = None  # What exp(validation loss) is, if anything.

    # The network

    def wiring(self, vocabulary: Vocabulary) -> Wiring:
        return Wiring(rows=vocabulary.size)

    def denoise(self, net: Net, noisy: Noisy, alpha: Alpha) -> Vectors:
        """The hidden states for a noisy input."""
        return net(net.table[noisy], noise_level(alpha))

    def encode(self, net: Net, noisy: Array, alpha: Alpha) -> Noisy:
        """Turns a noisy input, as the method's paper writes it, into the state kept here."""
        return noisy

    def noisy_shape(self, network: Network) -> tuple[int, ...]:
        """Of one position of what `encode` takes: () for ids."""
        return ()

    def logits(self, net: Net, noisy: Array, alpha: Alpha) -> Float[Array, "b l v"]:
        """The backbone's raw output, with a column for every row of the table."""
        kernel, bias = net.network.head_weights(net.params)
        return self.denoise(net, self.encode(net, noisy, alpha), alpha) @ kernel + bias

    # Noise levels. `learned` is the adaptive schedule's table, if there is one.

    def adaptive_schedule(self, network: Network, batch_size: int) -> schedules.Adaptive | None:
        return None

    def alpha(self, network: Network, learned: schedules.Table | None, t: Array) -> Array:
        return schedules.Fixed()(t)

    def slope(self, net: Net, alpha: Alpha) -> Alpha:
        """d alpha / dt where the schedule reaches `alpha`. Evidence bounds are weighted by it."""

        def schedule(t: Array) -> Array:
            return self.alpha(net.network, net.schedule_table, t)

        grid = jnp.linspace(0, 1, 2**13 + 1)
        t = jnp.interp(alpha, schedule(grid), grid)
        return jax.jvp(schedule, (t,), (jnp.ones_like(t),))[1]

    def training_time(self, quantile: Array) -> Array:
        """Maps uniform numbers in [0, 1) to times."""
        return 0.999 * (1 - quantile)

    def sampling_times(self, steps: int, length: int) -> Float[Array, " calls+1"]:
        return jnp.linspace(0, 1 - 1e-5, steps + 1)

    # Training

    def corrupt(self, net: Net, keys: Keys, tokens: Tokens, mask: Mask, alpha: Alpha) -> Noisy:
        raise NotImplementedError

    def scored(self, mask: Mask) -> Mask:
        """The positions over which the loss is averaged."""
        return mask

    def loss(self, net: Net, noisy: Noisy, tokens: Tokens, mask: Mask, alpha: Alpha) -> vocab.Loss:
        hidden = self.denoise(net, noisy, alpha)
        return vocab.sum_losses(vocab.cross_entropy, net.head, hidden, mask, tokens)

    def example_losses(
        self,
        net: Net,
        learned: schedules.Table | None,
        keys: Keys,
        strata: tuple[Int[Array, " b"], Int[Array, ""] | int],
        tokens: Tokens,
        mask: Mask,
    ) -> tuple[vocab.Loss, Alpha]:
        """Corrupts and scores a batch. With strata (i, n), a time lies in the i-th of n slices."""
        net = dataclasses.replace(net, schedule_table=learned)
        time_keys, noise_keys = randomness.split(keys)
        quantile = (strata[0] + randomness.uniform(time_keys)) / strata[1]
        alpha = self.alpha(net.network, learned, self.training_time(quantile))
        noisy = self.corrupt(net, noise_keys, tokens, mask, alpha)
        return self.loss(net, noisy, tokens, mask, alpha), alpha

    # Sampling: start, then step at every time but the last two, then finish.

    def for_sampling(self, net: Net) -> Net:
        """Work on the weights that is done once for all steps."""
        return dataclasses.replace(net, head=net.head.padded())

    def start(self, net: Net, step: Step) -> Noisy:
        raise NotImplementedError

    def clamp(self, net: Net, noisy: Noisy, template: Tokens) -> Noisy:
        """Puts the prompt back. The sampler calls it after the start and after each step."""
        return jnp.where(template == FREE, noisy, template)

    def step(self, net: Net, noisy: Noisy, step: Step) -> Noisy:
        raise NotImplementedError

    def finish(self, net: Net, noisy: Noisy, step: Step) -> Tokens:
        return self.step(net, noisy, step._replace(next_alpha=jnp.ones_like(step.alpha)))

    def likeliest(self, net: Net, noisy: Noisy, step: Step) -> Tokens:
        """The model's best guess at each free position."""
        hidden = self.denoise(net, noisy, step.alpha)
        return vocab.map_logits(vocab.argmax, net.head, hidden, step.free)

    def decided(self, net: Net, noisy: Noisy) -> Tokens | int:
        """The tokens that no later step will change, and FREE elsewhere."""
        return FREE

    def guess(self, net: Net, noisy: Noisy, step: Step) -> tuple[Tokens, Float[Array, "b l"]]:
        """For trajectories: the likeliest token at each free position, and its probability."""
        hidden = self.denoise(net, noisy, step.alpha)
        return vocab.map_logits(vocab.argmax_with_prob, net.head, hidden, step.free)

    def draw(self, net: Net, hidden: Vectors, active: Mask, keys: Keys, step: Step) -> Tokens:
        """A token from the model's prediction at each active position."""
        keys = randomness.position_keys(keys, active.shape[1])
        return vocab.map_logits(vocab.pick, net.head, hidden, active, keys, shared=(step.decoding,))


def noise_level(share: Alpha) -> Alpha:
    """The network's time input, -log(share). It stays finite where a schedule reaches 0."""
    return -jnp.log(jnp.maximum(share, 1e-6))


def with_mask_row(vocabulary: Vocabulary) -> Wiring:
    """A table whose last row is a mask token, never predicted. An unused id can serve."""
    mask_id = vocabulary.size - vocabulary.last_is_spare
    return Wiring(rows=mask_id + 1, outputs=mask_id)
