"""The carried mean, and the recipe that turns it on."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_trees_close, reference

from sflm_jax import UserError, sphere, vocab
from sflm_jax.commands import config
from sflm_jax.commands.jobs import Job
from sflm_jax.methods.base import Step
from sflm_jax.nets import Net
from sflm_jax.samplers import Sphere, integrate
from sflm_jax.tokens import FREE

KEYS = jax.random.split(jax.random.key(0), 200)


def carrying(rate, scale=0.3):
    lm, theirs = reference("sflm_dit")
    method = dataclasses.replace(lm.method, self_conditioning=rate)
    network = lm.net.network.clone(wiring=method.wiring(lm.net.vocabulary))
    kernel = scale * jax.random.normal(KEYS[0], (64, 32))
    return method, Net.bind(network, lm.net.params | {"carry": {"kernel": kernel}}), theirs


def dense_mean(method, net, z, alpha):
    return jax.nn.softmax(method.logits(net, z, alpha)) @ sphere.normalize(net.table)


def test_at_zero_it_is_the_papers_network():
    method, net, theirs = carrying(0.5, scale=0)
    logits = jax.jit(method.logits)(net, theirs["noisy"], jnp.float32(theirs["alpha"]))
    assert_trees_close(logits, theirs["logits_ema"], 1e-4)


def test_that_share_of_examples_gets_the_first_passs_mean_with_no_gradient():
    method, net, _ = carrying(0.3)
    batch = jnp.full((200, 24), 5), jnp.tile(jnp.arange(24) >= 4, (200, 1)), jnp.full(200, 0.1)

    def carried(params):
        noisy = method.corrupt(Net.bind(net.network, params), KEYS, *batch)
        return noisy.carry.sum(), (noisy, dense_mean(method, net, noisy.z, batch[2]))

    grads, (noisy, mean) = jax.jit(jax.grad(carried, has_aux=True))(net.params)
    used = np.asarray(noisy.carry.any((1, 2)))
    assert used.mean() == pytest.approx(0.3, abs=0.1) and not noisy.carry[:, :4].any()
    assert_trees_close(noisy.carry[used, 4:], mean[used, 4:], 1e-5)
    assert not any(x.any() for x in jax.tree.leaves(grads))


@pytest.mark.slow
def test_the_best_recipes_sampler_runs_in_bfloat16_as_in_float32():
    method, net, _ = carrying(0.5)
    settings = dataclasses.replace(net.network.settings, precision="bfloat16")
    coarse = Net.bind(net.network.clone(settings=settings), net.params)
    sampler, template = Sphere(renoise=1.0, settle=0.99), jnp.full((200, 24), FREE)
    exact, rounded = (
        integrate(sampler, method, n, template, KEYS, 2).tokens for n in (net, coarse)
    )
    assert (exact == rounded).mean() > 0.9


def test_a_sampling_step_hands_its_mean_to_the_next():
    method, net, theirs = carrying(0.5)
    z, alpha = jnp.float32(theirs["noisy"]), jnp.full(4, 0.1)
    step = Step(jnp.full((4, 24), FREE), KEYS[:4], vocab.Decoding(), alpha, alpha, 2)
    advance = jax.jit(lambda noisy: method.step(method.for_sampling(net), noisy, step))
    first = advance(method.encode(net, z, alpha))
    assert_trees_close(
        first.carry, jax.jit(dense_mean, static_argnums=0)(method, net, z, alpha), 1e-5
    )
    assert np.abs(advance(first).carry - first.carry).max() > 1e-3


@pytest.mark.parametrize("name", ["sudoku", "tinygsm", "owt"])
def test_the_papers_configs_stay_the_papers_until_one_flag(name):
    paper = Job(config=name).settings()
    assert paper.values == Job(config=name, overrides={"recipe": "paper"}).settings().values
    best = Job(config=name, overrides={"sample.commit": 0.9, "recipe": "best"}).settings()
    assert (best.optimizer.name, best.sample.sampler.commit) == ("muon", 0.9)
    assert best.method.posterior_input if name == "owt" else best.method.self_conditioning > 0
    assert best.task == paper.task
    with pytest.raises(UserError, match="no recipe 'bset'"):
        config.resolve({"recipe": "bset"})
