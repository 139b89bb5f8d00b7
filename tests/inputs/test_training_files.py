"""What is trained on, and that none of it is held out."""

import dataclasses
import gzip
import json
import os
import random
import shutil

import numpy as np
import pytest
from support import SHARED, needs_shared, prose

from sflm_jax import UserError, data, tasks
from sflm_jax.inputs import seen
from sflm_jax.tasks import prepared as preparation
from sflm_jax.tasks.provenance import Provenance, held_out
from sflm_jax.tasks.text import task as text_task

DOCUMENTS = [prose(200, seed) for seed in range(60)]
LINES = [prose(45, seed) for seed in range(200)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def documents(texts):
    return lines({"text": text} for text in texts)


def pairs(numbers):
    return lines({"question": prose(9, n), "answer": f"#### {n}"} for n in numbers)


def text_of(split):
    return bytes(t for t in split.take(range(len(split))).tokens[:, 1:-1].flat if t < 256).decode()


@pytest.fixture
def prepare(tmp_path):
    """Writes the files into a folder, and prepares it or a path inside it. Keeps the `task`."""

    def make(files, path="", evaluated=None, **options):
        for name, content in files.items():
            (file := tmp_path / "corpus" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        options = {"length": 34, "cache_dir": tmp_path / "cache"} | options
        task = data.DataSettings(path=tmp_path / "corpus" / path, **options)
        make.task = dataclasses.replace(task, gsm8k=evaluated) if evaluated else task
        return make.task.prepare()

    return make


@pytest.mark.parametrize(
    ("first", "copies"),
    [
        ("a.jsonl", {"a.jsonl.gz": gzip.compress(documents(DOCUMENTS).encode())}),
        ("a.jsonl", {"z/b.ndjson": documents(DOCUMENTS).replace("\n", "\r\n")}),
        ("a.txt", {"a (1).txt": "\n".join(DOCUMENTS), "b.txt": "\r\n".join(DOCUMENTS) + "\r\n"}),
    ],
)
def test_a_file_counts_once(prepare, first, copies):
    content = "\n".join(DOCUMENTS) if first == "a.txt" else documents(DOCUMENTS)
    alone = prepare({first: content})
    assert prepare(copies).fingerprint == alone.fingerprint


def test_files_that_only_start_alike_all_count(prepare):
    parts = [[DOCUMENTS[0], *DOCUMENTS[i : i + 10]] for i in (1, 11, 21, 11)]
    found = prepare({f"{i}.jsonl": documents(part) for i, part in enumerate(parts)})
    assert found.shard.count("ends") == 33


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": documents([*DOCUMENTS, DOCUMENTS[3]])},
        {"a.jsonl": documents(DOCUMENTS), "all.jsonl": documents(DOCUMENTS[::-1])},
        {"a.jsonl": documents([text[:30] for text in DOCUMENTS] * 3)},
        {"a.txt": "".join(DOCUMENTS * 2)},
        {"a.txt": "".join(DOCUMENTS), "edited.txt": "Draft. " + "".join(DOCUMENTS)},
        {"a.jsonl": documents(LINES), "b.txt": "\n".join(LINES[::-1])},
    ],
    ids=["a repeat", "merged file", "short documents", "doubled", "near copy", "lines"],
)
def test_no_validation_text_occurs_in_training(prepare, monkeypatch, files, sampled):
    if sampled:  # As for a large corpus.
        monkeypatch.setattr(seen, "_MOST_PASSAGES", 2000)
        monkeypatch.setattr(seen, "_BLOCK", 500)
        monkeypatch.setattr(preparation, "_MOST_UNCACHED", 0)
        monkeypatch.setattr(text_task, "_FILTERED_AT_ONCE", 5000)
    found = prepare(files)
    train, validation = text_of(found.train), text_of(found.validation)
    assert len(found.validation) >= len(found.reserved) / 2 and len(found.train) > 100
    pieces = [validation[i : i + 30] for i in range(0, len(validation) - 30, 30)]
    assert not any(piece in train for piece in pieces)


def test_a_corpus_of_nothing_but_repeats_trains_whole_and_has_no_validation(prepare):
    found = prepare({"a.jsonl": documents(DOCUMENTS[:4] * 30)})
    assert len(found.validation) == 0 and all(t in text_of(found.train) for t in DOCUMENTS[:4])


def test_one_file_that_repeats_itself_many_times_has_no_validation_either(prepare):
    assert len(prepare({"a.txt": "".join(DOCUMENTS[:3]) * 40}).validation) == 0


@pytest.mark.parametrize("tokenizer", ["bytes", "openai-community/gpt2"])
def test_lines_of_text_are_known_again_as_documents_and_as_prompts(prepare, tokenizer, tmp_path):
    text = prepare({"a.txt": "\n".join(LINES)}, tokenizer=tokenizer)
    provenance = Provenance(complete=True).after(prepare.task, text)
    other = prepare({"b.jsonl": documents(LINES[150::-1])}, "b.jsonl", tokenizer=tokenizer)
    assert provenance.complete and other.validation
    assert not held_out(prepare.task, other, provenance).split
    options = {"task": "pairs", "validation_share": 0.2, "tokenizer": tokenizer}
    tuned = prepare({"c.jsonl": pairs(range(300, 350))}, "c.jsonl", **options)
    problems = lines({"question": text, "answer": "1"} for text in (LINES[0], prose(45, 999)))
    (path := tmp_path / "problems.jsonl").write_text(problems)
    _, hashes = tasks.Pairs(gsm8k=str(path)).read_problems(tuned.codec)
    assert seen.has_examples([*provenance.seen.values()], hashes).tolist() == [True, False]
    assert not provenance.after(prepare.task, tuned).complete


def test_a_header_on_every_document_is_no_leak(prepare):
    found = prepare({"a.jsonl": documents(DOCUMENTS[0] + text for text in DOCUMENTS[1:])})
    assert len(found.validation) >= 0.9 * len(found.reserved)


def test_passages_are_found_as_a_search_finds_them():
    rng = np.random.default_rng(0)
    known = rng.integers(2, size=3000).astype("<u2")  # Two letters: the hardest case for a hash.
    other = np.concatenate([known[700:900], rng.integers(2, size=300), known[:99]]).astype("<u2")
    hashes = seen.of_text(*np.zeros((2, 0), np.uint64), known)
    searched = np.zeros(len(other), bool)
    for i in range(len(other) - 63):
        searched[i : i + 64] |= other[i : i + 64].tobytes() in known.tobytes()
    assert 299 <= searched.sum() < 320
    for start, stop in [(0, len(other)), (190, 510), (598, 599)]:
        found = seen.has_passages([hashes], other, start, stop)
        assert found.tolist() == searched[start:stop].tolist()


@pytest.mark.parametrize(
    "name",
    [
        "test.jsonl",
        "gsm_TEST-0.jsonl",
        "val/0.jsonl",
        "myDevSet.jsonl",
        "held-out.jsonl",
        "GSM8KTest.jsonl",
    ],
)
def test_files_named_as_other_splits_are_read_only_when_asked_for(prepare, name):
    options = {"task": "pairs", "validation_share": 0.2}
    train = {"train.jsonl": pairs(range(50)), "latest_interval.jsonl": pairs(range(50, 60))}
    for path in ("", "**/*.jsonl"):
        found = prepare(train | {name: pairs(range(60, 100))}, path, **options)
        assert len(found.train) + len(found.validation) == 60
    found = prepare({}, name, **options)
    assert len(found.train) + len(found.validation) == 40


def test_a_file_that_is_evaluated_is_not_trained_on(prepare, tmp_path):
    files = {"a.jsonl": pairs(range(50)), "b.jsonl": pairs(range(50, 100))}
    files["copy.jsonl"] = files["b.jsonl"]
    (link := tmp_path / "link.jsonl").symlink_to(tmp_path / "corpus" / "b.jsonl")
    options = {"task": "pairs", "validation_share": 0.2}
    options["evaluated"] = str(link)
    assert prepare(files, **options).shard.progress["documents"] == 50
    with pytest.raises(UserError, match="holds only test data"):
        prepare({}, "b.jsonl", **options)


@needs_shared
def test_the_gsm8k_folder_gives_its_training_questions_alone(tmp_path):
    settings = data.DataSettings(
        task="pairs", path=SHARED / "gsm8k", length=999, cache_dir=tmp_path
    )
    assert data.prepare(settings).shard.progress["documents"] == 7473


@pytest.mark.parametrize("run", ["", "runs/mine/"])
@pytest.mark.parametrize("path", ["", "**/*.*l"])
def test_work_folders_are_never_data(prepare, run, path):
    before = prepare({"a.jsonl": documents(DOCUMENTS)}, path)
    written = {"run.json": "{}", "metrics.jsonl": '{"step": 1}', "wandb/files/notes.txt": "W&B"}
    written |= {"samples.jsonl": documents(["a sample"])} if run else {}
    files = {run + name: content for name, content in written.items()}
    files |= {"model/sflm_jax.json": "{}", "model/notes.txt": "An export."}
    files |= {"tok/tokenizer.json": "{}", "tok/merges.txt": "a b"}
    assert prepare(files, path).fingerprint == before.fingerprint


def test_what_cannot_be_read_is_an_error_and_a_loop_of_links_is_not(prepare, tmp_path, monkeypatch):
    files = {"a/1.jsonl": documents(DOCUMENTS[:30]), "b/2.jsonl": documents(DOCUMENTS[30:])}
    whole = prepare(files)
    (link := tmp_path / "corpus" / "b" / "3.jsonl").symlink_to(tmp_path / "corpus")
    assert prepare({}).fingerprint == whole.fingerprint
    link.unlink()
    link.symlink_to(tmp_path / "unmounted")
    for path in ("", "*/*.jsonl", "*/3.jsonl"):
        with pytest.raises(UserError, match=r"3\.jsonl, which is part of .* a broken link"):
            prepare({}, path)
    link.unlink()
    listdir = os.listdir

    def refusing(folder):  # Permissions do not stop root, who may be running the tests.
        if str(folder).endswith("/b"):
            raise PermissionError(13, "Permission denied", folder)
        return listdir(folder)

    monkeypatch.setattr(os, "listdir", refusing)
    for path in ("", "*/*.jsonl"):
        with pytest.raises(UserError, match=r"corpus/b, which is part of .* Permission denied"):
            prepare({}, path)
    assert prepare({}, "a*/*.jsonl").shard.count("ends") == 30


def test_damage_anywhere_in_a_shard_has_it_made_again(prepare, tmp_path):
    first = prepare({"a.jsonl": documents(DOCUMENTS)})
    fingerprint, rng = first.fingerprint, random.Random(0)
    whole = shutil.copytree(first.directory, tmp_path / "whole")
    for name in ["tokens.bin", "ends.bin"] * 3:
        damaged = bytearray((whole / name).read_bytes())
        damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
        (first.directory / name).write_bytes(damaged)
        assert prepare.task.find_prepared(first.codec, fingerprint) is None
        assert prepare({}).fingerprint == fingerprint
        assert (first.directory / name).read_bytes() == (whole / name).read_bytes()
    for manifest in ("[]", '{"format": 1}', "\0"):
        (first.directory / "manifest.json").write_text(manifest)
        assert prepare({}).fingerprint == fingerprint


def test_pairs_that_cannot_be_spelled_are_refused_unless_they_may_be_skipped(prepare, caplog):
    odd = [{"question": "a\x04", "answer": "b"}, {"question": "c", "answer": "d\x04"}]
    files = {"a.jsonl": pairs(range(50)) + lines(odd)}
    options = {"task": "pairs", "tokenizer": "HuggingFaceTB/SmolLM-135M", "validation_share": 0.2}
    with pytest.raises(UserError, match="record 51: The tokenizer cannot spell"):
        prepare(files, **options)
    found = prepare({}, skip_unspellable=True, **options)
    assert len(found.train) + len(found.validation) == 50 and "Leaving out 2" in caplog.text
