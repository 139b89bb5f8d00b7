"""Likelihoods and their bounds, against sources whose entropy is known."""

import dataclasses
import functools
import itertools
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, logged, prose, reference, tiny

import sflm_jax
from sflm_jax import UserError, methods, scoring, sphere, tasks, vocab
from sflm_jax.evaluation.likelihood import held_out_likelihood
from sflm_jax.inputs.splits import ArraySplit
from sflm_jax.methods.base import Scoring
from sflm_jax.nets import Net
from sflm_jax.tasks import figures
from sflm_jax.tokens import Vocabulary

# Two positions that depend on each other strongly.
JOINT = np.array([[0.35, 0.02, 0.03], [0.01, 0.04, 0.25], [0.05, 0.24, 0.01]])
WIDTH, COUNT = 32, 40_000


@dataclasses.dataclass(frozen=True)
class Frame:
    vocabulary = Vocabulary(size=3, bos=0)
    settings = types.SimpleNamespace(width=WIDTH)
    wiring = types.SimpleNamespace(block=None)


def posterior(prior, log_likelihood, own=True):
    first, second = log_likelihood[:, 0, :, None], log_likelihood[:, 1, None, :]
    rows = jax.nn.logsumexp(jnp.log(prior) + second + own * first, 2)
    return jnp.stack([rows, jax.nn.logsumexp(jnp.log(prior) + first + own * second, 1)], 1)


class ExactSphere(methods.SFLM):
    def denoise(self, net, noisy, alpha):
        angle = jnp.arccos(jnp.clip(noisy.z @ net.table.T, -1 + 1e-7, 1 - 1e-7))
        start = angle / (1 - self.levels(net, alpha, 2)[..., None])
        density = (WIDTH - 2) * jnp.log(jnp.abs(jnp.sin(start) / jnp.sin(angle)) + 1e-9)
        return posterior(net.params, jnp.where(start < np.pi, density, -1e3))


class ExactMasked(methods.MDLM):
    def denoise(self, net, noisy, alpha):
        fits = (noisy[..., None] == jnp.arange(3)) | (noisy[..., None] == 3)
        return posterior(net.params, jnp.where(fits, 0.0, -1e3))


class ExactUniform(methods.Duo):
    def denoise(self, net, noisy, alpha):
        alpha = alpha[:, None, None]
        evidence = jnp.log(alpha * jax.nn.one_hot(noisy, 3) + (1 - alpha) / 3)
        return posterior(net.params, evidence, own=False)


class ExactGaussian(methods.FLM):
    def denoise(self, net, noisy, alpha):
        return posterior(net.params, noisy * (alpha / (1 - alpha) ** 2)[:, None, None])


UNIT = sphere.uniform(jax.random.key(0), (3, WIDTH))
EXACT = {
    "sflm": (ExactSphere(truncation=None), UNIT),
    "staggered": (ExactSphere(truncation=None, stagger=0.7), UNIT),
    "mdlm": (ExactMasked(), np.eye(4)),
    "duo": (ExactUniform(), np.eye(3)),
    "flm": (ExactGaussian(), np.eye(3)),
}


@functools.partial(jax.jit, static_argnums=0)
def draw_bounds(method, table, prior, tokens):
    net = Net(Frame(), prior, table, vocab.Head(jnp.eye(3), jnp.zeros(3)), None)
    scored, quantile = jnp.ones(tokens.shape, bool), (jnp.arange(COUNT) + 0.5) / COUNT
    keys = jax.random.split(jax.random.key(1), COUNT)
    return method.nll_bound(net, Scoring(keys, quantile, tokens, ~scored, scored)).sum(1)


@pytest.mark.parametrize("name", EXACT)
def test_the_bound_is_the_entropy_under_the_exact_posterior_and_above_the_truth_otherwise(name):
    tokens = np.stack(np.divmod(np.random.default_rng(0).choice(9, COUNT, p=JOINT.ravel()), 3), 1)
    independent = np.outer(JOINT.sum(1), JOINT.sum(0))
    for model in (JOINT, independent, JOINT[::-1]):
        nats = np.asarray(draw_bounds(*EXACT[name], model, tokens), float)
        truth, error = -np.log(model[*tokens.T]).mean(), nats.std() / COUNT**0.5
        assert error < 0.02 * truth and nats.mean() > truth - 4 * error
        if model is JOINT:
            assert nats.mean() == pytest.approx(truth, abs=4 * error)


def test_a_truncated_path_pays_for_what_is_left_undecided():
    tokens = np.stack(np.divmod(np.random.default_rng(0).choice(9, COUNT, p=JOINT.ravel()), 3), 1)
    nats = np.asarray(draw_bounds(ExactSphere(alpha_max=0.01), UNIT, JOINT, tokens))
    marginals = -np.log(np.outer(JOINT.sum(1), JOINT.sum(0))[*tokens.T]).mean()
    assert nats.mean() == pytest.approx(marginals, rel=0.02)


@pytest.mark.parametrize("name", ["ar", "mdlm", "duo", "flm", "sflm_dit"])
def test_the_probabilities_of_all_texts_sum_to_one_or_less(name):
    lm = reference(name)[0]
    texts = [[11, *ids] for ids in itertools.product(range(12), repeat=2)]
    scores = lm.score(texts, [[11]] * len(texts), draws=8)
    assert (scores.tokens == 2).all()
    if name == "ar":
        assert (
            np.exp(scores.log_prob).sum() == pytest.approx(1, abs=1e-5) and not scores.stderr.any()
        )
    else:
        # The mean of exp(estimate) overstates, so compare the mean: by Jensen it is at most -ln n.
        error = np.sqrt(np.square(scores.stderr).sum()) / len(texts)
        assert 0 < error < 2 and scores.log_prob.mean() < -math.log(len(texts)) + 3 * error


def test_ar_scores_are_its_logits_and_the_standard_error_is_the_spread_over_draws():
    lm, theirs = reference("ar")
    ids = theirs["tokens"][:2]
    logits = jax.nn.log_softmax(lm.logits(ids)[..., :12])[:, :-1]
    each = np.take_along_axis(np.asarray(logits), ids[:, 1:, None], -1)[..., 0]
    scores = lm.score([ids[0], ids[1, :9], ids[0, :3]], [None, ids[1, :4], ids[0, :3]])
    np.testing.assert_allclose(scores.log_prob, [each[0].sum(), each[1, 3:8].sum(), 0], 1e-5)
    assert scores.tokens.tolist() == [23, 5, 0]

    lm = reference("mdlm")[0]
    scores = lm.score([ids[0]] * 144, draws=8)
    assert scores.log_prob.std() == pytest.approx(np.sqrt(np.mean(scores.stderr**2)), rel=0.25)
    assert np.isnan(lm.score([ids[0]] * 144 * 8, draws=1).stderr).all()


@pytest.fixture(scope="module")
def writer():
    return sflm_jax.load(ROOT / "tests/formats/1-hashed/export")


def test_a_score_depends_on_its_own_text_and_not_on_batching_or_what_follows(writer):
    texts, prompts = ["the fox", "é" * 40, ""], ["the ", "éé", ""]
    one, other = (writer.score(texts, prompts, draws=4, batch_size=n) for n in (8, 3))
    np.testing.assert_allclose(one.log_prob, other.log_prob, 1e-4)
    assert one.tokens.tolist() == [3, 76, 0] and one.log_prob[2] == 0
    assert writer.score(texts[:1], prompts[:1], draws=4, batch_size=3).log_prob == other.log_prob[0]


@pytest.mark.parametrize("length", [3, 4, 9, 16])
def test_windows_score_each_token_once_after_its_own_context(length):
    codec = tasks.Text(length=length).codec()
    for count, is_string in itertools.product(range(1, 40), (False, True)):
        ids = np.array([codec.vocabulary.bos, *range(1, count)])
        for given in range(is_string, count + 1):
            windows = list(scoring._windows(codec, ids, given, is_string))
            assert [x for row, start in windows for x in row[start:]] == ids[given:].tolist()
            for row, start in windows:
                assert len(row) <= length - is_string and row[0] == codec.vocabulary.bos
                assert (np.diff(row[1:]) == 1).all() and start < len(row)
                assert row[min(1, len(row) - 1)] in (1, row[0]) or start - 1 >= (length - 2) // 2


def test_the_bos_of_a_string_without_a_prompt_is_noised_and_not_counted(writer, monkeypatch):
    def estimate(lm, rows, which, *_):
        seen.append([mask[:, :4].astype(int).tolist() for mask in rows[1:]])
        return np.zeros(len(which))

    seen = []
    monkeypatch.setattr(scoring, "estimate", estimate)
    assert writer.score(["ab", "ab"], ["", "a"], draws=2).tokens.tolist() == [2, 1]
    given, scored, counted = seen[0]
    assert given == [[0, 0, 0, 0], [1, 1, 0, 0]]
    assert (scored[0], counted[0]) == ([1, 1, 1, 0], [0, 1, 1, 0])


def test_strings_are_split_at_their_prompts():
    codec = tasks.Text(tokenizer="openai-community/gpt2").codec()
    for prompt, scored in [("Hello", " world"), ("Hello ", " world"), ("Hello wor", "ld")]:
        ids, given = codec.encode_scored("Hello world", prompt)
        assert codec.decode(ids) == "Hello world" and codec.tokenizer.spell(ids[given:]) == scored
    pairs = tasks.Pairs(separator="=").codec()
    for prompt in ("1+1", "1+1="):
        assert pairs.encode_scored("1+1=2", prompt) == ([256, *b"1+1=2", 256], 5)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("candi", ([[1]],), "no known bound"),
        ("ar", ("text",), "must be a list"),
        ("ar", (["text"],), "scores token ids"),
        ("ar", ([[1, 12]],), "Text 0: .*from 0 to 11"),
        ("ar", ([[1], [1, 2]], [[1], [2]]), "Text 1: Its prompt"),
        ("ar", ([[1]], []), "1 texts and 0 prompts"),
        ("ar", ([[1] * 25],), "only 24 positions"),
    ],
)
def test_what_cannot_be_scored_is_refused(name, arguments, message):
    with pytest.raises(UserError, match=message):
        reference(name)[0].score(*arguments)


@pytest.fixture
def evaluate_noisy(writer, few_draws, monkeypatch):
    """Evaluates copies of an example whose bound is 2 nats a token, and varies with the level."""
    monkeypatch.undo()  # Of `few_draws`.

    def evaluate(examples, most_draws, seed):
        def noisy(lm, rows, which, streams, strata, count, seed, batch_size):
            drawn.extend(map(tuple, streams.tolist()))
            assert not rows.given.any()  # A clean BOS would throw off a model without prompts.
            level = (strata + random.uniform(size=len(which))) / count
            return rows.counted.sum(1)[which] * (4 * level + 0.4 * random.normal(size=len(which)))

        drawn, random = [], np.random.default_rng(seed)
        monkeypatch.setattr(scoring, "estimate", noisy)
        rows = np.tile([256, *"aéb".encode(), 256], (examples, 1))
        split = ArraySplit(rows, np.ones(rows.shape, bool)).spread(None)
        found = held_out_likelihood(writer, split, most_draws, seed, None)
        assert len(set(drawn)) == len(drawn) == found["draws"] * examples
        return found

    return evaluate


@pytest.mark.parametrize("examples", [1, 3, 400])
def test_an_evaluation_of_any_size_draws_until_it_is_precise(evaluate_noisy, examples):
    found = [evaluate_noisy(examples, 64, seed) for seed in range(40)]
    assert all(6000 < x["draws"] * examples < 9000 for x in found)  # (0.4 / 0.005)^2 is 6,400.
    assert np.std([math.log(x["perplexity_bound"]) for x in found]) == pytest.approx(0.005, rel=0.3)
    truth = 2 / math.log(2)  # The four bytes are scored, and not the BOS and EOS around them.
    assert sum(x["bits_per_byte_low"] < truth < x["bits_per_byte_high"] for x in found) >= 35
    assert all(x["bits_per_byte_high"] - x["bits_per_byte"] > 0.003 * truth for x in found)
    assert "eval.draws" not in figures.summary(found[0])


@pytest.mark.parametrize(("examples", "draws"), [(1, 1024), (400, 2), (5000, 1)])
def test_an_evaluation_that_runs_out_of_draws_says_so(evaluate_noisy, monkeypatch, examples, draws):
    monkeypatch.setattr("sflm_jax.evaluation.likelihood._POSITIONS", 1024 * 16)
    found = evaluate_noisy(examples, 1, 0)
    assert found["draws"] == draws
    assert found["bound_standard_error"] == pytest.approx(0.4 / (examples * draws) ** 0.5, rel=0.15)
    assert "raise eval.draws" in figures.summary(found)


def test_a_subclass_with_another_corruption_has_no_bound():
    assert type("Same", (methods.SFLM,), {}).likelihood == "bound"
    assert type("Other", (methods.SFLM,), {"corrupt": None}).likelihood is None


@pytest.mark.slow
def test_a_text_run_leads_with_bits_a_byte(tmp_path, capsys):
    corpus = tmp_path / "prose.txt"
    corpus.write_text(prose(4000))
    flags = tiny(tmp_path, data__path=corpus, eval__draws=5, eval__every=6, train__report=True)
    lm = sflm_jax.train("text", tmp_path / "run", flags)
    interim, last = (line for line in logged(tmp_path / "run") if "bits_per_byte" in line)
    assert (interim["draws"], last["draws"]) == (2, 5)
    assert last["bits_per_byte"] == pytest.approx(math.log2(last["perplexity_bound"]))
    out, err = capsys.readouterr()
    headline = f"Step 12: bits per byte {last['bits_per_byte']:.3f} ("
    assert headline in out and headline in (tmp_path / "run/report.html").read_text()
    assert f"{interim['bits_per_byte']:.3f} bits/byte" in err
    assert lm.score(["abc"], draws=2).log_prob < 0
