"""FLM (arXiv 2602.16813): a Gaussian flow on one-hot vectors.

The network sees a noisy one-hot vector z only through z @ table, and every update is linear in z.
So the state kept here is that product, which is d wide whatever the vocabulary.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sflm_jax import randomness, schedules, vocab
from sflm_jax.methods.base import Alpha, Mask, Method, Scoring, Step, Tokens, Vectors
from sflm_jax.nets import Net, Network, Wiring
from sflm_jax.nets.attention import soft_cap
from sflm_jax.options.ranges import PositiveFloat
from sflm_jax.randomness import Keys
from sflm_jax.tokens import FREE, Vocabulary


@functools.cache
def time_warp(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Rising tables (t, alpha): t is the chance that argmax z is the token, rescaled to [0, 1]."""
    from scipy.special import log_ndtr  # Slow to import.

    alpha = np.linspace(0, 1, 10_000)
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    lead = alpha / np.maximum(1 - alpha, 1e-12)
    wins = np.exp((size - 1) * log_ndtr(np.sqrt(2) * nodes + lead[:, None])) @ weights
    t = np.clip((size * wins / np.sqrt(np.pi) - 1) / (size - 1), 0, 1)
    t[0], t[-1] = 0, 1
    t, first = np.unique(np.maximum.accumulate(t).astype(np.float32), return_index=True)
    return t, np.append(alpha[first[:-1]], 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FLM(Method):
    likelihood = "bound"

    attention_cap: PositiveFloat | None = None  # The FLM paper uses 50.
    logit_cap: PositiveFloat | None = None  # The FLM paper uses 30.
    dense_noise: bool = False  # Draws a number for every id, as published; see `project_noise`.

    def wiring(self, vocabulary: Vocabulary) -> Wiring:
        return Wiring(rows=vocabulary.size, attention_cap=self.attention_cap)

    def noisy_shape(self, network: Network) -> tuple[int, ...]:
        return (network.vocabulary.size,)

    def encode(self, net: Net, noisy: Float[Array, "b l v"], alpha: Alpha) -> Vectors:
        return noisy @ net.table

    def denoise(self, net: Net, noisy: Vectors, alpha: Alpha) -> Vectors:
        times, alphas = time_warp(net.vocabulary.size)
        return net(noisy, jnp.interp(alpha, alphas, times))

    def alpha(self, network: Network, table: schedules.Table | None, t: Array) -> Array:
        t = self.named_schedule(t) if self.named_schedule else t
        return jnp.interp(t, *time_warp(network.vocabulary.size))

    def training_time(self, quantile: Array) -> Array:
        return quantile

    def sampling_times(self, steps: int, length: int) -> Float[Array, " calls+1"]:
        return jnp.linspace(0, 1, steps + 1)

    def corrupt(self, net: Net, keys: Keys, tokens: Tokens, mask: Mask, alpha: Alpha) -> Vectors:
        """((1 - alpha) n + alpha onehot(x)) @ table."""
        noise = vocab.project_noise(keys, net.table, tokens.shape[1], dense=self.dense_noise)
        signal = jnp.where(mask, alpha[:, None], 1)[..., None]
        return (1 - signal) * noise + signal * net.table[tokens]

    def loss(
        self, net: Net, noisy: Vectors, tokens: Tokens, mask: Mask, alpha: Alpha
    ) -> vocab.Loss:
        def capped(logits: Array, targets: Array) -> Array:
            return vocab.cross_entropy(soft_cap(logits, self.logit_cap), targets)

        fn = capped if self.logit_cap else vocab.cross_entropy
        return vocab.sum_losses(fn, net.head, self.denoise(net, noisy, alpha), mask, tokens)

    def nll_bound(self, net: Net, batch: Scoring) -> Float[Array, "b l"]:
        """The Gaussian diffusion's bound: the integral of r |onehot(x) - p|^2 over the ratio
        r = alpha / (1 - alpha) of signal to noise, plus the cross-entropy where it ends."""
        end = np.interp(0.999, *time_warp(net.vocabulary.size))
        ratio, at_end, weight = batch.level(float(end / (1 - end)))

        def term(logits: Array, clean: Array, ratio: Array, at_end: Array) -> Array:
            log_p = jax.nn.log_softmax(soft_cap(logits, self.logit_cap))
            own = jnp.take_along_axis(log_p, clean[:, None], -1)[:, 0]
            return jnp.where(
                at_end, -own, ratio * (1 - 2 * jnp.exp(own) + jnp.exp(2 * log_p).sum(-1))
            )

        alpha = ratio / (1 + ratio)
        signal = jnp.where(batch.given, 1, batch.scored * alpha[:, None])[..., None]
        noise = vocab.project_noise(batch.keys, net.table, batch.tokens.shape[1])
        spread = jnp.where(batch.given, 0, 1 - alpha[:, None])[..., None]
        hidden = self.denoise(net, spread * noise + signal * net.table[batch.tokens], alpha)
        rows = (jnp.broadcast_to(x[:, None], batch.tokens.shape) for x in (ratio, at_end))
        weights = batch.scored * weight[:, None]
        return vocab.sum_losses(term, net.head, hidden, weights, batch.tokens, *rows).by_position

    def start(self, net: Net, step: Step) -> Vectors:
        return vocab.project_noise(step.keys, net.table, step.template.shape[1])

    def clamp(self, net: Net, noisy: Vectors, template: Tokens) -> Vectors:
        return jnp.where(template[..., None] == FREE, noisy, net.table[template])

    def step(self, net: Net, noisy: Vectors, step: Step) -> Vectors:
        """z <- z + (p - z) (alpha' - alpha) / (1 - alpha)."""

        def mean(decoding: vocab.Decoding, table: Array, logits: Array, keys: Array) -> Array:
            if self.logit_cap:  # The cap follows the temperature, and spares impossible ids.
                capped = soft_cap(logits, self.logit_cap * decoding.temperature)
                logits = jnp.where(logits > vocab.IMPOSSIBLE / 2, capped, logits)
            return vocab.mean_embedding(decoding, table, logits, keys)

        hidden = self.hidden_states(net, noisy, step)
        keys = randomness.position_keys(step.keys, noisy.shape[1])
        shared = (step.decoding, vocab.aligned_table(net.table, net.head))
        target = vocab.map_logits(mean, net.head, hidden, step.free, keys, shared=shared)
        size = (step.next_alpha - step.alpha) / (1 - step.alpha + 1e-5)
        return noisy + size[:, None, None] * (target - noisy)

    def finish(self, net: Net, noisy: Vectors, step: Step) -> Tokens:
        return self.likeliest(net, noisy, step)
