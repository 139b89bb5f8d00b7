"""Duo: uniform-state diffusion. Tokens are replaced by random ones, and may change at any step."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from sflm_jax import randomness, vocab
from sflm_jax.methods.base import Alpha, Mask, Method, Scoring, Step, Tokens, Vectors, noise_level
from sflm_jax.nets import Net
from sflm_jax.randomness import Keys
from sflm_jax.tokens import FREE


def evidence_bound(
    logits: Float[Array, "n v"],
    clean: Int[Array, " n"],
    noisy: Int[Array, " n"],
    alpha: Float[Array, " n"],
    slope: Float[Array, " n"],
) -> Float[Array, " n"]:
    """alpha' / (K alpha) [K / b_i - K / a_i + sum_j (a_j / a_i) ln(b_i a_j / (b_j a_i))].

    i is the noisy id, a = K alpha onehot(clean) + 1 - alpha and b = K alpha p + 1 - alpha. Both
    are divided by 1 - alpha here, so that log1p keeps the digits that float32 would lose.
    """
    size, same = logits.shape[-1], clean == noisy
    alpha, noise = jnp.maximum(alpha, 1e-6), jnp.maximum(1 - alpha, 1e-6)
    odds = size * alpha / noise
    log_total = jax.nn.logsumexp(logits, -1, keepdims=True)
    p_noisy, p_clean = jnp.exp(
        jnp.take_along_axis(logits, jnp.stack([noisy, clean], -1), -1) - log_total
    ).T
    log_b_noisy, log_b_clean = jnp.log1p(odds * p_noisy), jnp.log1p(odds * p_clean)
    log_peak = jnp.log1p(odds)

    spread = size * log_b_noisy - jnp.log1p(odds[:, None] * jnp.exp(logits - log_total)).sum(-1)
    log_ratios = jnp.where(
        same,
        (spread - (size - 1) * log_peak) / (1 + odds),
        spread + odds * (log_b_noisy - log_b_clean + log_peak) + log_peak,
    )
    reciprocals = (
        size * odds * (same - p_noisy) / (noise * (1 + odds * p_noisy) * (1 + odds * same))
    )
    return slope / (size * alpha) * (reciprocals + log_ratios)


def _predict(
    decoding: vocab.Decoding,
    logits: Float[Array, "n v"],
    current: Int[Array, " n"],
    keys: Key[Array, " n"],
) -> tuple[Float[Array, " n"], Int[Array, " n"]]:
    return jnp.exp(decoding.log_probability(logits, current)), vocab.pick(decoding, logits, keys)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Duo(Method):
    has_velocity = False
    likelihood = "bound"
    perplexity_key = "perplexity_bound"

    # Noise is made of ordinary tokens, so the model cannot find an unmarked prompt if it moves.
    # In the state, a marked token's id is raised by the size of the vocabulary.
    mark_prompt: bool = False

    def denoise(self, net: Net, noisy: Tokens, alpha: Alpha) -> Vectors:
        size, width = net.table.shape
        mark = (noisy >= size)[..., None] * (-1) ** jnp.arange(width) / width**0.5
        return net(net.table[noisy % size] + mark, noise_level(alpha))

    def clamp(self, net: Net, noisy: Tokens, template: Tokens) -> Tokens:
        return jnp.where(template == FREE, noisy, template + self.mark_prompt * len(net.table))

    def corrupt(self, net: Net, keys: Keys, tokens: Tokens, mask: Mask, alpha: Alpha) -> Tokens:
        where_keys, token_keys = randomness.split(keys)
        redraw = randomness.uniform(where_keys, tokens.shape[1]) < 1 - alpha[:, None]
        noisy = jnp.where(redraw, self._random_tokens(net, token_keys, tokens), tokens)
        return self.clamp(net, noisy, jnp.where(mask, FREE, tokens))

    def loss(self, net: Net, noisy: Tokens, tokens: Tokens, mask: Mask, alpha: Alpha) -> vocab.Loss:
        hidden = self.denoise(net, noisy, alpha)
        levels = (jnp.broadcast_to(x[:, None], mask.shape) for x in (alpha, self.slope(net, alpha)))
        ids = noisy % len(net.table)
        return vocab.sum_losses(evidence_bound, net.head, hidden, mask, tokens, ids, *levels)

    def nll_bound(self, net: Net, batch: Scoring) -> Float[Array, "b l"]:
        """The training bound over all alpha, as 1 - u^2: the rare errors near 1 weigh the most."""
        where_keys, token_keys = randomness.split(batch.keys)
        u = jnp.broadcast_to(jnp.maximum(batch.quantile, 1e-3)[:, None], batch.tokens.shape)
        kept = batch.scored & (randomness.uniform(where_keys, u.shape[1]) >= u**2)
        ids = jnp.where(kept, batch.tokens, self._random_tokens(net, token_keys, batch.tokens))
        noisy = self.clamp(net, ids, jnp.where(batch.given, batch.tokens, FREE))
        hidden = self.denoise(net, noisy, 1 - u[:, 0] ** 2)
        rows = (batch.tokens, ids, 1 - u**2, 2 * u)
        return vocab.sum_losses(evidence_bound, net.head, hidden, batch.scored, *rows).by_position

    def start(self, net: Net, step: Step) -> Tokens:
        return self._random_tokens(net, step.keys, step.template)

    def step(self, net: Net, noisy: Tokens, step: Step) -> Tokens:
        """Each position takes a random token, takes a draw from the model, or stays."""
        action_keys, random_keys, draw_keys = randomness.split(step.keys, 3)
        alpha, next_alpha = step.alpha[:, None], step.next_alpha[:, None]
        to_random, to_drawn = (1 - alpha / next_alpha) * (1 - next_alpha), next_alpha - alpha
        action = randomness.uniform(action_keys, noisy.shape[1])
        # The normaliser is at least 1 - alpha, so most positions stay whatever the model says.
        may_change = step.free & (action * (1 - alpha) < to_random + to_drawn)

        hidden = self.hidden_states(net, noisy, step)
        keys = randomness.position_keys(draw_keys, noisy.shape[1])
        p_current, drawn = vocab.map_logits(
            _predict, net.head, hidden, may_change, noisy, keys, shared=(step.decoding,)
        )
        action *= net.vocabulary.size * alpha * p_current + 1 - alpha
        changed = jnp.where(action < to_random, self._random_tokens(net, random_keys, noisy), drawn)
        return jnp.where(may_change & (action < to_random + to_drawn), changed, noisy)

    def _random_tokens(self, net: Net, keys: Keys, like: Tokens) -> Tokens:
        return randomness.each(jax.random.randint, keys, like.shape[1:], 0, net.vocabulary.size)
