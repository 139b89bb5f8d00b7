"""No route to a figure scores training data, and each figure says what it is of."""

import dataclasses
import errno
import json
import shutil
from unittest import mock

import pytest
from etils import epath
from support import REFERENCE, ROOT, SHARED, TINY, flags, logged, needs_shared, prose, tiny

import sflm_jax
from sflm_jax import UserError, data, main, sweep, tasks
from sflm_jax.commands.jobs import Job
from sflm_jax.commands.trained import Trained
from sflm_jax.evaluation.evaluator import EvalSettings, Evaluator
from sflm_jax.inputs.shards import Shard
from sflm_jax.samplers import SampleOptions, Sampler
from sflm_jax.tasks.provenance import Provenance
from sflm_jax.tasks.tables import Row, Table

FORMAT_1 = ROOT / "tests" / "formats" / "1"
CORPUS = prose(4000)


def results(folder):
    files = sorted((folder / "eval").glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
    return [json.loads(path.read_text()) for path in files]


def held_out(model=None, **arguments):
    trained = Trained(Job(**arguments), model)
    return trained.held_out(trained.open())


def puzzles_of(prepared, split):
    """Each puzzle of a split, with its solution."""
    codec, batch = prepared.codec, split.take(range(len(split)))
    return [
        *zip(map(codec.prompt_text, batch.prompts), map(codec.decode, batch.tokens), strict=True)
    ]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "corpus.txt").write_text(CORPUS)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        sflm_jax.train("text", "run", TINY | {"data.path": "corpus.txt", "data.cache_dir": "cache"})
    return folder


@pytest.fixture
def here(trained, tmp_path, monkeypatch):
    """A copy of the run, its corpus and its cache, as the current folder."""
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def sudoku(tmp_path, monkeypatch):
    """A run from before models held hashes, and the data that it was trained on."""
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return data.prepare(Job(workdir="run").settings().task)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["old run", "export", "fine-tuned"])
def test_only_unseen_puzzles_are_held_out_whatever_the_data_settings(sudoku, route):
    known, model = {solution for _, solution in puzzles_of(sudoku, sudoku.train)}, "run"
    base = {"data.task": "sudoku", "data.sudoku.size": 4, "data.sudoku.train_puzzles": 20}
    task = Job(workdir="run").settings().task
    base |= {f"data.sudoku.{k}": getattr(task, k) for k in ("clues", "in_place")}
    if route == "export":
        sflm_jax.export("run", model := "again")
    elif route == "fine-tuned":
        more = {"train.init_from": "run", "data.seed": 7, "train.steps": 1, "train.report": False}
        shutil.copytree("run", model := "tuned", ignore=shutil.ignore_patterns("check*", "metr*"))
        sflm_jax.train(workdir=model, overrides=more)
        own = data.prepare(Job(workdir=model).settings().task)
        known |= {solution for _, solution in puzzles_of(own, own.train)}
    for change in [{}, {"data.seed": 43}, {"data.sudoku.clues": 9, "data.sudoku.train_puzzles": 2}]:
        overrides = base | {"data.sudoku.validation_puzzles": 150} | change
        split = held_out(model=model, overrides=overrides).split
        solutions = {solution for _, solution in puzzles_of(sudoku, split)}
        assert len(solutions) == 150 and not solutions & known


def test_evaluating_an_old_run_verifies_its_shard_once(sudoku):
    with mock.patch.object(Shard, "_is_intact", autospec=True, return_value=True) as verify:
        assert len(held_out(workdir="run").split) == 4
    assert verify.call_count == 1


def test_training_puzzles_in_a_file_are_left_out_and_counted(sudoku, tmp_path, capsys):
    seen, new = puzzles_of(sudoku, sudoku.train)[:3], puzzles_of(sudoku, sudoku.validation)
    for name, pairs in {"mixed.txt": seen + new, "seen.txt": seen}.items():
        (tmp_path / name).write_text("\n".join(puzzle for puzzle, _ in pairs))
    metrics = sflm_jax.evaluate("run", {"eval.puzzles": "mixed.txt", "eval.validation": False})
    assert (metrics["tried"], metrics["left_out"]) == (4, 3)
    assert "4 held-out example(s) of mixed.txt, without 3 that" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"All of seen\.txt is in the model's training data"):
        sflm_jax.evaluate("run", {"eval.puzzles": "seen.txt"})

    # This export does not say what it was trained on.
    options = {"eval.puzzles": "mixed.txt", "eval.validation": False}
    sflm_jax.evaluate("other", options, model="export")
    printed = capsys.readouterr().out
    assert "may have been trained on them" in printed and "held-out" not in printed
    assert results(tmp_path / "other")[0]["scored"][0]["held_out"] is False


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["bytes", "openai-community/gpt2", "google-t5/t5-small"])
def test_questions_that_were_trained_on_are_not_graded(tmp_path, tokenizer):
    rows = [{"question": f" What is {n}? ", "answer": n} for n in range(60)]
    for name, part in {"a.jsonl": rows[:50], "b.jsonl": rows}.items():
        (tmp_path / name).write_text("\n".join(map(json.dumps, part)))
    chosen = {"task": "pairs", "tokenizer": tokenizer, "validation_share": 0.2, "separator": " "}
    task = data.DataSettings(path=tmp_path / "a.jsonl", **chosen)
    prepared = task.prepare()
    provenance = Provenance.from_bytes(Provenance().after(task, prepared).to_bytes())
    graded = dataclasses.replace(task, gsm8k=str(tmp_path / "b.jsonl"))
    options = SampleOptions(sampler=Sampler())
    (scored,) = Evaluator(EvalSettings(), graded, options, prepared.codec, provenance, None).scored
    assert (scored.left_out, scored.examples) == (len(prepared.train), 60 - len(prepared.train))

    reshuffled = (task := dataclasses.replace(task, seed=5)).prepare()
    split = tasks.provenance.held_out(task, reshuffled, provenance).split
    rows = [{*map(bytes, s.take(range(len(s))).tokens)} for s in (split, prepared.train)]
    assert len(split) < len(reshuffled.validation) and not rows[0] & rows[1]


@pytest.mark.slow
def test_a_run_is_scored_on_its_own_data_or_refuses_once_its_corpus_has_changed(here):
    (here / "corpus.txt").write_text(CORPUS[2000:] + CORPUS[:2000])
    assert (
        sflm_jax.evaluate("run")["validation_loss"] == logged(here / "run")[-1]["validation_loss"]
    )
    shutil.rmtree("cache")
    with pytest.raises(UserError, match="not the data that this model was trained with"):
        sflm_jax.evaluate("run")
    sflm_jax.export("run", "export")
    assert str(here).encode() not in b"".join(p.read_bytes() for p in (here / "export").iterdir())
    for model in ("run", "export"):
        with pytest.raises(UserError, match="it occurs in the training data"):
            sflm_jax.evaluate("run", {"data.path": "corpus.txt", "data.length": 16}, model=model)


@pytest.mark.slow
def test_a_larger_share_of_the_same_corpus_adds_no_training_text(here):
    split = held_out(workdir="run", overrides={"data.validation_share": 0.5}).split
    texts = [bytes(row[1:-1].tolist()).decode() for row in split.take(range(len(split))).tokens]
    assert len(texts) >= 13 and not any(text in CORPUS[:3800] for text in texts)


@pytest.mark.slow
def test_results_on_different_data_are_all_kept_and_say_what_they_scored(here, capsys):
    for seed in (1, 2):
        (here / "other.txt").write_text(prose(4000, seed))
        sflm_jax.evaluate("run", {"data.path": here / "other.txt"})
    assert "other.txt (not the model's own data)" in capsys.readouterr().out
    scored = [result["scored"][0] for result in results(here / "run")]
    assert len({part["fingerprint"] for part in scored}) == 3
    assert sorted("other.txt" in part["name"] for part in scored) == [False, True, True]


@pytest.mark.slow
def test_a_read_only_run_prints_its_figures(here, capsys, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("sflm_jax.runtime.paths.write_atomically", refuse)
    assert main.main(["--workdir=run", "--mode=eval"]) == 0
    out, err = capsys.readouterr()
    assert f"{logged(here / 'run')[-1]['validation_loss']:.4f}" in out and "not saved" in err


@pytest.mark.slow
def test_a_finished_run_shows_the_figures_of_the_settings_given(here, capsys):
    before, change = logged(here / "run"), {"sample.seed": 5}
    sflm_jax.train(workdir="run", overrides=change | {"train.report": True})
    printed = capsys.readouterr().out
    figure = sflm_jax.evaluate("run", change)["validation_loss"]
    assert abs(figure - before[-1]["validation_loss"]) > 1e-3 and logged(here / "run") == before
    report = (here / "run" / "report.html").read_text()
    assert sflm_jax.evaluate("run")["validation_loss"] == before[-1]["validation_loss"]
    assert f"{figure:.4f}" in printed and f"{figure:.4f}" in report and "seed=5" in report


@pytest.mark.slow
def test_a_sweep_does_not_show_the_figure_of_a_corpus_that_was_replaced(here):
    training = TINY | {"data.path": "corpus.txt", "data.cache_dir": "cache"}
    table = Table("text", {"row": Row("run", training, 0)})

    def run_sweep():
        list(sweep.sweep(table, epath.Path(here), {}))
        return json.loads((here / "results" / "row.json").read_text())["metrics"]

    loss = logged(here / "run")[-1]["validation_loss"]
    assert run_sweep()["validation_loss"] == loss
    (here / "corpus.txt").write_text(prose(4000, 1))
    with pytest.raises(UserError, match="the files have changed"):
        run_sweep()
    shutil.rmtree(here / "run" / "checkpoints")
    with pytest.raises(UserError, match="no checkpoint to evaluate"):
        run_sweep()


@pytest.mark.slow
def test_a_run_keeps_the_examples_that_an_earlier_release_read_from_its_files(here, caplog):
    (here / "corpus.txt").write_text(CORPUS + "As if it were now read in another way.")
    shutil.rmtree(here / "run" / "checkpoints" / "12")
    before = logged(here / "run")[-1]["loss"]
    with pytest.raises(UserError, match="the files have changed"):
        sflm_jax.train(workdir="run")
    (manifest,) = [
        p for p in here.glob("cache/text-*/manifest.json") if '"count": 4001' in p.read_text()
    ]
    manifest.write_text(manifest.read_text().replace('"reader": 2', '"reader": 1'))
    sflm_jax.train(workdir="run", overrides={"data.path": here / "corpus.txt"})
    assert logged(here / "run")[-1]["loss"] == before and "earlier release" in caplog.text


@pytest.mark.slow
def test_a_corpus_of_repeats_trains_and_prints_no_validation_figure(tmp_path, capsys):
    (tmp_path / "same.jsonl").write_text('{"text": "the same again"}\n' * 200)
    settings = tiny(tmp_path, data__path=tmp_path / "same.jsonl", train__steps=12)
    assert main.main(["--config=text", f"--workdir={tmp_path / 'run'}", *flags(settings)]) == 0
    assert "No validation figures" in capsys.readouterr().out
    assert "validation_loss" not in logged(tmp_path / "run")[-1]


def test_symmetries_of_small_grids_are_not_called_held_out(sudoku):
    for augment in (False, True):
        task = dataclasses.replace(Job(workdir="run").settings().task, augment=augment)
        assert Provenance(complete=True).after(task, task.prepare()).complete != augment


def test_a_model_of_unknown_data_stays_so_when_exported(tmp_path):
    sflm_jax.export(REFERENCE / "duo.ckpt", tmp_path)
    assert not sflm_jax.load(tmp_path).provenance.complete


@needs_shared
def test_the_authors_models_are_not_scored_on_our_split_of_their_programs(tmp_path):
    theirs = SHARED.parent / "reference" / "released" / "tinygsm_sflm_arch.ckpt"
    rows = [json.dumps({"question": prose(9, n), "code": "pass"}) for n in range(400)]
    for name, scored in {"Tiny-GSM.jsonl": False, "mine.jsonl": True}.items():
        (tmp_path / name).write_text("\n".join(rows))
        overrides = {"data.path": tmp_path / name, "eval.gsm8k": None}
        assert bool(held_out(model=theirs, config="tinygsm", overrides=overrides).split) == scored
