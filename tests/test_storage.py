"""The authors' checkpoints, exports, and the formats that every release must open."""

import collections
import datetime
import enum
import functools
import io
import json
import pickle
import random
import re
import shutil
import sys
import zipfile
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from support import REFERENCE, SHARED, assert_trees_close, reference, snapshot

import sflm_jax
from sflm_jax import UserError, storage
from sflm_jax.commands.jobs import Job
from sflm_jax.commands.trained import Trained
from sflm_jax.options import parsing
from sflm_jax.storage.torch_zip import TorchZip

RELEASED = SHARED.parent / "reference" / "released"


def edited(folder, name, edit):
    """A copy of a reference checkpoint whose pickle has been changed."""
    path = folder / "edited.ckpt"
    with zipfile.ZipFile(REFERENCE / f"{name}.ckpt") as old, zipfile.ZipFile(path, "w") as new:
        for entry in old.namelist():
            content = old.read(entry)
            new.writestr(entry, edit(content) if entry.endswith("data.pkl") else content)
    return path


def text(value):
    """A string as pickle protocol 2 writes it."""
    return b"X" + len(value).to_bytes(4, "little") + value.encode()


def test_reading_needs_no_pytorch():
    sflm_jax.load(REFERENCE / "mdlm.ckpt")
    assert not {"torch", "omegaconf"} & sys.modules.keys()


def with_extra(pickled):
    """An edit that makes the pickle build one more object first, from these opcodes."""
    return lambda data: pickled + pickle.POP + data


def assert_same_model(found, name):
    original = storage.read_model(REFERENCE / f"{name}.ckpt")
    assert found.spec.to_dict() == original.spec.to_dict()
    assert_trees_close(found.params, original.params, 0)


@pytest.mark.parametrize(
    "call", ["os\nmkdir", "os\nsystem", "builtins\nexec", "transformers\nos.mkdir", "this\ns"]
)
def test_nothing_that_a_file_names_is_imported_or_run(tmp_path, call):
    marker = str(tmp_path / "made")
    argument = {"system": f"mkdir {marker}", "exec": f"open({marker!r}, 'w')"}
    argument = text(argument.get(call.split()[1], marker))
    name = call.encode() + b"\n"
    for pickled in (b"c" + name + argument + b"\x85R", b"(" + argument + b"i" + name):
        assert_same_model(storage.read_model(edited(tmp_path, "mdlm", with_extra(pickled))), "mdlm")
    assert not (tmp_path / "made").exists() and "this" not in sys.modules


class Colour(enum.Enum):
    RED = 1


class Slotted:
    __slots__ = ("a",)

    class Nested(list):
        def __getnewargs_ex__(self):
            return (), {"cls": 1}


class Bag(set):
    pass


@pytest.mark.parametrize("protocol", range(6))
def test_objects_of_any_kind_beside_the_weights_are_passed_over(tmp_path, protocol):
    slotted = Slotted()
    slotted.a = slotted
    objects = [
        {Colour.RED: Bag([Colour.RED]), Path("a"): frozenset([len])},
        [collections.deque([1, 2]), collections.defaultdict(list, a=[1]), collections.Counter("a")],
        [functools.partial(print, 1), "a".join, re.compile("a"), random.Random(0), ValueError(1)],
        [np.ones(3), np.random.default_rng(0), datetime.datetime.now(datetime.UTC), b"\xff"],
        [slotted, Slotted.Nested([1]), Slotted.Nested([1, 2])] if protocol > 1 else [],
    ]
    extra = pickle.dumps(objects, protocol)[:-1]
    assert_same_model(storage.read_model(edited(tmp_path, "mdlm", with_extra(extra))), "mdlm")


def test_a_flipped_bit_is_refused_or_changes_nothing(tmp_path):
    whole, rng = (REFERENCE / "sflm_arch.ckpt").read_bytes(), random.Random(0)
    with zipfile.ZipFile(REFERENCE / "sflm_arch.ckpt") as archive:
        pickled = next(i for i in archive.infolist() if i.filename.endswith("data.pkl"))
        start, directory = whole.index(archive.read(pickled)), archive.start_dir
    regions = [(start, start + pickled.file_size), (0, len(whole)), (directory, len(whole))]
    for low, high in regions * 10:
        damaged = bytearray(whole)
        damaged[rng.randrange(low, high)] ^= 1 << rng.randrange(8)
        (tmp_path / "bad.ckpt").write_bytes(damaged)
        try:
            assert_same_model(storage.read_model(tmp_path / "bad.ckpt"), "sflm_arch")
        except UserError as error:
            assert low != start or "Bad CRC-32" in str(error)
        else:
            assert low != start


ABSENT = object()


def configured(monkeypatch, name, changes):
    """A reference checkpoint, read as if its config had these values."""
    with (REFERENCE / f"{name}.ckpt").open("rb") as file:
        saved = TorchZip(file).content
    for key, value in changes.items():
        group, leaf = key.split(".")
        options = saved["hyper_parameters"]["config"].state["_content"][group].state["_content"]
        options[leaf] = value
        if value is ABSENT:
            del options[leaf]
    with monkeypatch.context() as patch:
        patch.setattr(TorchZip, "content", saved)
        return storage.read_model(REFERENCE / f"{name}.ckpt")


def without(keys):
    return dict.fromkeys(keys.split(), ABSENT)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        # Older files.
        ("sflm_inverted", without("algo.invert_time_convention noise.alpha_max noise.adaptive")),
        ("sflm_arch", without("algo.invert_time_convention noise.alpha_min model.mlp_type")),
        ("flm", without("model.softcap algo.cap_value")),
        ("duo", without("noise.alpha_min noise.alpha_max algo.T") | {"noise.eps": 0}),
        # Options that the method never reads.
        ("ar", {"noise.type": "cosine-squared", "noise.eps": 0.1, "algo.T": 1000}),
        ("flm_caps", {"noise.eps": 0.1, "noise.alpha_max": 0.5, "algo.temp": "${eval:1+1}"}),
        ("mdlm", {"algo.t_max": 0.9, "model.mlp_type": "swiglu", "algo.temp": 2}),
        ("candi", {"model.softcap": 50}),
        # Interpolations.
        ("duo", {"model.n_heads": "${.n_blocks}"}),
        ("duo", {"model.cond_dim": "${algo.a}", "algo.a": "${..data.a}", "data.a": 16}),
    ],
)
def test_configs_that_mean_the_same_give_the_same_model(monkeypatch, name, changes):
    assert_same_model(configured(monkeypatch, name, changes), name)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mdlm", {"model.softcap": 50}, "softcap=50"),
        ("duo", {"noise.eps": 0.1}, "eps=0.1"),
        ("candi", {"algo.temp": 2}, "temp=2"),
        ("sflm_dit", {"noise.type": "gumbel"}, "gumbel"),
        ("flm", {"model.softcap": "${eval:5*10}"}, "model.softcap is .*only their code"),
        ("flm", {"model.softcap": "${.gone}"}, "no model.gone"),
        ("ar", without("model.n_heads"), "no model.n_heads"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(monkeypatch, name, changes, message):
    with pytest.raises(UserError, match=message):
        configured(monkeypatch, name, changes)


def test_a_sudoku_model_names_the_puzzles_of_its_run(monkeypatch):
    changes = {"model.length": 180, "data.difficulty": "medium", "data.data_seed": 7}
    puzzles = {"size": 9, "clues": 35, "train_puzzles": 48_000, "validation_puzzles": 2000}
    stored = configured(monkeypatch, "duo", changes)
    assert stored.settings == parsing.flatten(
        {"task": "sudoku", "seed": 7, "sudoku": puzzles}, "data."
    )
    assert (stored.provenance.unhashed.seed, stored.provenance.complete) == (7, True)
    assert configured(monkeypatch, "duo", changes | without("data.num_train")).settings == {}
    assert storage.read_model(REFERENCE / "duo.ckpt").settings == {}  # No puzzle fits 24 tokens.

    monkeypatch.setattr(storage, "read_model", lambda *_, **__: stored)
    assert Trained(Job(), "theirs").settings.task.clues == 35
    assert Trained(Job(config="sudoku"), "theirs").settings.task.clues == 30


@pytest.mark.skipif(not RELEASED.is_dir(), reason=f"no checkpoints at {RELEASED}")
def test_files_of_the_released_kinds_load_with_no_option():
    flm, sflm = (
        storage.read_model(RELEASED / f"{name}.ckpt").spec
        for name in ("owt_flm", "tinygsm_sflm_arch")
    )
    assert (flm.method.attention_cap, flm.method.logit_cap) == (50, 30)
    assert (flm.codec.task, flm.codec.length, flm.codec.vocabulary.size) == ("text", 1024, 50_258)
    assert (sflm.codec.task, sflm.codec.length, sflm.backbone.name) == ("pairs", 512, "sarch")
    assert (sflm.method.alpha_max, sflm.method.adaptive) == (0.121, True)


def test_files_that_are_cut_short_or_of_another_kind_are_refused(tmp_path):
    whole, other_zip = (REFERENCE / "duo.ckpt").read_bytes(), io.BytesIO()
    np.savez(other_zip, a=np.zeros(3))
    for content in (
        b"",
        whole[: len(whole) // 2],
        b"hello",
        pickle.dumps({}),
        other_zip.getvalue(),
    ):
        (tmp_path / "bad.ckpt").write_bytes(content)
        with pytest.raises(UserError, match=r"Cannot load .*bad\.ckpt: it is (cut short|a zip)"):
            sflm_jax.load(tmp_path / "bad.ckpt")
    with pytest.raises(UserError, match="no such file"):
        sflm_jax.load(tmp_path / "missing")
    with pytest.raises(UserError, match="neither a checkpoint nor an export"):
        sflm_jax.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (
            "duo",
            "backbone.output_layer.linear.bias",
            "backbone.extra.bias",
            r"extra\.bias should be absent",
        ),
        ("duo", "duo_base", "sedd", "'sedd' is not one of"),
        ("sflm_arch", "gelu", "swiglu", "mlp_type='swiglu'"),
    ],
)
def test_weights_or_options_that_do_not_fit_are_named(tmp_path, name, old, new, message):
    with pytest.raises(UserError, match=message):
        sflm_jax.load(edited(tmp_path, name, lambda data: data.replace(text(old), text(new))))


def test_a_compiled_model_with_a_hub_tokenizer_object_loads(tmp_path):
    def edit(data):
        data = data.replace(
            b"dataloader\nSudokuTokenizer", b"transformers.models.gpt2\nGPT2TokenizerFast"
        )
        name = "backbone.output_layer.linear.bias"
        return data.replace(text(name), text(name.replace(".", "._orig_mod.", 1)))

    lm, theirs = sflm_jax.load(edited(tmp_path, "duo", edit)), reference("duo")[1]
    np.testing.assert_allclose(
        lm.logits(theirs["noisy"], theirs["alpha"]), theirs["logits_ema"], atol=1e-4
    )


def test_flm_caps_can_be_chosen_on_import(tmp_path):
    sflm_jax.export(REFERENCE / "flm.ckpt", tmp_path, {"method.flm.logit_cap": 30})
    assert sflm_jax.load(tmp_path).method.logit_cap == 30
    lm = sflm_jax.load(REFERENCE / "flm_caps.ckpt", method_options={"attention_cap": None})
    theirs = reference("flm_caps")[1]
    assert (lm.method.attention_cap, lm.method.logit_cap) == (None, 30)
    assert np.abs(lm.logits(theirs["noisy"], theirs["alpha"]) - theirs["logits_ema"]).max() > 1e-4


def test_hub_paths_fetch_a_checkpoint_or_an_export(tmp_path, monkeypatch):
    shutil.copytree(REFERENCE, tmp_path / "me/models/runs")
    sflm_jax.export(REFERENCE / "duo.ckpt", tmp_path / "me/models/duo")
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda repo, name: (tmp_path / repo / name).resolve(strict=True),
    )
    assert sflm_jax.load("hf://me/models/runs/mdlm.ckpt").spec.method_name == "mdlm"
    assert sflm_jax.load("hf://me/models/duo").spec.method_name == "duo"
    with pytest.raises(UserError, match=r"Cannot get hf://me/models/none\.ckpt"):
        sflm_jax.load("hf://me/models/none.ckpt")


@pytest.mark.parametrize(
    "name", ["sflm_arch", "sflm_inverted", "ar", "mdlm", "duo", "flm_caps", "candi"]
)
def test_an_export_gives_the_same_samples_from_anywhere(tmp_path, name):
    sflm_jax.export(REFERENCE / f"{name}.ckpt", tmp_path / "here")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert {path.suffix for path in moved.iterdir()} == {".safetensors", ".json", ".md"}
    for ema in (True, False):
        original, copy = reference(name, ema)[0], sflm_jax.load(moved, ema, precision="float32")
        assert copy.weights == ("ema" if ema else "raw") and copy.method == original.method
        np.testing.assert_array_equal(
            *(lm.generate([[], [1]], steps=4).tokens for lm in (original, copy))
        )


def test_an_export_writes_over_nothing(tmp_path):
    sflm_jax.export(REFERENCE / "duo.ckpt", tmp_path / "out")
    before = snapshot(tmp_path)
    sflm_jax.export(REFERENCE / "duo.ckpt", tmp_path / "out")
    with pytest.raises(UserError, match="holds other files"):
        sflm_jax.export(REFERENCE / "mdlm.ckpt", tmp_path / "out")
    assert snapshot(tmp_path) == before


def test_a_damaged_or_newer_export_is_refused(tmp_path):
    sflm_jax.export(REFERENCE / "duo.ckpt", tmp_path)  # An empty folder may be named.
    saved = json.loads((tmp_path / "sflm_jax.json").read_text())
    for change, message in [
        ({"format_version": 2}, "format version 2"),
        (
            {"model": saved["model"] | {"width": 64}},
            r"should be \(2, 64, 64\) but is \(2, 32, 32\)",
        ),
        (
            {"codec": {"task": "sudoku", "size": 6, "in_place": False}},
            r"head_bias should be \(9,\)",
        ),
    ]:
        (tmp_path / "sflm_jax.json").write_text(json.dumps(saved | change))
        with pytest.raises(UserError, match=message):
            sflm_jax.load(tmp_path)
    (tmp_path / "ema.safetensors").write_bytes((tmp_path / "ema.safetensors").read_bytes()[:999])
    with pytest.raises(UserError, match="damaged or incomplete"):
        sflm_jax.load(tmp_path)
