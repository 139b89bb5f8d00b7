"""The tiled paths against the obvious dense formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax
from support import assert_frequencies, assert_trees_close

from sflm_jax import randomness, sphere, vocab
from sflm_jax.methods.duo import evidence_bound

B, L, D, V = 3, 7, 8, 1003
rng = np.random.default_rng(0)
KERNEL, BIAS, HIDDEN = (np.float32(rng.normal(size=s)) for s in [(D, V), V, (B, L, D)])
TARGETS, ACTIVE = rng.integers(V, size=(B, L)), rng.random((B, L)) < 0.7
LOGITS = np.float64(HIDDEN) @ KERNEL + BIAS
KEYS = jax.random.split(jax.random.key(0), (B, L))
TILES = [None, 4 * V, 1]  # One tile; tiles that do not divide the rows; a row at a time.


def dense_posterior(temperature=1.0, top_k=None, top_p=None):
    p = softmax(LOGITS / temperature, -1)
    order = np.argsort(-p, -1)
    ranked = np.take_along_axis(p, order, -1)
    keep = (np.cumsum(ranked, -1) - ranked <= (top_p or 2)) & (np.arange(V) < (top_k or V))
    np.put_along_axis(p, order, ranked * keep, -1)
    return p / p.sum(-1, keepdims=True)


@pytest.mark.parametrize("tile_size", TILES)
@pytest.mark.parametrize("share", [0, 1])
@pytest.mark.usefixtures("platform")
def test_tiled_cross_entropy_equals_the_dense_one_in_value_and_gradient(tile_size, share):
    weights = share * ACTIVE * np.float32(rng.random((B, L)))

    def tiled(kernel, bias, hidden):
        head = vocab.Head(kernel, bias, tile_size)
        loss = vocab.sum_losses(vocab.cross_entropy, head, hidden, weights, TARGETS)
        return 3 * loss.total, loss.by_position

    def dense(kernel, bias, hidden):
        losses = -weights * (jax.nn.log_softmax(hidden @ kernel + bias) * np.eye(V)[TARGETS]).sum(
            -1
        )
        return 3 * losses.sum(), losses

    arrays = (KERNEL, BIAS, HIDDEN)
    results = [jax.jit(jax.value_and_grad(f, (0, 1, 2), True))(*arrays) for f in (tiled, dense)]
    assert_trees_close(*results, 1e-4)
    assert_trees_close(jax.jit(tiled)(*arrays), results[1][0], 1e-4)


@pytest.mark.parametrize("platform", ["gpu"], indirect=True)
def test_bfloat16_logits_keep_the_loss_and_give_an_impossible_id_no_gradient(platform):
    bias, targets = np.append(BIAS[:-1], np.float32(vocab.IMPOSSIBLE)), TARGETS % (V - 1)

    def loss(kernel, dtype):
        head = vocab.Head(kernel.astype(dtype), bias, 4 * V)
        return vocab.sum_losses(vocab.cross_entropy, head, HIDDEN, ACTIVE, targets).total

    both = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    (rounded, slopes), (exact, true) = both(KERNEL, "bfloat16"), both(KERNEL, "float32")
    assert abs(rounded / exact - 1) < 0.01 and not slopes[:, -1].any()
    assert np.linalg.norm(slopes - true) < 0.03 * np.linalg.norm(true)


@pytest.mark.usefixtures("platform")
def test_another_loss_sees_the_real_ids_alone():
    def tiled(kernel):
        head = vocab.Head(kernel, BIAS, 4 * V)
        return vocab.sum_losses(lambda x: jnp.tanh(x).mean(-1), head, HIDDEN, ACTIVE).total

    def dense(kernel):
        return (ACTIVE * jnp.tanh(HIDDEN @ kernel + BIAS).mean(-1)).sum()

    assert_trees_close(*(jax.jit(jax.value_and_grad(f))(KERNEL) for f in (tiled, dense)), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tile_size", "platform"),
    [(None, "cpu"), (4 * V, "cpu"), (4 * V, "gpu")],
    indirect=["platform"],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 1},
        {"top_k": 5},
        {"top_k": 300},
        {"top_p": 0.8},
        {"top_p": 0.5, "top_k": 3},
    ],
    ids=str,
)
def test_tiled_velocity_and_mean_equal_the_sums_over_every_token(tile_size, platform, options):
    table, z = sphere.uniform(KEYS[0, 0], (V, D)), sphere.uniform(KEYS[0, 1], (B, L, D))
    head, shared = vocab.Head(KERNEL, BIAS, tile_size), (vocab.Decoding(**options), table)

    @jax.jit
    def both():
        return (
            vocab.map_logits(vocab.velocity, head, HIDDEN, ACTIVE, z, KEYS, shared=shared),
            vocab.map_logits(vocab.mean_embedding, head, HIDDEN, ACTIVE, KEYS, shared=shared),
        )

    p = dense_posterior(**options) * ACTIVE[..., None]
    cosine = np.float64(z) @ np.float64(table).T
    angle = np.arccos(cosine)[..., None]
    logs = (
        angle / np.sin(angle) * (np.asarray(table) - cosine[..., None] * np.asarray(z)[:, :, None])
    )
    assert_trees_close(both(), (np.einsum("blv,blvd->bld", p, logs), p @ np.asarray(table)), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("velocity", ["exact", "stochastic"])
@pytest.mark.usefixtures("platform")
def test_sharing_exponentials_changes_neither_results_nor_the_temperatures_gradient(velocity):
    table, z = sphere.uniform(KEYS[0, 0], (V, D)), sphere.uniform(KEYS[0, 1], (B, L, D))
    head = vocab.Head(KERNEL, BIAS, 4 * V)

    def apart(decoding, table, logits, *rows):
        v = vocab.velocity(decoding, table, logits, *rows)
        return v, vocab.posterior_mean(table, logits), vocab.argmax_with_prob(logits)

    @jax.jit
    def both(temperature):
        def read(fn, table):
            def at(temperature):
                shared = (vocab.Decoding(temperature, velocity=velocity), table)
                return vocab.map_logits(fn, head, HIDDEN, ACTIVE, z, KEYS, shared=shared)

            return at(temperature), jax.grad(lambda t: at(t)[0].sum())(temperature)

        aligned = vocab.aligned_table(table, head)
        return read(vocab.velocity_mean_and_argmax, aligned), read(apart, table)

    for temperature in (1.0, 0.7):
        assert_trees_close(*both(temperature), 2e-6)


def test_tiled_argmax_is_the_dense_one():
    found = vocab.map_logits(vocab.argmax, vocab.Head(KERNEL, BIAS, 4 * V), HIDDEN, ACTIVE)
    np.testing.assert_array_equal(found, LOGITS.argmax(-1) * ACTIVE)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"temperature": 2.0}, {"top_k": 4}, {"top_p": 0.7}], ids=str)
def test_draws_follow_the_filtered_distribution(options):
    decoding, logits = vocab.Decoding(**options), jnp.tile(jnp.float32(LOGITS[0, 0]), (5000, 1))
    drawn = jax.jit(vocab.pick)(decoding, logits, jax.random.split(KEYS[0, 0], 5000))
    p = dense_posterior(**options)[0, 0]
    assert p[drawn].min() > 0
    assert_frequencies(np.bincount(drawn, minlength=V), p)
    log_p = decoding.log_probability(logits[:V], jnp.arange(V))
    np.testing.assert_allclose(np.exp(log_p), p, atol=1e-6)


@pytest.mark.slow
def test_draws_reach_the_far_tail_of_a_full_vocabulary():
    # Each of 50,000 ids has a chance of 5e-8: below what float32 can add to a running sum near 1,
    # and beyond the reach of float32 Gumbel noise.
    size, count, each = 50_001, 60_000, 5e-8
    logits = np.full(size, np.log(each), np.float32)
    logits[0] = np.log1p(-each * (size - 1))
    draw = jax.jit(
        lambda keys: jax.lax.map(lambda k: vocab.draw(jnp.tile(logits, (50, 1)), k), keys),
        compiler_options={"xla_backend_optimization_level": 3},
    )
    drawn = np.ravel(draw(jax.random.split(KEYS[0, 0], (count // 50, 50))))
    counts = np.histogram(drawn, [0, 1, 25_001, size])[0]
    assert_frequencies(counts, np.array([1 - 50_000 * each, 25_000 * each, 25_000 * each]), 3.5)


def test_memory_does_not_grow_with_positions_times_vocabulary():
    def work(kernel, hidden):
        # Not a constant, which the compiler would take long to fold.
        head, every = vocab.Head(kernel, kernel[0]), jnp.int32(hidden[..., 0] > 0)
        keys, shared = jax.random.split(KEYS[0, 0], every.shape), (vocab.Decoding(), kernel.T)
        v = vocab.map_logits(vocab.velocity, head, hidden, every > 0, hidden, keys, shared=shared)
        loss = vocab.sum_losses(vocab.cross_entropy, head, hidden, every, every)
        return loss.total, v

    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(32, 50_000), (256, 1024, 32)]]
    used = (
        jax.jit(jax.value_and_grad(work, (0, 1), True)).lower(*shapes).compile().memory_analysis()
    )
    assert used.temp_size_in_bytes < 4 * 256 * 1024 * 50_000 / 10


def test_projected_noise_has_the_law_and_the_gradient_of_dense_noise():
    table = np.float32(rng.normal(size=(40, 3)) @ rng.normal(size=(3, 3))) / 6
    keys, form = jax.random.split(KEYS[0, 0], 200), np.array([[1, 2, 0], [2, -1, 1], [0, 1, 3.0]])

    def energy(table):
        noise = vocab.project_noise(keys, table, 500).reshape(-1, 3)
        return jnp.einsum("ni,ij,nj->", noise, form, noise) / len(noise), noise

    gradient, noise = jax.grad(energy, has_aux=True)(table)
    np.testing.assert_allclose(
        np.cov(noise.T), table.T @ table, atol=0.02 * (table.T @ table).max()
    )
    np.testing.assert_allclose(gradient, 2 * table @ form, atol=0.03 * np.abs(table @ form).max())


@pytest.mark.parametrize("alpha", [0.001, 0.3, 0.999])
def test_duos_closed_form_equals_the_float64_sum_at_a_full_vocabulary(alpha):
    size, clean, noisy = 50_258, np.array([5, 5, 7]), np.array([5, 9, 7])
    logits = np.float32(3 * rng.normal(size=(3, size)))
    logits[2, 7] = 100  # Certain and right.
    alpha = float(np.float32(alpha))
    a = size * alpha * (np.arange(size) == clean[:, None]) + 1 - alpha
    b = size * alpha * softmax(np.float64(logits), -1) + 1 - alpha
    a_i, b_i = (x[np.arange(3), noisy][:, None] for x in (a, b))
    terms = (size / b_i - size / a_i)[:, 0] + (a / a_i * np.log(b_i * a / (b * a_i))).sum(-1)
    ours = evidence_bound(logits, clean, noisy, jnp.full(3, alpha), jnp.full(3, 0.999))
    np.testing.assert_allclose(ours, 0.999 / (size * alpha) * terms, rtol=1e-4, atol=1e-4)


def test_dropout_bits_are_even_and_unrelated():
    keep = [np.asarray(randomness.quick_bits(KEYS[0], n, 128, 256)) >= 0.1 * 2**32 for n in (0, 1)]
    first = keep[0]
    assert first.mean() == pytest.approx(0.9, abs=0.003)
    for other in (keep[1], *(np.roll(first, 1, axis) for axis in range(3))):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01
