"""Without a `data.length`, the `pairs` config takes the one that its data needs."""

import json
from pathlib import Path

import pytest

import sflm_jax
from sflm_jax import UserError, data
from sflm_jax.commands.jobs import Job

SMALL = {"data.path": "a.csv", "data.validation_path": "b.csv", "method.name": "ar"}
SMALL |= {"model.width": 8, "model.depth": 1, "model.heads": 1, "optimizer.name": "adamw"}
SMALL |= {"train.steps": 1, "train.batch_size": 4, "train.report": False, "eval.validation": False}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a.csv", *map(str, range(100)))
    write("b.csv", "x")


def write(name, *questions):
    Path(name).write_text("question,answer\n" + "".join(f"{x},yes\n" for x in questions))


def length(**keys):
    flags = {f"data.{key}": x for key, x in ({"path": "a.csv"} | keys).items()}
    return Job(config="pairs", overrides=flags).settings().task.codec().length


@pytest.mark.parametrize(("size", "expected"), [(1, 8), (6, 12), (7, 16), (100, 108)])
def test_the_longest_pair_of_either_file_just_fits(size, expected):
    write("b.csv", "x" * size)
    assert length(validation_path="b.csv") == length(path="*.csv") == expected
    prepared = data.DataSettings(task="pairs", path="*.csv", length=None).prepare()
    assert (prepared.codec.length, len(prepared.train) + len(prepared.reserved)) == (expected, 101)


def test_a_named_length_wins_and_a_stray_document_is_left_out(caplog):
    write("b.csv", "x" * 2000)
    assert (length(length=64), length(path="*.csv")) == (64, 8)
    data.DataSettings(task="pairs", path="*.csv", length=None).prepare()
    assert "100 of the 101 pairs" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"), [({"task": "text"}, "Give a number"), ({"path": None}, "no data to fit")]
)
def test_a_length_that_cannot_be_fitted_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        length(**keys)


@pytest.mark.slow
def test_a_run_records_its_length_and_all_that_follows_keeps_it(capsys):
    write("b.csv", "x" * 6)
    sflm_jax.train("pairs", "run", SMALL)
    assert "100 examples of 12 tokens" in capsys.readouterr().out
    assert json.loads(Path("run/run.json").read_text())["settings"]["data"]["length"] == 12
    write("b.csv", "x")  # The data now needs 8.
    assert sflm_jax.train("pairs", "run", SMALL | {"train.steps": 2}).codec.length == 12
    tuned = Job(config="pairs", workdir="tuned", overrides=SMALL | {"train.init_from": "run"})
    assert tuned.settings().task.length == 12
    other = {"data.path": "a.csv", "eval.validation": False}
    write("a.csv", *map(str, range(100, 200)))
    assert sflm_jax.evaluate(None, other, config="pairs", model="run")["exact_match_tried"]
