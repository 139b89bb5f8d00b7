"""`data.validation_path`: a file that is never trained on, and is scored whole."""

import json
import shutil

import numpy as np
import pytest
from support import ROOT, prose

import sflm_jax
from sflm_jax import UserError, data
from sflm_jax.commands.jobs import Job
from sflm_jax.commands.trained import Trained
from sflm_jax.evaluation.evaluator import EvalSettings, Evaluator
from sflm_jax.tasks import codec_to_dict
from sflm_jax.tasks.provenance import Provenance, held_out
from sflm_jax.training.workdir import resumed_data

HASHED = ROOT / "tests" / "formats" / "1-hashed"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()


def write(name, texts=(), rows=()):
    with open(name, "w") as file:
        file.writelines(json.dumps(x) + "\n" for x in [*({"text": t} for t in texts), *rows])


def scored(split, codec):
    """The text of the scored positions, without each example's BOS and EOS."""
    tokens, mask = (x[:, 1:-1] for x in split.take(range(len(split))))
    return codec.tokenizer.spell_documents(tokens[mask])


def prepare(**keys):
    task = data.DataSettings(**{"path": "data", "validation_path": "data/b.jsonl"} | keys)
    prepared = task.prepare()
    return prepared, held_out(task, prepared, Provenance(complete=True).after(task, prepared))


@pytest.mark.parametrize("size", [1, 12, 13, 14, 27, 100])
def test_all_the_path_is_trained_on_and_each_token_of_the_file_is_scored_once(size):
    write("data/a.jsonl", [training := prose(14 * 20 - 1)])
    write("data/b.jsonl", [validation := prose(size, 1), "z"])
    prepared, found = prepare(length=16, max_documents=1 if size == 100 else None)
    assert scored(prepared.train, prepared.codec) == [training, ""]
    assert scored(found.split, prepared.codec) == [validation, "z", ""]
    assert (found.name, found.left_out) == ("data/b.jsonl", 0)


def test_a_file_shorter_than_an_example_is_not_scored_on_its_padding():
    write("data/a.jsonl", [prose(200)])
    write("data/b.jsonl", ["abc"])
    np.testing.assert_array_equal(prepare(length=8)[1].split.take([0]).mask, [[1] * 5 + [0] * 3])


def test_text_that_was_trained_on_is_left_out_and_counted(caplog):
    write("data/a.jsonl", [training := prose(1000), "hi"])
    write("data/b.jsonl", [new := prose(30, 1), "hi"])
    prepared, found = prepare(length=64)
    assert scored(found.split, prepared.codec) == [new, ""] and found.left_out == 1
    assert "Not scoring 3 of the 34 tokens" in caplog.text
    write("data/b.jsonl", [prose(62, 1) + training[100:200]])
    prepared, found = prepare(length=64)
    assert scored(found.split, prepared.codec) == [prose(62, 1)] and found.left_out == 2
    write("data/b.jsonl", [training])
    assert not prepare(length=64)[1].split


def test_pairs_are_held_out_by_file_beside_a_file_of_problems(caplog):
    def pairs(name, *questions):
        write(f"data/{name}.jsonl", rows=[{"question": x, "answer": "#### 1"} for x in questions])

    pairs("a", *map(str, range(100)))
    pairs("b", "new", "7", "much too long to fit")
    pairs("c", "problem")
    keys = {"data.task": "pairs", "data.length": 20, "data.path": "data"}
    keys |= {"data.validation_path": "data/b.jsonl", "eval.gsm8k": "data/c.jsonl"}
    task = Job(config=sflm_jax.default_config(), overrides=keys).settings().task
    prepared = task.prepare()
    found = held_out(task, prepared, Provenance().after(task, prepared))
    assert len(prepared.train) == 100 and found.left_out == 1
    assert [*map(prepared.codec.decode, found.split.all().tokens)] == ["new\n#### 1"]
    assert "2 of the 3 pairs in data/b.jsonl fit" in caplog.text


def test_a_run_resumes_with_another_validation_file_but_not_with_other_training_data():
    def settings(validation):
        keys = {"data.path": "data", "data.validation_path": validation}
        return Job(config="text", overrides=keys).settings()

    write("data/a.jsonl", [prose(1000)])
    write("data/b.jsonl", [prose(300, 1)])
    first = (before := settings("data/b.jsonl")).task.prepare()
    metadata = {"settings": before.to_dict(), "data": first.fingerprint, "checksums": {}}
    metadata["spec"] = {"codec": codec_to_dict(first.codec)}
    write("data/b.jsonl", [prose(600, 2)])
    assert len(resumed_data("run", metadata, before).validation) == 5
    write("other.jsonl", ["b.jsonl would now be trained on"])
    for validation in ("other.jsonl", None):
        with pytest.raises(UserError, match="other data"):
            resumed_data("run", metadata, settings(validation))


@pytest.mark.parametrize("key", ["validation_share", "validation_documents"])
def test_a_setting_of_the_split_is_refused_beside_a_file(key):
    with pytest.raises(UserError, match=f"{key} would have no effect"):
        flags = {"data.validation_path": "b.txt", f"data.{key}": 0.5 if "share" in key else 2}
        Job(config="text", overrides=flags).settings()


@pytest.mark.parametrize(("limit", "count"), [(None, "5"), (9, "5"), (2, "2 of the 5")])
def test_the_message_names_the_file_and_says_how_much_of_it_was_scored(limit, count):
    write("data/a.jsonl", [prose(200)])
    write("data/b.jsonl", [prose(14 * 5 - 1, 1)])
    prepared, found = prepare(length=16)
    options = Job(config="text").settings().sample
    known = Provenance(complete=True)
    task = data.DataSettings()
    evaluator = Evaluator(EvalSettings(examples=limit), task, options, prepared.codec, known, found)
    assert str(*evaluator.scored) == f"Scored {count} held-out example(s) of data/b.jsonl."


@pytest.mark.parametrize("files", ["data/b*.jsonl", "data/b[12].jsonl", "data/**/b?.jsonl"])
def test_all_the_files_of_a_glob_are_scored_and_none_is_trained_on(files):
    texts = {name: prose(14 * 3 - 1, seed) for seed, name in enumerate(["a", "b1", "b2"])}
    for name, text in texts.items():
        write(f"data/{name}.jsonl", [text])
    shutil.copy("data/b2.jsonl", "data/copy.jsonl")
    prepared, found = prepare(length=16, validation_path=files)
    assert scored(prepared.train, prepared.codec) == [texts["a"], ""]
    assert scored(found.split, prepared.codec) == [texts["b1"], texts["b2"], ""]


def test_a_missing_or_empty_file_is_refused():
    write("data/a.jsonl", [prose(1000)])
    with pytest.raises(UserError, match=r"no file at data/b\.jsonl"):
        prepare()
    write("data/b.jsonl", [""])
    with pytest.raises(UserError, match=r"data/b\.jsonl holds no text"):
        prepare()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"data.length": 99}, "cannot change to 99"),
        ({"data.path": "a.txt"}, r"data\.path would have no effect"),
    ],
)
def test_evaluation_refuses_data_settings_that_it_cannot_follow(flags, message):
    with pytest.raises(UserError, match=message):
        sflm_jax.evaluate(model=HASHED / "export", overrides={"data.validation_path": "b"} | flags)


def test_only_a_limit_that_the_command_names_cuts_the_file_short():
    def limit(flags):
        return Trained(
            Job(config="text", overrides=flags), HASHED / "export"
        ).settings.eval.examples

    file = {"data.validation_path": "b.txt"}
    assert [limit({}), limit(file), limit(file | {"eval.examples": 256})] == [256, None, 256]


@pytest.mark.slow
def test_a_run_its_export_and_the_loaded_model_score_a_file_alike(tmp_path):
    shutil.copytree(HASHED / "run", "run")  # Without its corpus.
    lm = sflm_jax.load("run")
    width = lm.codec.length - 2
    write("b.jsonl", [prose(300 * width + 4, 99)])
    assert Trained(Job(workdir="run"), None).settings.eval.examples == 256
    flags = {"data.validation_path": "b.jsonl", "eval.draws": 1}
    first = sflm_jax.evaluate("run", flags)
    assert sflm_jax.evaluate(model=HASHED / "export", overrides=flags) == first
    assert sflm_jax.evaluate(model=lm, overrides=flags) == first
    (saved,) = (tmp_path / "run" / "eval").glob("*.json")
    (record,) = json.loads(saved.read_text())["scored"]
    assert record["name"].endswith("b.jsonl") and record["examples"] == 301 and record["held_out"]
    with pytest.raises(UserError, match="loaded already"):
        sflm_jax.evaluate(model=lm, overrides=flags | {"sample.ema": False})
