"""Sizes, corruption and edge cases that the reference files do not show."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import reference

from sflm_jax import UserError, methods, samplers, schedules, sphere
from sflm_jax.commands import config
from sflm_jax.tokens import FREE, Vocabulary

FILES = ["sflm_dit", "ar", "mdlm", "duo", "flm", "candi"]
KEYS = jax.random.split(jax.random.key(0), 400)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "counts", "bound"),
    [
        (
            "sudoku",
            [28_559_116, 26_333_452, 25_208_333, 28_560_141, 28_559_116, 28_560_141],
            0.0927,
        ),
        (
            "tinygsm",
            [167_928_833, 163_020_545, 160_549_634, 167_930_370, 167_928_833, 167_930_370],
            0.1214,
        ),
        ("owt", [169_627_218, 164_718_930, 162_246_482, 169_627_218, 169_627_218], 0.1215),
    ],
)
def test_the_papers_configs_have_the_authors_sizes_and_truncation(task, counts, bound):
    values = config.read_config(task).all
    settings = config.resolve(values)
    codec = settings.task.codec()
    assert settings.method.base_schedule(settings.spec(codec).network).high == pytest.approx(
        bound, abs=5e-5
    )
    changes = [
        {},
        {"model.backbone": "sarch"},
        *({"method.name": n} for n in ["ar", "mdlm", "duo", "candi"]),
    ]
    sizes = [config.resolve(values, change).spec(codec).size() for change in changes]
    assert sizes[: len(counts)] == counts


def corrupted(name, alpha, method_options=None):
    lm, _ = reference(name)
    method = dataclasses.replace(lm.method, **method_options or {})
    tokens, mask = jnp.full((400, 24), 5), jnp.tile(jnp.arange(24) >= 4, (400, 1))
    return lm, jax.jit(method.corrupt)(lm.net, KEYS, tokens, mask, jnp.full(400, alpha))


@pytest.mark.parametrize(
    ("name", "kept"), [("mdlm", 0.3), ("duo", 0.3 + 0.7 / 12), ("candi", 0.3 + 0.7 / 13)]
)
def test_a_share_alpha_of_tokens_survives_and_all_of_the_prompt(name, kept):
    _, noisy = corrupted(name, 0.3)
    survived = noisy.revealed if name == "candi" else noisy == 5
    assert survived[:, :4].all()
    assert survived[:, 4:].mean() == pytest.approx(kept, abs=0.015)


def test_duo_can_tell_a_marked_prompt_from_the_same_tokens_as_noise():
    lm, noisy = corrupted("duo", 0.3, {"mark_prompt": True})
    plain = corrupted("duo", 0.3)[1]
    np.testing.assert_array_equal(noisy, plain + 12 * (np.arange(24) < 4))
    denoise = jax.jit(lambda ids: lm.method.denoise(lm.net, ids[:1], jnp.full(1, 0.3)))
    assert np.abs(denoise(noisy) - denoise(plain)).max() > 0.01


def test_gaussian_corruption_has_the_moments_of_a_noisy_one_hot_vector():
    lm, z = corrupted("flm", 0.3)
    _, hybrid = corrupted("candi", 0.3)
    unit = sphere.normalize(reference("candi")[0].net.table[:12])
    np.testing.assert_allclose(z[:, :4], np.broadcast_to(lm.net.table[5], (400, 4, 32)), atol=1e-6)
    for cloud, table, signal, scale in [
        (z, lm.net.table, 0.3, 0.7),
        (hybrid.gaussian, unit, 1, hybrid.scale[0]),
    ]:
        one_hot = np.asarray(cloud[:, 4:]).reshape(-1, 32) @ np.linalg.pinv(table)
        np.testing.assert_allclose(one_hot.mean(0), signal * np.eye(12)[5], atol=0.04)
        np.testing.assert_allclose(np.cov(one_hot.T), scale**2 * np.eye(12), atol=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_loss_and_gradients_are_finite_at_both_ends_and_with_nothing_to_predict(name):
    lm, theirs = reference(name)
    method, mask = lm.method, np.array([[True], [True], [False], [False]]).repeat(24, 1)
    alpha = method.alpha(lm.net.network, None, method.training_time(jnp.array([0.0, 1, 0, 1])))

    def loss(params):
        net = lm.net.bind(lm.net.network, params)
        noisy = method.corrupt(net, KEYS[:4], theirs["tokens"], mask, alpha)
        result = method.loss(net, noisy, theirs["tokens"], mask, alpha)
        return result.total, result.by_position

    (total, by_position), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(lm.net.params)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((total, grads)))
    np.testing.assert_array_equal(by_position[2:], 0)


SCHEDULES = {
    "cosine": lambda table, t: jnp.sin(jnp.pi / 2 * t) ** 2,
    "square": lambda table, t: t**2,
    "learned": schedules.interpolate,
}


def rescheduled(name, schedule):
    class Rescheduled(methods.METHODS[name]):
        def alpha(self, network, table, t):
            return SCHEDULES[schedule](table, t)

    return Rescheduled()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "schedule", "slope"),
    [
        ("mdlm", "learned", lambda alpha: 3 * alpha ** (2 / 3)),
        ("duo", "cosine", lambda alpha: np.pi * np.sqrt(alpha * (1 - alpha))),
        ("candi", "square", lambda alpha: 2 * np.sqrt(alpha)),
    ],
)
def test_a_bound_is_weighted_by_the_slope_of_its_own_schedule(name, schedule, slope):
    lm, method = reference(name)[0], rescheduled(name, schedule)
    tokens, mask, table = (
        jnp.full((16, 24), 5),
        jnp.ones((16, 24), bool),
        jnp.float32(schedules.GRID**3),
    )

    @jax.jit
    def both(net):
        keys, alpha = method.draw_alphas(net, KEYS[:16], np.arange(16), 16)
        loss = method.denoising_loss(net, keys, tokens, mask, alpha)
        noisy = method.corrupt(net, keys, tokens, mask, alpha)
        return loss.by_position, lm.method.loss(net, noisy, tokens, mask, alpha).by_position, alpha

    ours, linear, alpha = both(dataclasses.replace(lm.net, schedule_table=table))
    assert np.count_nonzero(linear) > 100
    np.testing.assert_allclose(ours, linear * slope(np.float64(alpha))[:, None] / 0.999, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mdlm", "candi"])
def test_sampling_reveals_a_share_alpha_under_another_schedule(name):
    net, method = reference(name)[0].net, rescheduled(name, "square")
    template = jnp.full((400, 24), FREE)
    path = samplers.integrate(samplers.Sampler(), method, net, template, KEYS, 4)
    assert (method.decided(net, path.state) != FREE).mean() == pytest.approx(0.75**2, abs=0.02)


def test_the_network_stays_finite_where_a_schedule_starts_at_zero():
    lm, theirs = reference("duo")
    loss = jax.jit(lm.method.loss)(
        lm.net, theirs["noisy"], theirs["tokens"], theirs["loss_mask"] > 0, jnp.zeros(4)
    )
    assert np.isfinite(loss.total)


@pytest.mark.parametrize("name", ["bos", "stop", "pad"])
def test_a_special_id_outside_the_vocabulary_is_refused(name):
    with pytest.raises(UserError, match=f"{name} id 12"):
        Vocabulary(**{"size": 12, "bos": 0, name: 12})
