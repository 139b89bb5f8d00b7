"""Against the outputs of the authors' code, at the tolerances of reference/README.md."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_frequencies, assert_trees_close, reference

from sflm_jax import vocab
from sflm_jax.methods import Step, candi, flm
from sflm_jax.nets import Net
from sflm_jax.samplers import Sampler, integrate
from sflm_jax.storage.authors import convert_params
from sflm_jax.tokens import FREE
from sflm_jax.training.optimizer import OptimizerSettings, make_optimizer
from sflm_jax.training.step import Trainer

SPHERES = ["sflm_dit", "sflm_arch", "sflm_inverted"]
ALL = [*SPHERES, "ar", "mdlm", "duo", "flm", "flm_caps", "candi"]
KEYS = jax.random.split(jax.random.key(0), 4)
MODES = {"exact": {}, "exact_T05": {"temperature": 0.5}, "top3": {"top_k": 3}, "top1": {"top_k": 1}}


def template(prompt):
    return np.pad(prompt, [(0, 0), (0, 24 - prompt.shape[1])], constant_values=FREE).astype(
        np.int32
    )


def as_params(theirs, prefix):
    arrays = {k.split("backbone.")[1]: v for k, v in theirs.items() if k.startswith(prefix)}
    return convert_params(arrays, heads=2)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("weights", ["ema", "raw"])
def test_logits(name, weights):
    lm, theirs = reference(name, weights == "ema")
    assert_trees_close(
        lm.logits(theirs["noisy"], theirs.get("alpha")), theirs[f"logits_{weights}"], 1e-4
    )


@pytest.mark.parametrize("name", ALL)
def test_loss(name):
    lm, theirs = reference(name, False)
    method, tokens, mask = lm.method, theirs["tokens"], theirs["loss_mask"] > 0
    alpha = jnp.float32(theirs.get("alpha", np.ones(4)))
    noisy = tokens if name == "ar" else method.encode(lm.net, jnp.asarray(theirs["noisy"]), alpha)
    loss = jax.jit(method.loss)(lm.net, noisy, tokens, mask, alpha)
    scored, length = np.asarray(method.scored(mask)), theirs["token_loss"].shape[1]
    assert_trees_close(
        loss.by_position[:, :length], theirs["token_loss"] * scored[:, :length], 1e-4
    )
    assert_trees_close(loss.total / scored.sum(), theirs["loss"], 1e-4)


@pytest.mark.parametrize("name", ALL[:3] + ALL[4:])
def test_signal_level_at_their_times(name):
    lm, theirs = reference(name)
    t = theirs["t"] if name in ("sflm_inverted", "flm", "flm_caps") else 1 - theirs["t"]
    assert_trees_close(
        lm.method.alpha(lm.net.network, lm.net.schedule_table, jnp.float32(t)),
        theirs["alpha"],
        1e-5,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", SPHERES[:2])
@pytest.mark.parametrize("form", [{}, {"remat": True}, {"unroll": True}], ids=str)
def test_gradients_through_the_slerp(name, form):
    lm, theirs = reference(name, False)
    batch = (theirs["tokens"], theirs["loss_mask"] > 0, jnp.float32(theirs["alpha"]))

    def loss(params):
        net = Net.bind(lm.net.network.clone(**form), params)
        noisy = lm.method.rotate(net, jnp.float32(theirs["noise"]), *batch)
        state = lm.method.encode(net, noisy, batch[2])
        return lm.method.loss(net, state, *batch).total / batch[1].sum(), noisy

    grads, noisy = jax.jit(jax.grad(loss, has_aux=True))(lm.net.params)
    assert_trees_close(noisy, theirs["noisy"], 1e-5)
    assert_trees_close(grads, as_params(theirs, "grad/"), 1e-4)


def test_one_optimiser_step_with_ema_and_renormalisation():
    lm, theirs = reference("sflm_arch", False)
    settings = OptimizerSettings(learning_rate=float(theirs["opt/lr"]), warmup_steps=0)
    trainer = Trainer(
        method=lm.method,
        network=lm.net.network,
        optimizer=make_optimizer(settings, lm.net.network, 1000),
        ema_decay=settings.ema_decay,
        batch_size=4,
    )
    state = dataclasses.replace(
        trainer.initial_state(0, lm.net.params),
        ema=reference("sflm_arch")[0].net.params,
        step=jnp.int32(theirs["opt/ema_num_updates"] - 1),
    )
    state = jax.jit(trainer.apply)(state, as_params(theirs, "grad/"))
    assert_trees_close(state.params, as_params(theirs, "opt/params/"), 1e-5)
    assert_trees_close(state.ema["head_kernel"].T, theirs["opt/ema/backbone.lm_head.weight"], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("name", "schedule"), [(n, "base") for n in SPHERES] + [(n, "learned") for n in SPHERES[:2]]
)
def test_sphere_trajectories(name, schedule, mode, monkeypatch):
    def recording(*arguments):
        paths.append(integrate(*arguments))
        return paths[-1]

    (lm, theirs), paths = reference(name), []
    monkeypatch.setattr("sflm_jax.samplers.integrate", recording)
    prompt, start = theirs["sample/prompt"], theirs["sample/start"]
    out = lm.generate(prompt, steps=8, initial=start, schedule=schedule, **MODES[mode])
    np.testing.assert_array_equal(out.tokens, theirs[f"sample/{schedule}/{mode}/tokens"])
    (path,) = paths
    np.testing.assert_allclose(
        path.state.z, theirs[f"sample/{schedule}/{mode}/before_last"], atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mdlm", "duo"])
@pytest.mark.parametrize("last", [False, True])
def test_discrete_steps_draw_from_their_posterior(name, last):
    lm, theirs = reference(name)
    repeats = 600
    xt, alpha, next_alpha = (
        np.repeat(theirs[f"step/{k}"], repeats, 0) for k in ("xt", "alpha_t", "alpha_s")
    )
    keys = jax.random.split(KEYS[0], len(xt))
    step = Step(
        np.full_like(xt, FREE),
        keys,
        vocab.Decoding(),
        jnp.float32(alpha),
        jnp.float32(next_alpha),
        8,
    )
    drawn = jax.jit(lm.method.finish if last else lm.method.step)(lm.net, xt, step)
    posterior = theirs["step/posterior_last" if last else "step/posterior"]
    counts = np.eye(posterior.shape[-1])[drawn].reshape(4, repeats, 24, -1).sum(1)
    assert_frequencies(counts, posterior)
    # Pooled over positions, the test is sharp enough to see a chance that is a few percent off.
    stayed = np.take_along_axis(posterior, theirs["step/xt"][..., None], -1)
    spread = np.sqrt(repeats * (stayed * np.abs(1 - stayed)).sum())
    assert abs((np.asarray(drawn) == xt).sum() - repeats * stayed.sum()) <= 4 * spread + 1


@pytest.mark.slow
def test_ar_greedy_tokens_with_the_cache():
    lm, theirs = reference("ar")
    out = lm.generate(theirs["step/prompt"], temperature=0)
    np.testing.assert_array_equal(out.tokens, theirs["step/tokens"])
    cache, hidden = lm.net.empty_cache(4, 24), []
    for position in range(23):
        last, cache = jax.jit(Net.extend)(
            lm.net, lm.net.table[out.tokens[:, position, None]], cache
        )
        hidden.append(last)
    log_p = jax.nn.log_softmax(lm.net.head(jnp.hstack(hidden[8:])))[..., :12]
    assert_trees_close(log_p, theirs["step/logprobs"][..., :12], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flm", "flm_caps"])
def test_flm_trajectory(name):
    lm, theirs = reference(name)
    rows, start = template(theirs["step/prompt"]), theirs["step/start"]
    path = integrate(Sampler(), lm.method, lm.net, rows, KEYS, 8, initial=start)
    assert_trees_close(path.state, theirs["step/before_last"] @ np.asarray(lm.net.table), 1e-4)
    np.testing.assert_array_equal(path.tokens, np.where(rows == FREE, theirs["step/tokens"], rows))
    warp = lm.method.alpha(lm.net.network, None, jnp.float32(theirs["table/t"]))
    assert_trees_close(warp, theirs["table/alpha"], 1e-4)


def test_flm_time_warp_at_a_full_vocabulary():
    alphas = np.interp([0, 0.1, 0.5, 0.9, 1], *flm.time_warp(50_258))
    np.testing.assert_allclose(alphas, [0, 0.743770, 0.808741, 0.847652, 1], atol=2e-6)


@pytest.mark.slow
def test_candi_step(monkeypatch):
    lm, theirs = reference("candi")
    index, revealed = int(theirs["step/index"]), theirs["step/reveal_mask"] > 0
    alphas = lm.method.alpha(lm.net.network, None, lm.method.sampling_times(8, 24))
    assert_trees_close(alphas, 1 - 0.999 * theirs["step/t"], 1e-5)
    assert_trees_close(candi.noise_scale(12, theirs["step/t"]), theirs["step/sigmas"], 1e-4)

    def their_draw(self, net, hidden, *_):
        log_p = jax.nn.log_softmax(net.head(hidden))[..., :12]
        assert_trees_close(log_p[~revealed], theirs["step/logprobs"][~revealed], 1e-4)
        return theirs["step/x0"]

    monkeypatch.setattr(candi.CANDI, "draw", their_draw)
    state = candi.Hybrid(theirs["step/xt"], revealed, jnp.float32(theirs["step/embedding"]), None)
    levels = (jnp.full(4, alphas[i]) for i in (index, index + 1))
    step = Step(template(theirs["step/prompt"]), KEYS, vocab.Decoding(), *levels, 8)
    assert_trees_close(
        lm.method.step(lm.net, state, step).gaussian, theirs["step/embedding_next"], 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sflm_dit", "sflm_arch"])
def test_bfloat16_logits_and_gradients_stay_close_to_float32(name):
    lm, theirs = reference(name, False)
    network = lm.net.network
    network = network.clone(settings=dataclasses.replace(network.settings, precision="bfloat16"))
    batch = (theirs["tokens"], theirs["loss_mask"] > 0, jnp.float32(theirs["alpha"]))

    def loss(params):
        net = Net.bind(network, params)
        noisy = lm.method.rotate(net, jnp.float32(theirs["noise"]), *batch)
        noisy = lm.method.encode(net, noisy, batch[2])
        return lm.method.loss(net, noisy, *batch).total / batch[1].sum()

    value, grads = jax.jit(jax.value_and_grad(loss))(lm.net.params)
    assert value == pytest.approx(theirs["loss"], rel=0.01)
    for ours, exact in zip(*map(jax.tree.leaves, (grads, as_params(theirs, "grad/"))), strict=True):
        assert np.linalg.norm(ours - exact) < 0.1 * np.linalg.norm(exact)
