"""The paper's three configs, shrunk, from files in their real layouts through to their metrics."""

import json
import shlex
import shutil
import types

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import SENTENCE, flags, logged

import sflm_jax
from benchmarks import ablation
from sflm_jax import main, sweep, tasks
from sflm_jax.commands import config
from sflm_jax.inputs.shards import digest
from sflm_jax.samplers import SampleOptions, Sampler
from sflm_jax.tasks.samples import Samples
from sflm_jax.tasks.sudoku.codec import SudokuCodec
from sflm_jax.tasks.tables import TABLES, figure

SMALL = {"model.width": 16, "model.depth": 1, "model.heads": 1, "train.batch_size": 4}
SMALL |= {"train.steps": 2, "sample.steps": 2, "sample.count": 1, "eval.examples": 4}
SMALL |= {"train.report": False}


def parquet(path, **columns):
    path.parent.mkdir(parents=True)
    pq.write_table(pa.table(columns), path)


def result(run):
    return json.loads(
        max((run / "eval").glob("*.json"), key=lambda p: p.stat().st_mtime).read_text()
    )


@pytest.mark.slow
def test_a_sudoku_sweep_prints_its_row_and_then_skips_it(tmp_path, capsys, monkeypatch):
    settings = SMALL | {"data.sudoku.train_puzzles": 8, "data.sudoku.validation_puzzles": 4}
    command = ["sudoku", "--row=easy-duo", f"--workdir={tmp_path}", *flags(settings)]
    assert sweep.main(command) == 0
    row = capsys.readouterr().out.splitlines()[-1]
    assert row.split()[:3] == ["easy-duo", "96.3", "0.0"]
    samples = result(tmp_path / "easy-duo")["samples"]
    assert [81 - sample["puzzle"].count("0") for sample in samples] == [40] * 4

    (tmp_path / "mine.txt").write_text("id,puzzle\n7," + samples[0]["puzzle"].replace("0", "."))
    sflm_jax.evaluate(tmp_path / "easy-duo", {"eval.puzzles": str(tmp_path / "mine.txt")})
    assert result(tmp_path / "easy-duo")["samples"][0]["solution"] == samples[0]["solution"]

    monkeypatch.delattr("sflm_jax.commands.train.fit")
    assert sweep.main(command) == 0
    assert capsys.readouterr().out.splitlines()[-1] == row

    # Earlier releases also saved the settings of the other tasks.
    kept = json.loads((path := tmp_path / "results" / "easy-duo.json").read_text())
    kept["settings"]["data"]["tokenizer"] = "bytes"
    kept["inputs"] = digest([kept["settings"], [], logged(tmp_path / "easy-duo")])
    path.write_text(json.dumps(kept))
    assert sweep.main(command) == 0
    assert capsys.readouterr().out.splitlines()[-1] == row

    shutil.rmtree(tmp_path / "easy-duo" / "checkpoints")
    assert sweep.main([*command, "--config.sample.steps=3"]) == 1
    assert "has no checkpoint to evaluate" in capsys.readouterr().err
    assert sweep.main([*command, "--config.method.sflm.adapt_after=3"]) == 1
    assert "adapt_after would have no effect" in capsys.readouterr().err


@pytest.mark.slow
def test_the_ablation_gives_a_costlier_step_fewer_steps_and_keeps_its_results(
    tmp_path, capsys, monkeypatch
):
    settings = SMALL | {"data.sudoku.train_puzzles": 8, "data.sudoku.validation_puzzles": 1}
    command = ["sudoku", "--only=+ self-cond", f"--workdir={tmp_path}"]
    command += flags(settings | {"train.steps": 40, "sample.steps": 1})
    assert ablation.main(command) == 0
    row = capsys.readouterr().out.splitlines()[-1]
    assert row.startswith("| Paper's + self-conditioning | 1 |")
    # A forward pass is 4,368 products a token; carrying adds 512, a fourth pass and a mean of 144.
    (run,) = (tmp_path / "sudoku").iterdir()
    assert logged(run)[-1]["step"] == round(40 * 3 * 4368 / (4 * 4880 + 144))
    monkeypatch.delattr("sflm_jax.commands.train.fit")
    assert ablation.main(command) == 0
    assert capsys.readouterr().out.splitlines()[-1] == row


@pytest.mark.slow
def test_tinygsm_to_gsm8k(tmp_path):
    questions = [f"What is {n} and 2?" for n in range(400)]
    programs = [f"def simple_math_problem():\n    return {n} + 2" for n in range(400)]
    parquet(tmp_path / "data" / "train-00000-of-00001.parquet", question=questions, code=programs)
    test = [{"question": q, "answer": "#### 3"} for q in ("What is 2 and 1?", "Why? " * 50)]
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, test)))
    settings = {
        "data.path": str(tmp_path / "data"),
        "data.length": 40,
        "eval.gsm8k": str(tmp_path / "test.jsonl"),
    }
    sflm_jax.train("tinygsm", tmp_path / "run", SMALL | settings)
    last = logged(tmp_path / "run")[-1]
    assert (last["tried"], last["too_long"], last["accuracy"]) == (2, 1, 0)


@pytest.mark.slow
def test_openwebtext_to_the_frontier(tmp_path):
    parquet(tmp_path / "plain_text" / "train-00000-of-00001.parquet", text=[SENTENCE * 3] * 40)
    settings = {
        "data.path": str(tmp_path / "plain_text" / "train-*"),
        "data.length": 16,
        "method.name": "mdlm",
    }
    settings |= {
        "eval.judge": "distilbert/distilgpt2",
        "eval.samples": 2,
        "eval.temperatures": (0.5, 1.0),
    }
    assert (
        main.main(["--config=owt", f"--workdir={tmp_path / 'run'}", *flags(SMALL | settings)]) == 0
    )
    saved = result(tmp_path / "run")
    assert [point["temperature"] for point in saved["metrics"]["frontier"]] == [0.5, 1.0]
    # An untrained model draws uniformly, so no token repeats, and the judge is lost.
    assert saved["metrics"]["entropy"] == pytest.approx(np.log(16))
    assert saved["metrics"]["generative_perplexity"] > 10_000 and len(saved["samples"]) == 4
    assert next((tmp_path / "run" / "eval").glob("*.png")).read_bytes().startswith(b"\x89PNG")


def scripted(codec, rows, problems):
    """The evaluation of a model that answers the problems with the given rows."""

    def fill(prompts, _):
        text = [codec.decode(row) for row in np.array(rows)]
        return Samples(text, np.array(rows), np.ones(len(text)), None, prompts, codec)

    lm = types.SimpleNamespace(codec=codec, fill=fill, templates=lambda prompts, _: prompts)
    options = SampleOptions(sampler=Sampler())
    return tasks.Evaluation(lm=lm, options=options, held_out=None, problems=problems)


def test_sudoku_accuracy_needs_every_token_and_validity_only_the_rules():
    codec, solution = SudokuCodec(size=4, in_place=False), "1234341221434321"
    puzzle = "0" * 8 + solution[8:]
    right = [*codec.encode_prompt(puzzle), *codec.encode(solution)]
    other = [*codec.encode_prompt(puzzle), *codec.encode("3412123421434321")]
    bad_separator, bad_digit = [*right[:-5], 1, *right[-4:]], [*right[:-1], 2]
    rows = [right, other, bad_separator, bad_digit]
    metrics = tasks.Sudoku(size=4).score(scripted(codec, rows, [(puzzle, solution)] * 4)).metrics
    assert (metrics["accuracy"], metrics["validity"]) == (0.25, 0.75)


def test_word_problems_grade_what_follows_the_prompt():
    task = tasks.Pairs(length=80, gsm8k="test.jsonl")
    codec = task.codec()
    question = "def f(): 6 times 7?"
    row = codec.encode_prompt(question) + codec.encode("def simple_math_problem(): return 6 * 7")
    rows = [row + [codec.vocabulary.pad] * (80 - len(row))] * 2
    problems = [(question, "#### 42"), (question, "#### 41")]
    metrics = task.score(scripted(codec, rows, problems)).metrics
    assert metrics["accuracy"] == 0.5


@pytest.mark.parametrize(("table", "rows"), [("sudoku", 24), ("gsm8k", 13), ("owt", 4)])
def test_the_listed_commands_give_each_row_settings_of_its_own(capsys, table, rows):
    assert sweep.main([table, "--list"]) == 0
    lines = [
        shlex.split(line)[5:] for line in capsys.readouterr().out.splitlines() if line[0] != "#"
    ]
    base = config.read_config(TABLES[table].config).all
    settings = {
        frozenset(config.resolve(base, main.read_overrides(a + b)).values.items())
        for a, b in zip(lines[::2], lines[1::2], strict=True)
    }
    assert len(settings) == rows


def test_perplexity_is_read_off_the_frontier_at_the_target_entropy():
    def point(entropy, value):
        ends = {"": value, "_low": value / 2, "_high": value * 2}
        return {"entropy": entropy} | {f"generative_perplexity{k}": v for k, v in ends.items()}

    assert (
        figure({"frontier": [point(5.54, 400), point(5.34, 100)]})
        == "200.0 (100.0 to 400.0) at entropy 5.44"
    )
    assert figure(point(4, 10)) == "10.0 (5.0 to 20.0) at entropy 4.00"
