import numpy as np
import pytest
import scipy.stats

from sflm_jax.errors import UserError
from sflm_jax.tasks import figures
from sflm_jax.tasks.intervals import bootstrap, bootstrap_ratio, wilson


def test_the_interval_of_an_accuracy_has_the_binomial_quantiles():
    outcomes = [True] * 237 + [False] * 1082
    expected = scipy.stats.binom(1319, 237 / 1319).ppf([0.025, 0.975]) / 1319
    np.testing.assert_allclose(bootstrap(outcomes), expected, atol=1.5 / 1319)


@pytest.mark.parametrize("n", [1, 200, 500])
def test_all_right_or_all_wrong_has_wilsons_width(n):
    width = 1.959964**2 / (n + 1.959964**2)
    assert bootstrap([True] * n) == pytest.approx((1 - width, 1))
    assert bootstrap([False] * n) == pytest.approx((0, width))


@pytest.mark.parametrize(("successes", "tries"), [(0, 1), (1, 3), (7, 7), (1999, 2000)])
def test_wilsons_interval_is_scipys(successes, tries):
    expected = scipy.stats.binomtest(successes, tries).proportion_ci(method="wilson")
    assert wilson(successes, tries) == pytest.approx(expected, rel=1e-12)
    with pytest.raises(UserError, match="is not a share"):
        wilson(tries + 1, tries)


@pytest.mark.parametrize("n", [2, 4])
def test_the_interval_of_a_few_examples_covers_the_mean_nearly_as_often_as_it_claims(n):
    samples = np.random.default_rng(0).normal(size=(200, n))
    low, high = np.transpose([bootstrap(sample, resamples=100) for sample in samples])
    assert 0.88 < np.mean((low < 0) & (high > 0)) < 0.99


def test_examples_without_spread_give_no_interval():
    assert np.isnan([bootstrap([2.5]), bootstrap_ratio([0.3, 0.9], [1, 3])]).all()


def test_the_interval_of_a_ratio_is_scipys_paired_bootstrap():
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 1000, 60)
    totals = counts * rng.normal(3 + counts / 500, 0.5)
    expected = scipy.stats.bootstrap(
        (totals, counts), lambda t, c: t.sum() / c.sum(), paired=True, method="percentile", rng=rng
    ).confidence_interval
    np.testing.assert_allclose(bootstrap_ratio(totals, counts), expected, atol=0.012)


def test_the_interval_depends_on_the_seed_but_not_on_the_order():
    values = np.random.default_rng(0).normal(size=50)
    interval = bootstrap(values, resamples=100)
    assert interval == bootstrap(values[::-1], resamples=100)
    assert interval != bootstrap(values, resamples=100, seed=2)


@pytest.mark.parametrize(
    ("totals", "counts", "resamples"),
    [([], [], 10), ([1, 2], [1], 10), ([np.nan], [1], 10), ([1], [0], 10), ([1], [1], 1)],
)
def test_bad_input_is_refused(totals, counts, resamples):
    with pytest.raises(UserError):
        bootstrap_ratio(totals, counts, resamples=resamples)


def test_figures_come_by_name_in_the_order_of_the_summary():
    metrics = {"loss": 1.0, "f 1": 2.0, "f": 3.0, "accuracy": 0.5, "tried": 4, "passes": 8.0}
    expected = [("accuracy", "50.0%"), ("f 1", "2.0000"), ("f", "3.0000"), ("loss", "1.0000")]
    assert list(figures.printed(metrics).items()) == expected


def test_the_figures_of_a_diverged_run_are_short():
    metrics = {"perplexity": np.exp(700), "perplexity_low": 999_999.0, "perplexity_high": np.inf}
    assert figures.printed(metrics) == {"perplexity": "1.01e+304 (999999.00 to inf)"}
