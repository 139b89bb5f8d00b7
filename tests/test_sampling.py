"""With the exact posterior in place of the network, a sampler must give back the distribution."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_frequencies

from sflm_jax import sphere, vocab
from sflm_jax.methods import duo, flm, mdlm, sflm
from sflm_jax.methods.base import Step
from sflm_jax.nets import Net, Wiring
from sflm_jax.samplers import SAMPLERS, Sampler, Sphere, integrate
from sflm_jax.tokens import FREE, Vocabulary

# Two positions that depend on each other strongly: no product of marginals comes near it.
JOINT = np.array([[0.35, 0.02, 0.03], [0.01, 0.04, 0.25], [0.05, 0.25, 0.0]])
WIDTH, COUNT = 8, 4000


@dataclasses.dataclass(frozen=True)
class Frame:
    vocabulary = Vocabulary(size=3, bos=0)
    settings = types.SimpleNamespace(width=WIDTH)
    wiring = Wiring(rows=3)


def posterior(log_likelihood, *, own=True):
    """log p(x_i | both positions) from log p(noisy_i | x_i) of shape [b, 2, 3]."""
    first, second = log_likelihood[:, 0, :, None], log_likelihood[:, 1, None, :]
    prior = np.log(JOINT + 1e-30)
    rows = jax.nn.logsumexp(prior + second + own * first, 2)
    columns = jax.nn.logsumexp(prior + first + own * second, 1)
    return jnp.stack([rows, columns], 1)


class ExactSphere(sflm.SFLM):
    def denoise(self, net, noisy, alpha):
        # The path shrinks the angle to the token by 1 - alpha, which fixes the density.
        angle = jnp.arccos(jnp.clip(noisy.z @ net.table.T, -1 + 1e-7, 1 - 1e-7))
        start = angle / (1 - alpha[:, None, None])
        density = (WIDTH - 2) * jnp.log(jnp.abs(jnp.sin(start) / jnp.sin(angle)) + 1e-9)
        return posterior(jnp.where(start < np.pi, density, -200 * angle - 100))


class ExactMasked(mdlm.MDLM):
    def denoise(self, net, noisy, alpha):
        return posterior(
            jnp.where((noisy[..., None] == jnp.arange(3)) | (noisy[..., None] == 3), 0.0, -1e3)
        )


class ExactUniform(duo.Duo):
    def denoise(self, net, noisy, alpha):
        # Duo's step multiplies in the position's own evidence, so its optimum leaves that out.
        alpha = alpha[:, None, None]
        return posterior(jnp.log(alpha * jax.nn.one_hot(noisy, 3) + (1 - alpha) / 3), own=False)


class ExactGaussian(flm.FLM):
    def denoise(self, net, noisy, alpha):
        return posterior(noisy * (alpha / (1 - alpha) ** 2)[:, None, None])


UNIT = sphere.uniform(jax.random.key(0), (3, WIDTH))
SPHERE = ExactSphere(truncation=None)

# For thousands of samples and hundreds of steps, optimising saves more time than it takes.
integrate_quickly = jax.jit(
    integrate, static_argnums=(1, 5), compiler_options={"xla_backend_optimization_level": 1}
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "table", "velocity"),
    [
        (SPHERE, UNIT, "exact"),
        (SPHERE, UNIT, "stochastic"),
        (ExactMasked(), jnp.eye(4), "exact"),
        (ExactUniform(), jnp.eye(3), "exact"),
        (ExactGaussian(), jnp.eye(3), "exact"),
    ],
)
def test_the_sampler_reproduces_a_known_distribution(method, table, velocity):
    net = Net(Frame(), {}, table, vocab.Head(jnp.eye(3), jnp.zeros(3)), None)
    keys, decoding = jax.random.split(jax.random.key(1), COUNT), vocab.Decoding(velocity=velocity)
    sampler, template = SAMPLERS[method.sampler](), jnp.full((COUNT, 2), FREE)
    tokens = integrate_quickly(sampler, method, net, template, keys, 256, decoding).tokens
    counts = np.bincount(3 * tokens[:, 0] + tokens[:, 1], minlength=9)
    assert_frequencies(counts, 0.995 * JOINT.ravel() + 0.005 / 9, 4)  # Euler steps blur a little.


def test_a_given_last_position_yields_the_conditional_distribution():
    net = Net(Frame(), {}, jnp.eye(4), vocab.Head(jnp.eye(3), jnp.zeros(3)), None)
    keys, template = (
        jax.random.split(jax.random.key(1), COUNT),
        jnp.tile(jnp.array([FREE, 1]), (COUNT, 1)),
    )
    tokens = integrate(Sampler(), ExactMasked(), net, template, keys, 4).tokens
    assert_frequencies(np.bincount(tokens[:, 0], minlength=3), JOINT[:, 1] / JOINT[:, 1].sum())


@functools.cache
def sample_sphere(steps, count=COUNT, **options):
    net = Net(Frame(), {}, UNIT, vocab.Head(jnp.eye(3), jnp.zeros(3)), None)
    keys, decoding = (
        jax.random.split(jax.random.key(1), count),
        vocab.Decoding(velocity="stochastic"),
    )
    template = jnp.full((count, 2), FREE)
    return integrate_quickly(Sphere(**options), SPHERE, net, template, keys, steps, decoding)


@pytest.mark.slow
def test_full_renoising_keeps_the_distribution():
    tokens = sample_sphere(256, renoise=1.0).tokens
    counts = np.bincount(3 * tokens[:, 0] + tokens[:, 1], minlength=9)
    assert_frequencies(counts, 0.995 * JOINT.ravel() + 0.005 / 9, 4)


class OneToken(sflm.SFLM):
    """With a vocabulary of one token, the velocity points at it whatever the hidden state."""

    def denoise(self, net, noisy, alpha):
        return noisy.z


@pytest.mark.slow
@pytest.mark.parametrize("share", [1e-6, 0.3, 1.0])
def test_renoising_reaches_the_next_level_with_that_share_of_new_noise(share):
    table = sphere.uniform(jax.random.key(0), (1, 2048))
    noise = sphere.uniform(jax.random.key(1), (1, 64, 2048))
    z, template = sphere.slerp(noise, table, 0.2), jnp.full((1, 64), FREE)
    levels = jnp.array([0.2]), jnp.array([0.3])
    step = Step(template, jax.random.key(2)[None], vocab.Decoding(), *levels, 1)
    net = Net(Frame(), {}, table, vocab.Head(jnp.zeros((2048, 1)), jnp.zeros(1)), None)
    method = OneToken()
    after = Sphere(renoise=share).step(method, net, method.encode(net, z, step.alpha), step).z
    np.testing.assert_allclose(np.linalg.norm(after, axis=-1), 1, atol=1e-5)
    assert (after * table).sum(-1).mean() == pytest.approx(np.sin(0.15 * np.pi), abs=0.01)
    old_noise = (after * noise).sum(-1).mean() / np.cos(0.15 * np.pi)
    assert old_noise == pytest.approx(np.sqrt(1 - share), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"commit": 0.999}, {"settle": 0.999}])
def test_stopping_early_saves_passes_and_keeps_the_samples(options):
    whole, early = sample_sphere(256), sample_sphere(256, **options)
    assert (whole.passes == 256).all() and 20 < early.passes.mean() < 200
    assert (early.tokens == whole.tokens).mean() > 0.99
