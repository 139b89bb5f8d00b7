import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import PchipInterpolator
from support import REFERENCE

from sflm_jax import schedules

BASE = schedules.Rescaled(high=0.093)


def filled(schedule, alphas, losses):
    shape = schedule.alphas.shape
    alphas, losses = (jnp.reshape(jnp.float32(x), shape) for x in (alphas, losses))
    return dataclasses.replace(schedule, alphas=alphas, losses=losses, filled=jnp.ones(shape, bool))


def fresh(**options):
    return schedules.Adaptive.create(
        BASE, **{"batch_size": 32, "every": 50, "warmup": 1000} | options
    )


@pytest.mark.parametrize(
    ("size", "width", "delta", "published"),
    [
        (12, 512, 0.1, 0.0927),
        (49_153, 768, 0.1, 0.1214),
        (49_153, 768, 0.01, 0.1313),
        (50_258, 16, 0.1, 1),
    ],
)
def test_the_truncation_bound_has_the_published_values(size, width, delta, published):
    assert schedules.truncation_bound(size, width, delta) == pytest.approx(published, abs=5e-5)


def test_refits_give_the_authors_tables_for_the_same_base_times():
    # Their buffer holds times that they read as base times, so these are the alphas they mean.
    theirs, schedule = np.load(REFERENCE / "adaptive.npz"), fresh()
    t = jnp.float32(1 - theirs["query_t"])
    np.testing.assert_allclose(BASE(t), theirs["base/alpha"], atol=1e-6)
    for n in (1, 2, 3):
        schedule = filled(
            schedule, BASE(1 - theirs[f"refit{n}/t"]), theirs[f"refit{n}/loss"]
        ).refit()
        np.testing.assert_allclose(schedule.table[::-1], theirs[f"refit{n}/table"], atol=1e-5)
        alpha = schedules.interpolate(schedule.table, t)
        np.testing.assert_allclose(alpha, theirs[f"refit{n}/alpha"], atol=1e-5)


def test_interpolation_is_scipys_monotone_cubic():
    rng = np.random.default_rng(0)
    table = np.cumsum(rng.exponential(size=20) ** 3 * (rng.random(20) < 0.8))
    t = np.linspace(0, 1, 501)
    expected = PchipInterpolator(np.linspace(0, 1, 20), table)(t)
    np.testing.assert_allclose(
        schedules.interpolate(jnp.array(table), jnp.array(t)), expected, rtol=1e-5
    )


@pytest.mark.slow
def test_repeated_refits_settle_where_the_loss_falls_evenly_in_time():
    def loss(alpha):
        return 1 / (1 + np.exp((alpha - 0.03) / 0.004))

    rng, schedule = np.random.default_rng(0), fresh()
    for _ in range(40):
        alphas = np.asarray(schedules.interpolate(schedule.table, 0.999 * rng.random(1600)))
        schedule = filled(schedule, alphas, loss(alphas) + 0.01 * rng.normal(size=1600)).refit()
    t = np.linspace(0.1, 0.9, 9)
    # The base schedule is off by 0.5. Noise in the flat tail keeps up to a tenth of the time there.
    np.testing.assert_allclose(loss(schedules.interpolate(schedule.table, t)), 1 - t, atol=0.1)


def test_refits_come_every_50_steps_once_the_buffer_has_filled_after_the_warm_up():
    assert [step for step in range(1200) if fresh().is_due(step)] == [1050, 1100, 1150]


def test_an_empty_buffer_changes_nothing():
    np.testing.assert_array_equal(fresh().refit().table, BASE(schedules.GRID))


def test_the_cosine_schedule_is_a_squared_sine():
    alpha = schedules.Rescaled(low=0, shape=schedules.Cosine())(jnp.array([0, 1 / 3, 0.5, 1]))
    np.testing.assert_allclose(alpha, [0, 0.25, 0.5, 1], atol=1e-6)
