import numpy as np
import pytest
import scipy.stats

from sflm_jax.errors import UserError
from sflm_jax.evaluation.intervals import bootstrap, bootstrap_ratio


def test_the_interval_of_an_accuracy_has_the_binomial_quantiles():
    outcomes = [True] * 237 + [False] * 1082
    expected = scipy.stats.binom(1319, 237 / 1319).ppf([0.025, 0.975]) / 1319
    np.testing.assert_allclose(bootstrap(outcomes), expected, atol=1.5 / 1319)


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
