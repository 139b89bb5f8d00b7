"""Our models as lm-evaluation-harness sees them."""

import json
import re
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
from support import ROOT, prose, reference

from sflm_jax import LanguageModel, UserError, load, tasks
from sflm_jax.storage import ModelSpec, StoredModel

pytest.importorskip("lm_eval", reason="lm-eval is not installed: pip install '.[harness]'")
from sflm_jax.harness import HarnessModel

LENGTH, BOS = 16, 256
# The command, without the seconds that lm-eval takes to index its own thousands of tasks.
COMMAND = """
import functools, runpy, lm_eval.tasks
manager = lm_eval.tasks.TaskManager
manager.__init__ = functools.partialmethod(manager.__init__, include_defaults=False)
runpy.run_module("sflm_jax.harness", run_name="__main__")
"""


def random_model(method, task="text"):
    codec = tasks.task_from({"data.task": task, "data.length": LENGTH}).codec()
    sizes = {"model.width": 16, "model.depth": 1, "model.heads": 2, "model.precision": "float32"}
    spec, random = ModelSpec({"method.name": method, **sizes}, codec), np.random.RandomState(0)
    params = jax.tree.map(lambda x: np.float32(random.normal(size=x.shape)), spec.param_shapes())
    stored = StoredModel(spec=spec, params=params, schedule_table=None, weights="ema", step=0)
    return LanguageModel(stored)


def requests(*arguments):
    return [types.SimpleNamespace(args=args) for args in arguments]


def by_logits(lm, context, continuation):
    """The log-probability of the continuation, and the likeliest byte at each of its positions."""
    ids = [BOS, *(context + continuation).encode()]
    logits = lm.logits([ids + [0] * (LENGTH - len(ids))])[0, :, : lm.codec.tokenizer.pad]
    rows = np.asarray(jax.nn.log_softmax(logits))[len(context) : len(ids) - 1]
    return rows[np.arange(len(rows)), ids[1 + len(context) :]].sum(), rows.argmax(1).tolist()


@pytest.fixture(scope="module")
def ar():
    lm = random_model("ar")
    # Bytes beyond ASCII are made unlikely, so that greedy text can be written as a string.
    bias = np.where(np.arange(lm.net.head.bias.size) < 128, 0, -100)
    shift = jax.tree.map(lambda x: x + bias if x.shape == bias.shape else x, lm.net.params)
    lm.net = lm.net.bind(lm.spec.network, shift)
    return lm


def test_ar_likelihoods_are_its_logits_with_long_contexts_cut_from_the_left(ar):
    long = prose(40)
    cases = [("ab", " cd"), ("", "abc"), (long, "xyz"), ("a", long[:20]), ("a", "")]
    expected = [
        by_logits(ar, "ab", " cd")[0],
        by_logits(ar, "", "abc")[0],
        by_logits(ar, long[-11:], "xyz")[0],  # With BOS they fill all but the last position.
        by_logits(ar, "a", long[:13])[0] + by_logits(ar, long[6:13], long[13:20])[0],
        0,
    ]
    found = HarnessModel(ar).loglikelihood(requests(*cases))
    np.testing.assert_allclose([x for x, _ in found], expected, rtol=1e-4)
    rolling = HarnessModel(ar).loglikelihood_rolling(requests(("abc",), ("",)))
    np.testing.assert_allclose(rolling, [expected[1], 0], rtol=1e-4)


def test_ar_is_greedy_exactly_where_each_token_is_the_likeliest(ar):
    best = ""
    for _ in range(4):
        best += chr(by_logits(ar, "the" + best, "x")[1][0])
    wrong = [best[:i] + chr(ord(best[i]) ^ 1) for i in range(4)]
    found = HarnessModel(ar).loglikelihood(
        requests(*(("the", x) for x in [best, best[:1], *wrong]))
    )
    assert [greedy for _, greedy in found] == [True] * 2 + [False] * 4


def counting(method, monkeypatch, task="text", **options):
    """Its samples go on through the alphabet, with EOS after z. Returns the calls' keywords too."""
    lm, calls = random_model(method, task), []

    def generate(prompts, **keywords):
        calls.append(keywords)
        rows, length = [list(prompt) for prompt in prompts], keywords.get("length", LENGTH)
        calls[-1]["prompts"] = list(map(list, prompts))
        for row in rows:
            assert row[0] == BOS and len(row) < length
            while len(row) < length - 1:
                row.append(BOS if row[-1] == ord("z") else max(row[-1] % BOS + 1, ord("a")))
        return types.SimpleNamespace(tokens=np.array([[*row, BOS] for row in rows]))

    monkeypatch.setattr(lm, "generate", generate)
    return HarnessModel(lm, **options), calls


def test_generation_goes_on_over_samples_until_a_stop_string_the_limit_or_eos(monkeypatch):
    model, calls = counting("mdlm", monkeypatch, steps=3)
    cases = [
        (prose(50) + "a", {"until": ["\n"]}, "bcdefghijklmnopqrstuvwxyz"),
        (prose(50) + "a", {"until": ["y", "hijk"]}, "bcdefg"),  # It spans two samples.
        ("w", {"until": ["\n"]}, "xyz"),
        ("a", {"until": "a", "max_gen_toks": 17}, "bcdefghijklmnopqr"),
        ("", {"max_new_tokens": 2, "do_sample": True, "temperature": 0.7}, "ab"),
    ]
    assert model.generate_until(requests(*(x[:2] for x in cases))) == [x[2] for x in cases]
    assert [call["temperature"] for call in calls] == [0] * (len(calls) - 1) + [0.7]
    assert len({call["seed"] for call in calls}) == len(calls) and calls[0]["steps"] == 3


def test_a_question_is_never_cut_and_is_answered_in_one_sample(monkeypatch):
    model, calls = counting("mdlm", monkeypatch, "pairs")
    assert model.generate_until(requests(("0123456789", {}))) == ["abc"]
    assert [call["prompts"] for call in calls] == [[[BOS, *b"0123456789\n"]]]
    with pytest.raises(UserError, match=r"question .* has 16 tokens"):
        model.generate_until(requests(("x" * 14, {})))
    with pytest.raises(UserError, match=r"pair .* has 17 tokens"):
        model.loglikelihood(requests(("0123456789", "abcd")))


def test_shorter_samples_give_the_same_answer(monkeypatch):
    model, calls = counting("mdlm", monkeypatch, length=10)
    assert model.generate_until(requests(("a", {}))) == ["bcdefghijklmnopqrstuvwxyz"]
    assert {call["length"] for call in calls} == {10}
    monkeypatch.setattr(model, "_score", lambda *_: np.zeros(1))
    assert model.loglikelihood(requests(("a", "bcdefghijklm"))) == [(0, True)]


def test_top_k_is_refused_for_a_greedy_task(monkeypatch):
    model, calls = counting("mdlm", monkeypatch, top_k=5)
    with pytest.raises(UserError, match="top_k would have no effect"):
        model.generate_until(requests(("w", {})))
    model.generate_until(requests(("w", {"do_sample": True, "temperature": 0.7})))
    assert calls[0]["top_k"] == 5


@pytest.mark.parametrize("task", ["text", "pairs"])
def test_a_bound_is_called_one_and_is_greedy_means_that_the_sampler_wrote_it(monkeypatch, task):
    model, _ = counting("mdlm", monkeypatch, task, draws=5)
    scored = []

    def score(texts, prompts, draws, **_):
        scored.append((texts[0], prompts[0], draws))
        return types.SimpleNamespace(log_prob=-np.arange(len(texts)))

    monkeypatch.setattr(model.lm, "score", score)
    found = model.loglikelihood(requests(("w", "xy"), ("w", "xz")))
    if task == "text":
        assert found == [(0, True), (-1, False)]
        assert scored == [([BOS, *b"wxy"], [BOS, *b"w"], 5)]
    else:
        assert scored == [([BOS, *b"w\nxy", BOS], [BOS, *b"w\n"], 5)]
        with pytest.raises(UserError, match="only answers"):
            model.loglikelihood_rolling(requests(("text",)))
    assert "upper bounds" in model.get_model_info()["likelihood"]


def test_a_model_without_text_and_an_unknown_option_are_refused(ar):
    with pytest.raises(UserError, match="needs a model with a tokenizer"):
        HarnessModel(reference("ar")[0])
    with pytest.raises(UserError, match="drawz"):
        HarnessModel(ar, drawz=3)


@pytest.mark.slow
def test_the_command_runs_the_manuals_local_task(tmp_path, monkeypatch):
    (task,) = re.findall("```yaml\n(.*?)```", (ROOT / "docs/harness.md").read_text(), re.DOTALL)
    rows, export = tmp_path / "lambada_test.jsonl", ROOT / "tests/formats/1-hashed/export"
    rows.write_text('{"text": "one two six"}')
    (tmp_path / "task.yaml").write_text(task.replace(rows.name, str(rows)))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path))
    flags = [f"--model_args=path={export},draws=2,steps=1", f"--tasks={tmp_path / 'task.yaml'}"]
    command = [sys.executable, "-c", COMMAND, *flags, f"--output_path={tmp_path}"]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    (saved,) = (json.loads(x.read_text()) for x in tmp_path.rglob("results*.json"))
    assert "upper bounds" in saved["config"]["likelihood"]
    assert saved["config"]["likelihood"] in output
    (expected,) = load(export).score(["one two six"], ["one two"], draws=2).log_prob
    perplexity = saved["results"]["lambada_local"]["perplexity,none"]
    np.testing.assert_allclose(-np.log(perplexity), expected, rtol=1e-5)
