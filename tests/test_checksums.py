"""Damaged weights never load."""

import random
import shutil

import jax
import numpy as np
import pytest
from support import ROOT, assert_trees_close

import sflm_jax
from sflm_jax import UserError, storage
from sflm_jax.storage.checksums import checksum


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The oldest run, continued and exported by this release."""
    folder = shutil.copytree(ROOT / "tests/formats/1", tmp_path_factory.mktemp("sums") / "1")
    more = {"train.steps": 8, "data.cache_dir": folder / "data", "train.report": False}
    sflm_jax.train(workdir=folder / "run", overrides=more)
    sflm_jax.export(folder / "run", folder / "new")
    return folder


@pytest.mark.usefixtures("platform")
def test_a_checksum_is_the_same_on_devices_and_changes_with_any_bit_or_swap():
    rng = np.random.default_rng(0)
    tree = [rng.random((2, 3, 4), np.float32), np.int32(7), rng.random((2, 2)) < 0.5]
    where = jax.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P())
    sums = [checksum(tree)]
    assert checksum(jax.device_put(tree, where)) == sums[0]
    for bit in range(24 * 32):
        flipped = tree[0].copy()
        flipped.view(np.uint32).flat[bit // 32] ^= np.uint32(1 << bit % 32)
        sums.append(checksum([flipped, *tree[1:]]))
    sums += [checksum([np.flip(tree[0], axis), *tree[1:]]) for axis in range(3)]
    assert len(set(sums)) == len(sums)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "files"),
    [
        ("run", "checkpoints/8/ema/**/d/*"),
        ("run", "checkpoints/8/about/metadata"),
        ("new", "[es]*.safetensors"),
        ("new", "*.json"),
    ],
)
def test_a_flipped_bit_is_refused_unless_nothing_reads_it(saved, tmp_path, model, files):
    copy, rng = shutil.copytree(saved / model, tmp_path / model), random.Random(0)
    whole, paths, by_checksum = storage.read_model(copy), sorted(copy.glob(files)), 0
    places = [(path, offset) for path in paths for offset in range(path.stat().st_size)]
    rng.shuffle(places)
    # Orbax's files differ from run to run, and its own checks catch many flips. So go on past
    # twelve until a flip is left for the checksum to catch.
    for done, (path, offset) in enumerate(places):
        if done >= 12 and by_checksum:
            break
        content = bytearray(original := path.read_bytes())
        content[offset] ^= 1
        path.write_bytes(content)
        try:
            found = storage.read_model(copy)
        except UserError as error:
            by_checksum += "checksum" in str(error)
        else:
            assert_trees_close(
                (found.params, found.schedule_table), (whole.params, whole.schedule_table), 0
            )
            assert (found.spec.to_dict(), found.settings) == (whole.spec.to_dict(), whole.settings)
            assert found.provenance.to_bytes() == whole.provenance.to_bytes()
        path.write_bytes(original)
    assert by_checksum


@pytest.mark.slow
@pytest.mark.parametrize("item", ["params", "optimizer", "schedule"])
def test_a_run_does_not_resume_from_a_changed_item(saved, tmp_path, item):
    run = shutil.copytree(saved / "run", tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "8" / item)
    shutil.copytree(run / "checkpoints" / "4" / item, run / "checkpoints" / "8" / item)
    with pytest.raises(UserError, match=f"{item}/ does not match its checksum"):
        sflm_jax.train(workdir=run)


@pytest.mark.slow
def test_an_export_with_windows_line_ends_loads(saved, tmp_path):
    copy = shutil.copytree(saved / "new", tmp_path / "new")
    for path in copy.glob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert storage.read_model(copy).step == 8


@pytest.mark.slow
def test_exporting_into_the_run_does_not_advise_removing_it(saved):
    with pytest.raises(UserError, match="new or empty folder") as raised:
        sflm_jax.export(saved / "run", saved / "run")
    assert "emove" not in str(raised.value)
