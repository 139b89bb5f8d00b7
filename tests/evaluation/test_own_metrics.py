"""A user's metric is computed on held-out examples, and reported like the task's own."""

import math

import numpy as np
import pytest
import scipy.stats
from support import ROOT

import sflm_jax
from sflm_jax import UserError, evaluation
from sflm_jax.evaluation.metrics import METRICS

EXPORT = ROOT / "tests" / "formats" / "1-hashed" / "export"
TEXT = "".join(np.random.default_rng(0).choice(list("abcdefgh"), 5599))


@pytest.fixture
def evaluate(tmp_path):
    """The metrics of a model of bytes on the last 40 examples of TEXT."""
    (path := tmp_path / "a.txt").write_text(TEXT)
    settings = {"data.path": path, "data.length": 16, "data.validation_share": 0.1}

    def run(name, metric):
        if metric:
            evaluation.register(name, metric)
        own = {"eval.metrics": (name,), "eval.validation": False}
        return sflm_jax.evaluate(tmp_path / "run", settings | own, model=EXPORT)

    yield run
    METRICS.clear()


def test_a_value_for_each_example_gives_a_mean_with_its_interval(evaluate, capsys):
    found = evaluate("letter_a", lambda scored: (scored.examples.tokens == ord("a")).sum(1))
    counts = [TEXT[start : start + 14].count("a") for start in range(5040, 5600, 14)]
    low, high = found["letter_a_low"], found["letter_a_high"]
    assert found["letter_a"] == pytest.approx(sum(counts) / 40)
    students = scipy.stats.ttest_1samp(counts, 0).confidence_interval()
    assert (low, high) == pytest.approx(students, abs=0.04)
    assert f"letter a {sum(counts) / 40:.4f} ({low:.4f} to {high:.4f})" in capsys.readouterr().out


def test_true_or_false_gets_wilsons_interval(evaluate):
    found = evaluate("right", lambda _: [True] * 3 + [False] * 7)
    expected = scipy.stats.binomtest(3, 10).proportion_ci(method="wilson")
    assert (found["right_low"], found["right_high"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("values", "shown"),
    [(3, "3.0000"), ([2, 2], "2.0000"), (math.nan, "nan"), ([1, math.nan, 3], "nan"), ([], "nan")],
)
def test_values_without_a_spread_get_no_interval(evaluate, capsys, values, shown):
    assert evaluate("mine", lambda _: values).keys() == {"mine"}
    assert f"mine {shown}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "metric", "message"),
    [
        ("absent", None, "no metric 'absent'"),
        ("loss", lambda _: 1, "loss exists already"),
        ("mine", lambda _: np.ones((2, 3)), r"shape \(2, 3\)"),
        ("mine", lambda _: {"a": 1}, "mine returned {'a': 1}"),
        ("mine", lambda _: None, "mine returned None"),
    ],
)
def test_a_bad_metric_is_refused(evaluate, name, metric, message):
    with pytest.raises(UserError, match=message):
        evaluate(name, metric)


@pytest.mark.parametrize("name", ["too_high", "forward_passes"])
def test_a_metric_is_printed_whatever_its_name_ends_in(evaluate, capsys, name):
    evaluate(name, lambda _: 0.5)
    assert f"{name.replace('_', ' ')} 0.5000" in capsys.readouterr().out
