"""Text and pairs: layouts, files, tokenizers and the cache."""

import dataclasses
import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from sflm_jax import data, tasks
from sflm_jax.errors import UserError
from sflm_jax.inputs import formats, shards, tokenising
from sflm_jax.inputs.sources import read_records

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM-135M"
GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k/test.jsonl"
EOS, PAD = 256, 257
WORDS = [
    "the",
    "sphere",
    "naïve",
    "流れ",
    "🙂",
    "it's",
    "\n",
    "\n\n",
    "  ",
    "1984",
    "<|endoftext|>",
]


def documents(count=40):
    rng = random.Random(0)
    return [f"{i} {' '.join(rng.choices(WORDS, k=rng.randint(1, 30)))}." for i in range(count)]


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_documents(path, texts):
    path.write_text(json_lines({"text": text} for text in texts), encoding="utf-8")
    return path


def examples(split):
    return split.take(range(len(split)))


def packed(texts, length=16):
    stream = [token for text in texts for token in (*text.encode(), EOS)]
    starts = range(0, len(stream) - length + 3, length - 2)
    return [[EOS, *stream[start : start + length - 2], EOS] for start in starts]


@pytest.fixture
def settings(tmp_path):
    def make(path, **options):
        options = {"length": 16, "cache_dir": str(tmp_path / "cache")} | options
        return data.DataSettings(path=str(path), **options)

    return make


@pytest.fixture
def prepare(settings):
    return lambda path, **options: data.prepare(settings(path, **options))


@pytest.fixture
def docs(tmp_path):
    return write_documents(tmp_path / "docs.jsonl", documents())


@pytest.fixture
def pairs(tmp_path):
    rows = [{"question": f" Q{i % 50}? ", "answer": "a" * (1 + i % 13) + "\n"} for i in range(300)]
    (path := tmp_path / "pairs.jsonl").write_text(json_lines(rows))
    return path


def test_text_is_packed_and_the_last_documents_are_held_out(prepare, docs, monkeypatch):
    monkeypatch.setattr(tokenising, "_BLOCK_CHARACTERS", 300)
    prepared = prepare(docs, max_documents=30, validation_documents=4, validation_share=0.5)
    tokens, mask = examples(prepared.train)
    assert tokens.tolist() == packed(documents()[:26])
    assert examples(prepared.validation).tokens.tolist() == packed(documents()[26:30])
    assert tokens.dtype == np.int32 and mask.dtype == bool and mask.all()


def test_a_single_document_is_split_by_share(prepare, tmp_path):
    (path := tmp_path / "book.txt").write_text("a" * 1260 + "b" * 139)
    prepared = prepare(path, validation_share=0.1, validation_documents=100_000)
    assert examples(prepared.train).tokens.tolist() == packed(["a" * 1260])
    assert examples(prepared.validation).tokens.tolist() == packed(["b" * 139])
    assert len(prepare(path, validation_share=0).validation) == 1


def test_a_long_file_read_in_fragments_gives_the_tokens_of_the_whole(
    prepare, tmp_path, monkeypatch
):
    monkeypatch.setattr(formats, "_FRAGMENT_CHARACTERS", 64)
    monkeypatch.setattr(tokenising, "_PIECE", 1100)
    text = " ".join(documents()).replace("|>", "|>,")  # Alone on a line, it would end a document.
    (path := tmp_path / "book.txt").write_text(text, encoding="utf-8")
    prepared = prepare(path, tokenizer=GPT2, length=3, max_documents=1)
    found = np.concatenate(
        [examples(s).tokens[:, 1] for s in (prepared.train, prepared.validation)]
    )
    assert found.tolist() == [*prepared.codec.tokenizer.encode_as_saved(text), 50256]
    assert (found == 50256).sum() == 1
    assert (prepared.codec.vocabulary.size, prepared.codec.vocabulary.stop) == (50258, None)
    assert list(read_records(path, ["text"])) == [(text,)]


def test_bad_settings_are_explained(prepare, docs, pairs, tmp_path):
    for path, options, message in [
        ("", {}, "config.data.path"),
        (docs, {"length": 2}, "length=2"),
        (docs, {"tokenizer": str(tmp_path / "absent.json")}, "absent.json"),
        (docs, {"tokenizer": str(docs)}, "not a tokenizer.json"),
        (docs, {"tokenizer": "not a hub name"}, "Cannot get the tokenizer"),
        (docs, {"cache_dir": str(docs)}, "Cannot write"),
        (docs, {"cache_dir": "scheme://bucket"}, "local folder"),
        (pairs, {"task": "pairs", "length": 4}, "0 of the 300 pairs"),
        (pairs, {"task": "pairs", "validation_share": 0}, "holds out none"),
        (pairs, {"task": "pairs", "prompt_rate": 0.5}, "an option of data.task=text"),
    ]:
        with pytest.raises(UserError, match=message):
            prepare(path, **options)
    with pytest.raises(UserError, match=r"data\.path would have no effect"):
        data.DataSettings(task="sudoku", path=docs)


def test_pairs_are_laid_out_padded_and_split_by_question(prepare, pairs, monkeypatch):
    monkeypatch.setattr(tokenising, "_BLOCK_CHARACTERS", 100)
    prepared = prepare(pairs, task="pairs", separator="=>", validation_share=0.2)
    expected = []
    for question, answer in read_records(pairs, ["question", "answer"]):
        prompt = [EOS, *question.strip().encode(), *b"=>"]
        assert prepared.codec.encode_prompt(question) == prompt
        if len(row := [*prompt, *answer.strip().encode(), EOS]) <= 16:
            expected.append((row + [PAD] * (16 - len(row)), [i >= len(prompt) for i in range(16)]))
    train, validation = (
        [(tokens.tolist(), mask.tolist()) for tokens, mask in zip(*examples(split), strict=True)]
        for split in (prepared.train, prepared.validation)
    )
    assert sorted(train + validation) == sorted(expected) and len(expected) < 300
    seen, unseen = ({tuple(t[: m.index(True)]) for t, m in rows} for rows in (train, validation))
    assert not seen & unseen and 4 <= len(unseen) <= 18


def test_the_byte_codec_round_trips_and_decodes_anything():
    codec = data.DataSettings().codec()
    codec = tasks.codec_from_dict(json.loads(json.dumps(tasks.codec_to_dict(codec))))
    text = "".join(map(chr, range(0x900))) + "🙂<|endoftext|>[PAD]"
    assert codec.encode_prompt(text) == [EOS, *text.encode()]
    assert codec.decode(np.array(codec.encode(text))) == text
    assert codec.decode([EOS, 97, EOS, EOS, 98, 0xFF, PAD, -1, 999, 99, EOS]) == "a\n\nb\ufffdc"
    assert codec.decode([EOS, 97, PAD], special=True) == "<|endoftext|>a[PAD]"
    with pytest.raises(UserError, match="not valid text"):
        codec.encode("caf\udce9")


def test_the_tinygsm_codec_has_the_papers_ids():
    chosen = data.DataSettings(task="pairs", tokenizer=SMOL, separator="\\n", length=512)
    codec = tasks.codec_from_dict(json.loads(json.dumps(tasks.codec_to_dict(chosen.codec()))))
    assert dataclasses.astuple(codec.vocabulary)[:4] == (49153, 0, 0, 49152)
    assert codec.encode_prompt(" ") == [0, 76, 94]
    # Digits are split off first, so the two spaces stay one token.
    assert [codec.decode([token]) for token in codec.encode("has  12")] == ["has", "  ", "1", "2"]
    assert min(codec.encode("<|im_start|><|endoftext|>")) > 16


def test_a_local_tokenizer_gains_special_tokens_and_may_exceed_16_bits(prepare, tmp_path):
    model = tokenizers.models.WordLevel({f"w{i}": i for i in range(70_000)}, unk_token="w0")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    saved = json.loads(tokenizer.to_str()) | {"truncation": truncation}
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    (path := tmp_path / "a.txt").write_text("w69999 w1 " * 9)
    prepared = prepare(path, tokenizer=str(tmp_path), length=4)
    assert examples(prepared.train).tokens.tolist() == [[70_000, 69_999, 1, 70_000]] * 8


@pytest.mark.skipif(not GSM8K.exists(), reason=f"no GSM8K at {GSM8K}")
def test_the_gsm8k_test_set_is_read_whole():
    records = list(read_records(GSM8K, ["answer", "question"]))
    assert len(records) == 1319 and all("####" in answer for answer, _ in records)


def test_the_fingerprint_follows_the_examples_and_nothing_else(prepare, docs, pairs, tmp_path):
    first = prepare(docs)
    moved = shutil.copy(docs, tmp_path / "moved.jsonl")
    assert prepare(moved, cache_dir=str(tmp_path / "b")).fingerprint == first.fingerprint
    changes = [{"length": 17}, {"validation_share": 0.2}, {"max_documents": 9}, {"prompt_rate": 1}]
    found = [first, *(prepare(docs, **change) for change in changes)]
    changes = [{}, {"separator": "="}, {"seed": 7}, {"length": 17}, {"answer_column": "question"}]
    found += [prepare(pairs, task="pairs", validation_share=0.2, **change) for change in changes]
    # An edit that keeps both the size and the modification time.
    stat = docs.stat()
    docs.write_bytes(docs.read_bytes().replace(b"sphere", b"circle", 1))
    os.utime(docs, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    found.append(prepare(docs))
    assert len({prepared.fingerprint for prepared in found}) == len(found)


def test_a_shard_is_reused_unless_damaged(prepare, docs):
    tokens = prepare(docs).directory / "tokens.bin"
    content, written = tokens.read_bytes(), tokens.stat().st_mtime_ns
    prepare(docs, length=32)
    assert tokens.stat().st_mtime_ns == written
    tokens.write_bytes(content[:10])
    prepare(docs)
    assert tokens.read_bytes() == content


@pytest.mark.parametrize("complete", [True, False])
def test_a_shard_of_another_format_is_left_as_it_is(prepare, docs, complete):
    directory = prepare(docs).directory
    (directory / "manifest.json").write_text(json.dumps({"format": 2, "complete": complete}))
    before = {file: file.read_bytes() for file in directory.iterdir()}
    with pytest.raises(UserError, match=r"has format 2.*reads format 1"):
        prepare(docs)
    assert {file: file.read_bytes() for file in directory.iterdir()} == before


def test_the_default_cache_follows_the_environment(prepare, docs, tmp_path, monkeypatch):
    monkeypatch.setenv("SFLM_JAX_CACHE", str(tmp_path))
    assert prepare(docs, cache_dir=None).directory.parent == tmp_path / "data"


def start_job(chosen, after_append):
    """Prepares in another process, in small blocks, running a statement after each write."""
    script = f"""
import os, signal, time
from sflm_jax.inputs import formats, shards, tokenising
from sflm_jax.tasks import Text
tokenising._PIECE, tokenising._CONTEXT = 100, 20
tokenising._BLOCK_CHARACTERS, tokenising._COMMIT_SECONDS = 200, 0
formats._FRAGMENT_CHARACTERS = 64
append, writes = shards.Shard.append, 0
def counted(shard, name, values):
    global writes
    append(shard, name, values)
    shard._files[name].flush()
    writes += 1
    {after_append}
shards.Shard.append = counted
print({chosen!r}.prepare().fingerprint, writes)
"""
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)


def test_a_killed_job_resumes_inside_a_document(prepare, settings, tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    write_documents(folder / "a.jsonl", documents(3))
    (folder / "b.txt").write_text(" ".join(documents()), encoding="utf-8")
    write_documents(folder / "c.jsonl", documents(5))
    killed = start_job(settings(folder), "if writes == 15: os.kill(os.getpid(), signal.SIGKILL)")
    assert killed.wait() == -signal.SIGKILL
    unbroken = settings(folder, cache_dir=str(tmp_path / "unbroken"))
    resumed, whole = (
        start_job(s, "").communicate()[0].split() for s in (settings(folder), unbroken)
    )
    assert resumed[0] == whole[0] and int(resumed[1]) == int(whole[1]) - 14
    found, expected = prepare(folder).directory, data.prepare(unbroken).directory
    for name in ("tokens.bin", "ends.bin"):
        assert (found / name).read_bytes() == (expected / name).read_bytes()


def test_of_two_jobs_started_at_once_only_one_writes(prepare, settings, docs):
    jobs = [start_job(settings(docs), "time.sleep(1 if writes == 1 else 0)") for _ in range(2)]
    results = [job.communicate()[0].split() for job in jobs]
    assert sorted(writes == "0" for _, writes in results) == [False, True]
    train = examples(prepare(docs).train).tokens.tolist()
    assert train == packed(documents())[: len(train)]


def test_a_full_disk_is_explained_and_loses_nothing(prepare, pairs, tmp_path, monkeypatch):
    options = {"task": "pairs", "validation_share": 0.2}
    append = shards.Shard.append

    def append_until_full(shard, name, values):
        append(shard, name, values)
        if shard.count("train.tokens") > 500:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(tokenising, "_BLOCK_CHARACTERS", 100)
        patch.setattr(tokenising, "_COMMIT_SECONDS", 0)
        patch.setattr(shards.Shard, "append", append_until_full)
        with pytest.raises(UserError, match=r"No space left.*run again to resume"):
            prepare(pairs, **options)
    unbroken = prepare(pairs, **options, cache_dir=str(tmp_path / "unbroken"))
    assert prepare(pairs, **options).fingerprint == unbroken.fingerprint


def test_memory_stays_flat_as_one_text_file_grows_tenfold(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenising, "_BLOCK_CHARACTERS", 2**16)
    peaks = []
    for words in (100_000, 1_000_000):
        (path := tmp_path / f"{words}.txt").write_text("word " * words)
        tracemalloc.start()
        prepare(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.7 * peaks[0]
