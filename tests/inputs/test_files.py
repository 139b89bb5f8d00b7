"""Files of text, records and prompts as people save them, and files of samples."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import sys
import tracemalloc
import types
from unittest import mock

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sflm_jax import data, tasks
from sflm_jax.commands import sample as sample_mode
from sflm_jax.errors import TransientError, UserError
from sflm_jax.inputs import formats, json_files, streams
from sflm_jax.inputs.sources import read_records

TEXTS = ['He said, "no"; twice.', "naïve\t流れ 🙂", "two\n\nparagraphs", "007", "N/A", "a\u2028b"]
PAIRS = [(text, str(number)) for number, text in enumerate(TEXTS)]
ROWS = [{"id": "x", "question": text, "answer": number} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
COLUMNS = ["question", "answer"]
COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
read_prompts = tasks.Text().codec().read_prompts


def table(**dialect):
    writer = csv.DictWriter(file := io.StringIO(), ROWS[0], **dialect)
    writer.writeheader()
    writer.writerows(ROWS)
    return file.getvalue().encode()


def parquet(columns, **options):
    pq.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def short(value):
    return value if isinstance(value, str) else ""


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return save


@pytest.fixture
def prepare(tmp_path):
    options = {"length": 16, "cache_dir": str(tmp_path / "cache")}
    return lambda path, **more: data.prepare(data.DataSettings(path=str(path), **options, **more))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, LINES) for name in ("a.jsonlines", "a.jsonl.00", "a.JSON", "a.v1.2.ndjson")),
        *((f"a.jsonl.{k}", pack(LINES[:99]) + pack(LINES[99:])) for k, pack in COMPRESS.items()),
        ("a.json", json.dumps(ROWS)),
        ("a.jsonl", "\n" + json.dumps(ROWS, indent=2)),
        ("a.csv", table()),
        ("a.csv", b"\xef\xbb\xbf\r\n" + table(delimiter=";") + b";;\r\n"),
        ("a.csv.gz", gzip.compress(table(quoting=csv.QUOTE_ALL, lineterminator="\r\r\n"))),
        ("a.csv", b"sep=;\n" + table(delimiter=";").replace(b"question", b"Question ")),
        ("a.csv", table(delimiter="|").replace(b"|", b", ")),
        ("a.tsv", table(delimiter="\t")),
        ("a.parquet", parquet({"question": TEXTS, "answer": np.arange(len(TEXTS), dtype=float)})),
    ],
    ids=short,
)
def test_every_format_gives_the_same_pairs(saved, name, content):
    assert list(formats.read_file(saved(name, content), COLUMNS)) == PAIRS


def test_every_format_gives_the_same_examples(prepare, saved, tmp_path, caplog):
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)
    expected = prepare(saved("a.jsonl", lines)).fingerprint
    (folder := tmp_path / "my [notes]" / "deep").mkdir(parents=True)
    for name in ("README.md", "info.json", "labels.csv", "00.txt.bak"):
        (folder / name).write_text("Not a document.")
    for i, text in enumerate(TEXTS):
        (folder / f"{i:02}.TXT").write_text(f"\n{text}\n\n", encoding="utf-8-sig", newline="\r\n")
    windows = "\ufeff\r\n" + lines.replace("\n", "\r\n \r\n")
    for i, part in enumerate([[*TEXTS[:2], None, " "], [], TEXTS[2:]]):
        saved(f"part-{i}.parquet", parquet({"id": range(len(part)), "body": pa.array(part, "str")}))
    for path in [
        folder.parent,
        saved("windows.jsonl.gz", gzip.compress(windows.encode())),
        saved("strings.json", json.dumps(TEXTS)),
        saved("stories", "\n<|endoftext|>\n".join(TEXTS)),
    ]:
        assert prepare(path).fingerprint == expected
    assert prepare(tmp_path / "part-*", text_column="body").fingerprint == expected
    assert "4 file(s)" in caplog.text and "2 record(s)" in caplog.text


def test_documents_end_at_boundary_lines_wherever_the_reads_fall(saved, monkeypatch):
    rng, mark = random.Random(0), "<|endoftext|>"
    pieces = [mark, f"\n{mark}\n", "\n", "\n" * 20, " ", " " * 20, "a", "long words", "<|end"]
    for _ in range(300):
        text, documents = "".join(rng.choices(pieces, k=rng.randint(0, 30))), [""]
        for line in text.split("\n"):
            if line.strip() == mark:
                documents.append("")
            else:
                documents[-1] += line + "\n"
        expected = [(d.lstrip("\n").rstrip(),) for d in documents if d.strip()] or [("",)]
        monkeypatch.setattr(formats, "_FRAGMENT_CHARACTERS", rng.choice([1, 5, 17, 64, 2**16]))
        assert list(read_records(saved("a.txt", text), ["text"])) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("package.json.md", "[1] A note.\n"),
        ("a.py", '{"a": 1}\n'),
        ("notes", "\tPREFACE\nWell, well\n"),
        ("notes", "Dear Sir, or Madam\n"),
        ("a.tex", "{\\bf A}\n"),
    ],
)
def test_text_under_any_name_is_text(saved, name, text):
    assert list(formats.read_file(saved(name, text), ["text"])) == [(text.rstrip(),)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"short", "6 tokens, too few"),
        ("a.txt", "café au lait".encode("cp1252"), "not UTF-8 near b'caf"),
        ("a.txt", "text".encode("utf-16-le"), "NUL"),
        ("a.dat", gzip.compress(b"text"), "If it is compressed"),
        ("a.dat", LINES, "end its name in .jsonl"),
        ("a", json.dumps(ROWS, indent=1), "end its name in .jsonl"),
        ("a.jsonl.txt", '{"id": 1, "text": "a"}\n', "end its name in .jsonl"),
        ("a.dat", table(), "end its name in .csv"),
        ("a.txt", "id\ttext\n1\ta\n", "end its name in .csv"),
        ("a.txt", "{\\rtf1\\ansi Hello}", "not plain text"),
        ("a.txt.zip", b"PK", "Unpack it"),
        ("a.xlsx", b"PK", "save it as"),
        ("a.csv", "Title\ntext\na", r"header in .* line 1 has no column 'text', only \['Title'\]"),
        ("a.csv", "text,text\na,b", "2 columns named 'text'"),
        ("a.csv", 'text\n"a\nb"\nWell, well', "line 4 has 2 cell"),
        ("a.csv", "text,id\na,1\nb", "line 3 has 1 cell"),
        ("a.csv", "text\na\ntext\nb", "line 3 repeats the header"),
        ("a.csv", 'text\na\n"cut\noff', "line 3: the row is cut off"),
        ("a.tsv", 'text\n"No," he said.', "line 2: .* badly quoted"),
        ("a.parquet", b"PAR1", "as Parquet"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "line 3 cannot be read as JSON"),
        ("a.json", b'\n[{"text": "a"},\n{"text": a}]', "line 3 cannot be read as JSON"),
        ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "line 1 is not a JSON object"),
        ("a.tsv", 'id\ttext\n1\t"Stop\n2\tit."', "line 2: .*joins it to the next rows"),
        ("a.txt", "id\tText\n1\ta\n", "end its name in .csv"),
        ("a.jsonl.txt", '{"content": "a"}\n', "end its name in .jsonl"),
        ("a.json", b'[{"text": "a"}, 7]', "item 2 is not a JSON object"),
        ("a.json", b"[" * 10**6, "nested too deeply"),
        ("a.jsonl", b'{"body": "a"}', r"line 1 has no column 'text', only \['body'\]"),
        ("a.jsonl", b'{"text": 7}', "line 1: 'text' is 7"),
        ("a.jsonl", rb'{"text": "\ud83d"}', "line 1: 'text' is .* not valid text"),
    ],
    ids=short,
)
def test_a_bad_file_is_named_with_its_fault(prepare, saved, name, content, message):
    with pytest.raises(UserError, match=message) as raised:
        prepare(saved(name, content))
    assert name in str(raised.value)


@pytest.mark.parametrize("answer", ["true", "0.1", "NaN", "1e22", "[1]"])
def test_an_answer_without_one_spelling_is_refused(saved, answer):
    path = saved("a.jsonl", f'{{"question": "q", "answer": {answer}}}')
    with pytest.raises(UserError, match="line 1: 'answer' is"):
        list(formats.read_file(path, COLUMNS))


@pytest.mark.parametrize("kind", COMPRESS)
def test_a_damaged_archive_is_never_a_shorter_corpus(saved, kind):
    whole = COMPRESS[kind](LINES)
    cut = [whole[:length] for length in range(0, len(whole), 7)]
    for content in [*cut, whole + whole[:-1], whole + b"?" + whole[1:]]:
        with pytest.raises(UserError, match=r"Cannot read .* whole"):
            list(formats.read_file(saved(f"a.jsonl.{kind}", content), COLUMNS))


def test_a_parquet_column_may_hold_bytes_and_damage_is_named(saved):
    path = saved("a.parquet", parquet({"text": [b"ok"] * 300 + [b"\xff"], "id": range(301)}))
    records = read_records(path, ["text"])
    assert [next(records) for _ in range(300)] == [("ok",)] * 300
    with pytest.raises(UserError, match=r"row 301: 'text' is b'.xff'"):
        next(records)
    with pytest.raises(UserError, match="row 1: 'id' is 0"):
        list(read_records(path, ["id"]))
    content = parquet({"text": ["sphere"]}, compression="none", write_page_checksum=True)
    with pytest.raises(UserError, match="checksum"):
        list(read_records(saved("b.parquet", content.replace(b"sph", b"Sph")), ["text"]))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.bz2", "a.parquet"])
def test_a_buckets_faults_are_told_from_damage(monkeypatch, name):
    class Failing(io.BytesIO):
        def read(self, size):
            raise ConnectionResetError

    class Outage:
        def __enter__(self):
            return types.SimpleNamespace(open=lambda _: kind(b"\xff" * 99))

        def __exit__(self, _, error, __):
            if error:
                raise TransientError

    monkeypatch.delattr(fsspec, "filesystem")
    monkeypatch.setattr(streams, "bucket", lambda _: Outage())
    for kind, error in [(Failing, TransientError), (io.BytesIO, UserError)]:  # noqa: B007
        with pytest.raises(error):
            list(formats.read_file(f"gs://b/{name}", ["text"]))


def test_a_long_record_takes_memory_in_proportion_up_to_a_limit(saved, monkeypatch):
    text = "word " * 400_000
    line = json.dumps({"text": text})
    paths = [saved("a.jsonl", line), saved("a.json", f"[{line}]"), saved("a.csv", f"text\n{text}")]
    for path in paths:
        tracemalloc.start()
        records = list(formats.read_file(path, ["text"]))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert records == [(text,)] and peak < 12 * len(text)
    monkeypatch.setattr(json_files, "MAX_CHARACTERS", 1000)
    for path in paths[:2]:
        with pytest.raises(UserError, match="more than 1,000 characters"):
            list(formats.read_file(path, ["text"]))


def test_prompts_are_named_by_their_place_in_the_file(saved):
    path = saved("a.txt", "\ufeffa \r\n\r\n \r\nb\u2028c")
    assert read_prompts(path) == [(f"{path}, line 1", "a "), (f"{path}, line 4", "b\u2028c")]
    path = saved("a.csv", 'id,prompt\n1,"a\nb"\n2,c\n')
    assert read_prompts(path) == [(f"{path}, line 2", "a\nb"), (f"{path}, line 4", "c")]
    path = saved("a.jsonl", '{"prompt": "1..4..1.2..3.32.", "text": "1111111111111111"}')
    assert tasks.Sudoku(size=4).codec().read_prompts(path) == [
        (f"{path}, line 1", "1004001020030320")
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": null}', "line 2: 'prompt' is null or empty"),
        ("a.csv", "id,prompt\n1, ", "line 2: 'prompt' is null or empty"),
        ("a.jsonl", '{"text": "a"}', r"Rename the right one to 'prompt'\.$"),
        ("a.jsonl", "[1]", 'Write it as {"prompt": "..."}'),
        ("a.txt", "a\nb".encode("utf-16-le"), "NUL"),
        ("-", '{"prompt": "a"}', "Standard input .* .jsonl"),
    ],
    ids=short,
)
def test_a_bad_prompt_file_is_refused(saved, monkeypatch, name, content, message):
    with open(path := saved(name, content)) as file:
        monkeypatch.setattr(sys, "stdin", file)
        with pytest.raises(UserError, match=message):
            read_prompts(name if name == "-" else path)


@pytest.fixture
def sample(tmp_path, monkeypatch):
    """`--mode=sample` with a model that returns its prompts."""

    def fill(rows, *_, **__):
        ones = np.ones((len(rows), 1), int)
        return types.SimpleNamespace(
            text=rows, completion=rows, tokens=ones, passes=ones[:, 0], codec=codec
        )

    codec = tasks.Text().codec()
    lm = types.SimpleNamespace(templates=lambda rows, *_, **__: rows, fill=fill)
    trained = mock.Mock(**{"open.return_value": lm, "stored.spec.codec": codec})
    monkeypatch.setattr(sample_mode, "Trained", lambda job, model: trained)

    def run(name, prompts, **flags):
        output = str(tmp_path / name)
        request = sample_mode.Request(model="m", prompt=prompts, output=output, **flags)
        sample_mode.sample(None, request)
        return (tmp_path / name).read_text(encoding="utf-8")

    return run


def test_an_output_is_what_its_name_says(sample, tmp_path):
    for name in ("o.csv", "o.parquet", "o.yaml", "o.jsonl.zst"):
        with pytest.raises(UserError, match="would not be"):
            sample(name, TEXTS)
    with pytest.raises(UserError, match="does not fit"):
        sample("o.json", TEXTS, format="jsonl")
    assert not list(tmp_path.iterdir())
    records = json.loads(sample("o.json", TEXTS))
    assert [record["text"] for record in records] == TEXTS
    assert list(map(json.loads, sample("o.jsonl", TEXTS).splitlines())) == records


def test_samples_in_text_have_a_blank_line_between_them(sample):
    assert sample("a.txt", ["a\nb", "c"]) == "a\nb\n\nc\n"


def test_a_folder_takes_numbered_parts_that_were_joined_from_files_with_a_bom(saved, tmp_path):
    saved("a.jsonl.00", '\ufeff{"text": "a"}\n\ufeff{"text": "b"}\n')
    assert list(read_records(tmp_path, ["text"])) == [("a",), ("b",)]


def test_one_line_with_a_comma_is_no_table(saved):
    prompts = read_prompts(saved("prompts", "Hello,world\nab\n"))
    assert [prompt for _, prompt in prompts] == ["Hello,world", "ab"]
