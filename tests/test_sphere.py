import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sflm_jax import sphere


def on_circle(angle):
    return jnp.array([np.cos(angle), np.sin(angle), 0.0])


@pytest.mark.parametrize("angle", [1e-4, 1e-2, 1.0, 3.0])
@pytest.mark.parametrize("alpha", [0.0, 0.25, 0.9, 1.0])
def test_slerp_covers_that_share_of_the_angle(angle, alpha):
    z = sphere.slerp(on_circle(0), on_circle(angle), alpha)
    np.testing.assert_allclose(z, on_circle(alpha * angle), rtol=2e-5, atol=1e-6 * angle)


@pytest.mark.parametrize("angle", [1e-4, 1.0, 3.0])
def test_log_map_is_as_long_as_the_arc_and_exp_map_undoes_it(angle):
    v = sphere.log_map(on_circle(0), on_circle(angle))
    np.testing.assert_allclose(v, [0, angle, 0], rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(sphere.exp_map(on_circle(0), v), on_circle(angle), atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("gap", [0, 1e-7, 1e-4])
def test_values_and_gradients_are_finite_at_equal_and_opposite_points(dtype, sign, gap):
    x, other = sphere.uniform(jax.random.key(0), (2, 64, 16))
    y = sphere.normalize(sign * x + gap * other).astype(dtype)
    x = x.astype(dtype)

    def everything(x, y, alpha):
        return sphere.slerp(x, y, alpha) + sphere.log_map(x, y) + sphere.exp_map(x, x - sign * y)

    value, pullback = jax.vjp(everything, x, y, jnp.float32(0.3))
    assert all(np.isfinite(np.float32(a)).all() for a in (value, *pullback(jnp.ones_like(value))))


def test_equal_points_stay_put_and_have_the_gradient_of_a_straight_line():
    x = on_circle(0)
    np.testing.assert_array_equal(sphere.log_map(x, x), 0)
    np.testing.assert_array_equal(sphere.exp_map(x, 0 * x), x)
    np.testing.assert_allclose(jax.jacobian(sphere.slerp, 1)(x, x, 0.3)[1, 1], 0.3, rtol=1e-6)


def test_bfloat16_points_are_rotated_in_float32():
    x, y = sphere.uniform(jax.random.key(1), (2, 8, 768)).astype(jnp.bfloat16)
    z = sphere.slerp(x, y, 1e-3)
    moved = np.linalg.norm(z - np.float32(x), axis=-1)
    angle = np.arccos(np.sum(np.float32(x) * np.float32(y), -1))
    np.testing.assert_allclose(moved, 1e-3 * angle, rtol=5e-3)


@pytest.mark.parametrize("shape", [(3,), (3, 3), (3, 1, 1)])
def test_alpha_follows_the_leading_axes(shape):
    x, y = sphere.uniform(jax.random.key(2), (2, 3, 3, 3))
    alpha = np.array([0.0, 1.0, 0.0])
    alpha = np.broadcast_to(alpha.reshape(3, *[1] * (len(shape) - 1)), shape)
    np.testing.assert_allclose(sphere.slerp(x, y, alpha), np.stack([x[0], y[1], x[2]]), atol=1e-6)


def test_the_polynomial_stretch_is_the_angle_over_its_sine():
    cosine = np.linspace(-0.999, 0.99999, 10_001).astype(np.float32)
    angle = np.arccos(np.float64(cosine))
    np.testing.assert_allclose(sphere.stretch(cosine), angle / np.sin(angle), rtol=2e-6)
    assert np.isfinite(sphere.stretch(jnp.array([-1.0001, -1, 1, 1.0001]))).all()


def test_uniform_points_on_the_2_sphere_have_uniform_heights():
    heights = np.sort(sphere.uniform(jax.random.key(3), (20_000, 3))[:, 2])
    np.testing.assert_allclose(heights, np.linspace(-1, 1, 20_000), atol=0.03)
