"""The authors' checkpoints, exports, and the formats that every release must open."""

import io
import json
import pickle
import shutil
import sys
import zipfile

import huggingface_hub
import numpy as np
import pytest
from support import REFERENCE, reference, snapshot

import sflm_jax
from sflm_jax import UserError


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


@pytest.mark.parametrize(
    "call",
    ["os\nmkdir", "pathlib\nPath", "builtins\neval", "transformers\nos.mkdir", "torch\nload"],
)
def test_a_callable_outside_the_allow_list_is_refused_and_not_run(tmp_path, call):
    marker = tmp_path / "made"
    payload = b"\x80\x02c" + call.encode() + b"\n" + text(str(marker)) + b"\x85R."
    with pytest.raises(UserError, match=f"{call.replace(chr(10), '.')}, which is not on the allow"):
        sflm_jax.load(edited(tmp_path, "mdlm", lambda _: payload))
    assert not marker.exists()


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
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda repo, **_: tmp_path / repo)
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
