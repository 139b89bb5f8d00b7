import json
import math
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import scipy.stats

from sflm_jax import data
from sflm_jax.errors import UserError
from sflm_jax.tasks.text import gpt2
from sflm_jax.tasks.text.perplexity import Judge, Scores, judged_text, summarise

NAME = "distilbert/distilgpt2"
EOS = "<|endoftext|>"
TEXTS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "scorers.py"))["TEXTS"]
# From transformers 5.27.1: python benchmarks/scorers.py judge distilbert/distilgpt2 --oracle ...
TRANSFORMERS_NLL = [50.2774, 90.8278, 54.2682, 120.1289]
TRANSFORMERS_TARGETS = [11, 19, 10, 85]


@pytest.fixture(scope="module")
def judge():
    return Judge(NAME)


@pytest.fixture
def folder(tmp_path):
    """A judge with a context of 100 and weights of zero: all tokens are equally likely."""
    (tmp_path / "tokenizer.json").symlink_to(
        huggingface_hub.hf_hub_download(NAME, "tokenizer.json")
    )
    config = dict(vocab_size=50257, eos_token_id=50256, n_positions=100, n_embd=4, n_head=1)
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_layer": 0}))
    shapes = {"wte.weight": (50257, 4), "wpe.weight": (100, 4), "ln_f.weight": 4, "ln_f.bias": 4}
    weights = {key: np.zeros(shape, np.float16) for key, shape in shapes.items()}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    return tmp_path


@pytest.mark.slow
def test_scores_agree_with_transformers(judge):
    scores = judge.score(TEXTS)
    assert scores.targets.tolist() == TRANSFORMERS_TARGETS
    np.testing.assert_allclose(scores.nll, TRANSFORMERS_NLL, rtol=2e-5)


def test_scores_do_not_depend_on_batch_size_or_order(judge):
    together, apart = judge.score(TEXTS, batch_size=2), judge.score(TEXTS[::-1], batch_size=1)
    np.testing.assert_allclose(together.nll, apart.nll[::-1], rtol=1e-5)


@pytest.mark.slow
def test_targets_follow_the_authors_rule_within_each_text(folder):
    targets = {
        "": 0,
        "a": 0,
        "a b c": 2,
        f"a b{EOS}": 2,
        f"a{EOS}{EOS} b{EOS}": 2,
        f"{EOS}a b{EOS} c{EOS}": 3,
        EOS * 3: 0,
        " a" * 500: 99,
    }
    scores = Judge(str(folder)).score(list(targets))
    assert scores.targets.tolist() == list(targets.values())
    np.testing.assert_allclose(scores.nll, scores.targets * math.log(50257), rtol=1e-6)


def test_many_lengths_make_few_shapes(folder, monkeypatch):
    shapes = set()

    def record(self, tokens):
        shapes.add(tokens.shape)
        return tokens[:, 1:]

    monkeypatch.setattr(gpt2.GPT2, "next_token_nll", record)
    Judge(str(folder)).score([" a" * length for length in range(110)], batch_size=8)
    assert shapes == {(8, 64), (8, 100)}


def test_the_logits_of_a_whole_batch_are_never_held(judge):
    tokens = jax.ShapeDtypeStruct((8, 1024), jnp.int32)
    hidden = jax.ShapeDtypeStruct((8, 1024, 768), jnp.float32)
    lowered = jax.jit(gpt2._head_nll).lower(judge.model.outer, hidden, tokens)
    memory = lowered.compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8 * 1024 * 50257 * 4 / 4


def test_the_summary_weights_texts_by_their_targets_and_entropies_equally():
    scores = Scores(nll=np.log([2.0, 32.0**3, 1.0]), targets=np.array([1, 3, 0]))
    summary = summarise(scores, [[5, 5, 7, 7], [1, 2, 3, 4, 5, 6, 7, 8], [9]])
    assert summary.pop("generative_perplexity_low") == 1  # Two samples say little.
    assert summary.pop("generative_perplexity_high") > 32
    assert json.loads(json.dumps(summary)) == pytest.approx(
        {
            "generative_perplexity": 16,  # (2 * 32**3) ** (1 / 4)
            "entropy": (math.log(2) + math.log(8) + 0) / 3,
            "repeated_ngrams": 0,
            "diversity": 1,
            "judged_tokens": 4,
        }
    )


def test_the_interval_of_the_perplexity_is_near_students():
    nll = np.random.default_rng(0).normal(3, 0.5, 16)
    summary = summarise(Scores(nll=10 * nll, targets=np.full(16, 10)), [[0]] * 16)
    ends = [summary[f"generative_perplexity_{end}"] for end in ("low", "high")]
    expected = scipy.stats.ttest_1samp(nll, 0).confidence_interval()
    np.testing.assert_allclose(np.log(ends), expected, atol=0.015)


@pytest.mark.parametrize("nll", [[9.0], [9.0, 9.0, 9.000001]])
def test_one_sample_or_equal_samples_have_no_interval(nll):
    summary = summarise(Scores(nll=np.array(nll), targets=np.full(len(nll), 3)), [[0]] * len(nll))
    assert summary.keys() == {"generative_perplexity", "entropy", "judged_tokens"}


def test_a_judge_may_spell_eos_its_own_way(folder):
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.json").write_text(text.replace(EOS, "</s>"))
    assert Judge(str(folder)).score([f"a b{EOS}"]).targets.tolist() == [2]


def test_bad_input_is_refused(folder):
    judge = Judge(str(folder))
    with pytest.raises(UserError, match="list of strings"):
        judge.score("a b")
    with pytest.raises(UserError, match="batch_size=0"):
        judge.score(["a b"], batch_size=0)
    with pytest.raises(UserError, match="0 rows of tokens for 1"):
        summarise(judge.score(["a b"]), [])
    with pytest.raises(UserError, match="No sample has a token"):
        summarise(judge.score([]), [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "model_type is 'llama'"),
        ({"vocab_size": 100}, "tokenizer has more tokens"),
        ({"n_layer": 1}, "no h.0.ln_1.weight"),
        ({"n_embd": 8}, "no wte.weight of shape"),
    ],
)
def test_a_model_that_does_not_fit_its_config_is_refused(folder, change, message):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        Judge(str(folder))


@pytest.mark.parametrize("file", gpt2.FILES)
def test_a_missing_or_damaged_file_is_refused(folder, file):
    (folder / file).unlink()
    with pytest.raises(UserError, match=f"has no {file}"):
        Judge(str(folder))
    (folder / file).write_text("{}")
    with pytest.raises(UserError, match="Cannot load the judge"):
        Judge(str(folder))


@pytest.mark.slow
def test_without_a_network_the_error_says_how_to_supply_the_model(tmp_path):
    script = (
        "import time; from sflm_jax.tasks.text.perplexity import Judge\n"
        "time.sleep = lambda seconds: None\n"  # The hub client waits between its retries.
        "Judge()"
    )
    with socket.socket() as closed:  # Bound but not listening, so connections are refused.
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "NO_PROXY": "*"}
        done = subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | hub | {"HF_HUB_CACHE": str(tmp_path), "SFLM_JAX_RETRY_SECONDS": "0"},
            capture_output=True,
            text=True,
        )
    error = done.stderr.rpartition("TransientError: ")[2]
    assert error.startswith("Cannot get openai-community/gpt2-large/config.json")
    assert "set eval.judge to a folder" in error


@pytest.mark.parametrize("name", ["bytes", "google-bert/bert-base-cased", "google-t5/t5-small"])
def test_the_judge_gets_the_same_text_from_any_tokenizer(name):
    codec = data.DataSettings(tokenizer=name).codec()
    text, tokenizer = "Hyperspherical models don't overfit", codec.tokenizer
    ids = [*codec.encode_prompt(text), tokenizer.pad, *tokenizer.encode(" yes"), tokenizer.boundary]
    assert judged_text(tokenizer, ids) == f"{EOS}{text}[PAD] yes{EOS}"
