"""Text is trained on, prompted with and returned as it is, by each family of tokenizers."""

import collections
import functools
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from sflm_jax import data, tasks
from sflm_jax.errors import UserError
from sflm_jax.inputs import tokenising
from sflm_jax.inputs.records import Fragment
from sflm_jax.inputs.tokenizer import Tokenizer, load_tokenizer
from sflm_jax.tokens import FREE

HUB = {
    "bytes": "bytes",
    "gpt2": "openai-community/gpt2",
    "smol": "HuggingFaceTB/SmolLM-135M",
    "t5": "google-t5/t5-small",
    "bert": "google-bert/bert-base-cased",
    "uncased": "google-bert/bert-base-uncased",
}
LLAMA = ["prepend", "first", "always", "never"]  # A normaliser, or Metaspace's three schemes.
ANY_TEXT = ["bytes", "gpt2", "smol", *LLAMA]
PROSE = ["The", "quick", "brown", "fox,", "don't", "(ever)", "say:", "yes!", "U.S.", "3.5", "a?"]
PROSE += ["well-known", "café", "1984", "[SEP]"]
AWKWARD = [*PROSE, *" \n\t", " ", " ", "    ", "\r\n", "\ufeff", "流れ", "🙂", "e\u0301", "ﬁ", "{}"]
AWKWARD += ["<|endoftext|>", "</s>", "<unk>", "[PAD]", "<0x41>", "\ufffd"]


def llama(scheme):
    """A small tokenizer.json with the pipeline of Llama 2."""
    special = ["<unk>", "<s>", "</s>"]
    vocab = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    merges = []
    for word in ["▁▁▁▁", *("▁" + word for word in PROSE if word.isascii()), "aa", "ACG", "TT"]:
        for end in range(2, len(word) + 1):
            if word[:end] not in vocab:
                vocab.append(word[:end])
                merges.append([word[: end - 1], word[end - 1]])
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(scheme != "never"), "stop": 0},
    ]
    flags = dict.fromkeys(["normalized", "single_word", "lstrip", "rstrip"], False)
    ids = {piece: number for number, piece in enumerate(vocab)}
    saved = {
        "version": "1.0",
        "added_tokens": [{"id": ids[s], "content": s, "special": True, **flags} for s in special],
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": ids, "merges": merges},
    }
    if scheme == "prepend":
        replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        steps = [{"type": "Prepend", "prepend": "▁"}, replace]
        return json.dumps(saved | {"normalizer": {"type": "Sequence", "normalizers": steps}})
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return json.dumps(saved | {"pre_tokenizer": spaces})


@functools.cache
def tokenizer(name):
    return load_tokenizer(HUB[name]) if name in HUB else Tokenizer(llama(name))


@functools.cache
def library(name):
    saved = tokenizers.Tokenizer.from_str(tokenizer(name).json)
    if hasattr(saved, "compile"):  # Version 1.0.
        return saved.compile()
    saved.encode_special_tokens = True
    return saved


def library_ids(name, text):
    options = {} if hasattr(library(name), "encode_batch_fast") else {"encode_special_tokens": True}
    return library(name).encode(text, add_special_tokens=False, **options).ids


@pytest.fixture(autouse=True)
def load_each_tokenizer_once(monkeypatch):
    monkeypatch.setattr("sflm_jax.tasks.corpus.task.load_tokenizer", tokenizer)


def codec(name, **settings):
    return data.DataSettings(tokenizer=name, length=400, **settings).codec()


def random_text(rng, name, most=12):
    if name in ANY_TEXT:
        return "".join(rng.choices(AWKWARD, k=rng.randint(1, most)))
    return " ".join(rng.choices(PROSE, k=rng.randint(1, most)))


def prepare(folder, name, rows, **settings):
    (path := folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings |= {"path": str(path), "cache_dir": str(folder / "cache"), "tokenizer": name}
    return data.prepare(data.DataSettings(**{"length": 4} | settings))


def template(codec, prompt, length=None):
    return codec.templates([prompt], length)[0]


def completed(template, ids):
    """The template's row, with the ids and then more of the last in its free positions."""
    row, free = template.row.copy(), np.flatnonzero(template.row == FREE)
    row[free] = (list(ids) + [ids[-1]] * len(free))[: len(free)]
    return row


@pytest.mark.parametrize("name", [*ANY_TEXT, "t5", "bert"])
def test_random_texts_survive_training_data_and_prompts(name, tmp_path):
    rng, text_codec = random.Random(0), codec(name)
    texts = [text for _ in range(150) if (text := random_text(rng, name)).strip()]
    shard = prepare(tmp_path, name, [{"text": text} for text in texts]).shard
    stored = np.split(shard["tokens"], shard["ends"][:-1])
    for text, ids in zip(texts, stored, strict=True):
        assert text_codec.decode(ids) == text
        if "\ufffd" not in text:  # The viewer takes it for an unfinished character.
            assert "".join(text_codec.spell_each(ids[:-1])) == text
        assert ids[:-1].tolist() == text_codec.encode(text)
        assert not tokenizer(name).special & set(ids[:-1].tolist())
        if library(name).decode(theirs := library_ids(name, text)) == text:
            assert ids[:-1].tolist() == theirs

        # Whatever a model writes, the text around it is returned as given.
        before, after = text + rng.choice(["", " "]), " " + random_text(rng, name)
        gap = template(text_codec, [before, None, None, None, after])
        for one in filter(None, [gap, gap.fallback]):
            written = [rng.randrange(min(300, tokenizer(name).size)) for _ in range(3)]
            returned = text_codec.text(one, completed(one, [*written, tokenizer(name).pad]))
            assert returned.startswith(before) and returned.endswith(after)


@pytest.mark.parametrize("name", ["t5", "bert", "uncased"])
def test_any_text_is_either_spelled_or_refused(name):
    rng, outcomes = random.Random(1), collections.Counter()
    for _ in range(300):
        text = random_text(rng, "bytes", most=3)
        try:
            assert codec(name).decode(codec(name).encode(text)) == text
            outcomes["spelled"] += 1
        except UserError:
            assert library(name).decode(library_ids(name, text)) != text
            outcomes["refused"] += 1
    assert min(outcomes["spelled"], outcomes["refused"]) > 30


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t5", "if a {\n  b }", r"'\{' here: 'if a \{\\n  b \}' would become 'if a "),
        ("t5", "one\ntwo", r"'one\\ntwo' would become 'one two'"),
        ("t5", "a </s> b", "'<' here"),
        ("bert", "a  b", "'a  b' would become 'a b'"),
        ("bert", "a 🙂 b", "would become 'a b'"),
        ("uncased", "in Paris", "'P' here: 'in Paris' would become 'in paris'"),
        ("smol", "a\x13b", "would become 'ab'"),
        ("prepend", "a▁b", "would become 'a b'"),
    ],
)
def test_lost_text_is_refused_with_its_place(name, text, message, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenising, "_BLOCK_CHARACTERS", 100)
    rows = [{"text": "a fox", "question": "a", "answer": "b"}] * 99
    rows.append({"text": text, "question": "a", "answer": text})
    for task in ({}, {"task": "pairs", "separator": " "}):
        with pytest.raises(UserError, match=f"a.jsonl, record 100: .*{message}"):
            prepare(tmp_path, name, rows, length=32, **task)
    with pytest.raises(UserError, match=f"^a.txt, line 5: .*{message}"):
        codec(name).templates([text], 99, names=["a.txt, line 5"])
    with pytest.raises(UserError, match=r"^data.separator=.*cannot spell"):
        codec(name, task="pairs", separator=f" {text} ")


@pytest.mark.parametrize("name", [*ANY_TEXT, "t5", "bert"])
def test_a_file_that_the_installed_library_saved_means_the_same_in_format_1(name):
    resaved = Tokenizer(tokenizers.Tokenizer.from_str(tokenizer(name).json).to_str())
    assert json.loads(resaved.json)["version"] == "1.0" and resaved.lead == tokenizer(name).lead
    rng = random.Random(3)
    for text in (random_text(rng, name) for _ in range(50)):
        assert resaved.encode_as_saved(text) == library_ids(name, text)
        assert resaved.encode(resaved.lead + text) == codec(name).encode(text)


def byte_tokenizers():
    """Today's, and the format 2 file that release 0.4 exported."""
    older = Path(__file__).parents[1] / "formats/1-hashed/export/tokenizer.json"
    return tokenizer("bytes"), Tokenizer(older.read_text("utf-8"))


def test_the_id_of_a_byte_is_its_value_in_every_release():
    text = "".join([*map(chr, range(256)), *AWKWARD])
    for one in byte_tokenizers():
        assert one.encode(text) == one.encode_as_saved(text) == list(text.encode())
        assert (one.boundary, one.pad, one.size) == (256, 257, 258)


def test_transformers_reads_the_tokenizers_that_are_exported(tmp_path):
    transformers, text = pytest.importorskip("transformers"), " é\n流 ."
    for one in byte_tokenizers():
        (path := tmp_path / "tokenizer.json").write_text(one.json, "utf-8")
        theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
        assert theirs.encode(text) == list(text.encode())
        assert theirs.decode(list(text.encode())) == text


def test_a_byte_level_tokenizer_with_a_normaliser_is_checked_too():
    editable = tokenizers.Tokenizer.from_str(tokenizer("bytes").json)
    editable.normalizer = tokenizers.normalizers.NFC()
    normalising, texts = Tokenizer(editable.to_str()), ["é", "e\u0301"]
    assert next(normalising.losses(texts, normalising.encode_batch(texts))) == 1


def test_unigram_spells_its_special_tokens_as_text():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -3.0) for letter in "a</s>")]
    editable = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0))
    editable.decoder = tokenizers.decoders.Fuse()
    editable.add_special_tokens(["<unk>", "</s>"])
    unigram = Tokenizer(editable.to_str())
    assert unigram.encode("a</s>") == [2, 3, 4, 5, 6] and (unigram.boundary, unigram.pad) == (1, 7)
    assert unigram.decode([2, 1, 7], special=True, boundary="") == "a</s>[PAD]"


@pytest.mark.parametrize("name", [*ANY_TEXT, "t5", "bert"])
def test_a_long_document_has_the_ids_of_the_whole_wherever_it_was_split(name, monkeypatch):
    monkeypatch.setattr(tokenising, "_PIECE", 701)
    monkeypatch.setattr(tokenising, "_CONTEXT", 128)
    rng = random.Random(2)
    texts = [" ".join(rng.choices(["The", "quick", "brown", "fox,", "yes!"], k=2000))]
    if name != "bert":
        texts.append("".join(rng.choices("ACGT", k=5000)))
    if name in ANY_TEXT:
        texts.append("".join(rng.choices("流れの球面。", k=5000)))
        texts += ["a" + "".join(rng.choices(AWKWARD, k=3000)), "a" * 5001, "a" + "=" * 5000]
        texts += ["1" * 5000, "a" + " " * 5000 + "b", "a" + "\n" * 5000]
    for text in texts:
        cuts = sorted(rng.sample(range(len(text)), 9))
        records = [(Fragment(text[a:b]),) for a, b in zip([0, *cuts], cuts, strict=False)]
        found = tokenising.cut_documents(tokenizer(name), [*records, (text[cuts[-1] :],)])
        pieces = [piece for (piece,) in found]
        assert max(map(len, pieces)) <= 701 + 128
        assert [type(piece) for piece in pieces] == [Fragment] * (len(pieces) - 1) + [str]
        ids = np.concatenate(tokenizer(name).encode_batch(pieces))
        assert ids.tolist() == library_ids(name, text)


def test_a_huge_record_never_reaches_the_tokenizer_whole(tmp_path, monkeypatch):
    lengths, encode = [], Tokenizer.encode_batch

    def measured(self, texts):
        lengths.extend(map(len, texts))
        return encode(self, texts)

    monkeypatch.setattr(Tokenizer, "encode_batch", measured)
    rows = [{"text": "b", "question": str(i), "answer": "a"} for i in range(50)]
    rows.append({"text": "ab" * 200_000, "question": "q", "answer": "ab" * 200_000})
    assert prepare(tmp_path, "bytes", rows).shard.count("tokens") == 100 + 400_001
    pairs = prepare(tmp_path, "bytes", rows, task="pairs", length=8, validation_share=0.3)
    assert len(pairs.train) + len(pairs.reserved) == 50
    with pytest.raises(UserError, match="Prompt 0: 400,000 characters exceed 400 tokens"):
        template(codec("bytes"), "ab" * 200_000)
    assert max(lengths) < 70_000


def pair_rows(folder, name, separator, question, answer):
    rows = [{"question": f"{question}{i}?", "answer": answer} for i in range(10)]
    settings = {"task": "pairs", "separator": separator, "length": 40, "validation_share": 0.5}
    prepared = prepare(folder, name, rows, **settings)
    return prepared.codec, *(array[0] for array in prepared.train.take([0]))


@pytest.mark.parametrize(
    ("name", "separator"),
    [(name, separator) for name in LLAMA[:3] for separator in ("\n", " ", "\nA: ")]
    + [("t5", " "), ("t5", " = "), ("bert", " = ")],
)
def test_a_pair_has_the_ids_of_its_whole_text(name, separator, tmp_path):
    pairs, tokens, mask = pair_rows(tmp_path, name, separator, "quick ", "yes! The")
    question = re.match(r"quick \d\?", pairs.decode(tokens))[0]
    whole = library_ids(name, f"{question}{separator}yes! The")
    assert tokens[1 : len(whole) + 2].tolist() == [*whole, pairs.vocabulary.stop]
    reopened = tasks.codec_from_dict(tasks.codec_to_dict(pairs))
    given = template(reopened, question, 40)
    assert given.row.tolist() == np.where(mask, FREE, tokens).tolist()
    assert reopened.text(given, tokens) == f"{question}{separator}yes! The"
    begun = template(reopened, [question, "yes!"], 40)
    assert (begun.row == tokens).sum() == (begun.row != FREE).sum() > (~mask).sum()
    assert reopened.text(begun, tokens) == f"{question}{separator}yes! The"


def test_an_older_pairs_model_is_prompted_as_it_was_trained():
    saved = {"task": "pairs", "length": 40, "separator": "\n", "tokenizer": llama("prepend")}
    older = tasks.codec_from_dict(saved)
    question, separator, answer = (library_ids("prepend", text) for text in ("a?", "\n", "yes!"))
    assert older.encode_prompt("a?") == [2, *question, *separator]
    assert tasks.codec_to_dict(older) == saved
    given = template(older, "a?")
    assert older.text(given, completed(given, [*answer, 2])) == "a?\nyes!"


@pytest.mark.parametrize(
    ("separator", "answer", "expected"),
    [
        ("\n", "\n    return 1\n", "?\n    return 1"),
        ("\n", "\tb", "?\n\tb"),
        ("\n", " yes \n", "?\nyes"),
        ("", " yes", "? yes"),
    ],
)
def test_an_answer_keeps_its_indentation(separator, answer, expected, tmp_path):
    pairs, tokens, _ = pair_rows(tmp_path, "bytes", separator, "\n  q", answer)
    assert re.sub(r"q\d", "q", pairs.decode(tokens)) == "  q" + expected


def test_an_answer_ends_at_its_eos():
    pairs, eos = codec("bytes", task="pairs"), 256
    given = template(pairs, "q ", 8)
    tokens = completed(given, [*b"12", eos, *b"3"])
    assert pairs.text(given, tokens) == "q \n12" and pairs.decode(tokens) == "q\n12"
    assert "".join(pairs.spell_each(tokens, given.row)) == "¶q\n12¶"
    assert pairs.tokenizer.decode(tokens, special=False, boundary="") == "q\n1233"
    # An EOS that the prompt holds is not the answer's.
    shots = template(pairs, [eos, *b"a", eos, *b"b"], 8)
    assert pairs.text(shots, completed(shots, [*b"c", eos, *b"d"])) == "abc"


@pytest.mark.parametrize("name", [*ANY_TEXT, "t5", "bert"])
def test_a_prompt_that_ends_in_whitespace_has_the_ids_that_training_saw(name):
    text = "The quick brown fox, yes!"
    if name in ANY_TEXT:
        text = "The fox\n\nsay 1984:\n    quick  brown\r\n\tfox \n a"
    text_codec = codec(name)
    trained = [text_codec.vocabulary.bos, *library_ids(name, text), tokenizer(name).pad]
    for match in re.finditer(r"\s", text):
        given = template(text_codec, text[: match.end()], len(trained))
        assert (given.row == trained)[given.row != FREE].all()
        assert given.retry(np.array(trained)) is None
        assert text_codec.text(given, np.array(trained)) == text
