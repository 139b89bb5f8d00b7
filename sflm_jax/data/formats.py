"""Reads records from one text, JSON Lines or Parquet file, in bounded memory."""

import contextlib
import dataclasses
import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from sflm_jax.data.buckets import bucket
from sflm_jax.errors import UserError
from sflm_jax.paths import PathLike

Record = tuple[str, ...]

_FRAGMENT_CHARACTERS = 2**16
# Tokenizers split between a word and the space after it anyway, so a cut there changes no token.
_UP_TO_LAST_WORD_END = re.compile(r".*\S(?= \S)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Source:
    name: str  # The path of its file.
    identity: str  # Changes whenever the content may have.
    read: Callable[[Sequence[str]], Iterator[Record]]  # Takes the names of the columns.


class Fragment(str):
    """Part of a long document, which goes on in the next record."""


def read_file(path: PathLike, columns: Sequence[str]) -> Iterator[Record]:
    """The file's records. Its name tells its format."""
    if is_json(path):
        return _read_json_lines(path, columns)
    if _suffix(path) == ".parquet":
        return _read_parquet(path, columns)
    if not is_plain(path):
        raise UserError(f"Cannot read a table such as {path}. Save it as .jsonl or .parquet.")
    if len(columns) > 1:
        raise UserError(f"{path} is plain text, without columns {columns}. Use .jsonl or .parquet.")
    return _read_text(path)


def is_json(path: PathLike) -> bool:
    return _suffix(path) in (".jsonl", ".ndjson", ".json")


def is_plain(path: PathLike) -> bool:
    return not is_json(path) and _suffix(path) not in (
        ".parquet",
        ".csv",
        ".tsv",
        ".xlsx",
        ".arrow",
    )


def is_data_file(name: str) -> bool:
    """Whether a file found in a folder belongs to the corpus, unlike a README.md or metadata."""
    return _suffix(name) in (".txt", ".jsonl", ".ndjson", ".parquet")


@contextlib.contextmanager
def open_text(path: PathLike) -> Iterator[TextIO]:
    """Opens UTF-8 text, gzipped if it is named so, dropping a BOM and normalising line ends."""
    with _open(path) as file:
        unzipped: Any = (
            gzip.GzipFile(mode="rb", fileobj=file) if str(path).lower().endswith(".gz") else file
        )
        with as_text(unzipped, path) as text:
            yield text


@contextlib.contextmanager
def as_text(file: BinaryIO, name: PathLike) -> Iterator[TextIO]:
    try:
        with io.TextIOWrapper(file, "utf-8-sig") as text:
            yield text
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise UserError(f"{name} is not UTF-8 near {near!r}. Save it as UTF-8.") from error


def select(row: Mapping[str, Any], columns: Sequence[str], where: str) -> Record:
    """The row's text in the given columns. A null counts as no text."""
    texts = []
    for column in columns:
        if column not in row:
            raise UserError(
                f"{where} has no column {column!r}, only {list(row)}. To train, name the right "
                "one in data.text_column, or for pairs data.prompt_column and data.answer_column."
            )
        value = "" if row[column] is None else row[column]
        try:
            text = value.decode() if isinstance(value, bytes) else value
            if not text.isascii():
                text.encode()  # JSON can spell half a surrogate pair, which is no character.
        except (AttributeError, UnicodeError):
            raise UserError(
                f"{where}: {column!r} is {value!r:.60}, which is not valid text. "
                "Mend or remove the row, or choose another column."
            ) from None
        texts.append(text)
    return tuple(texts)


@contextlib.contextmanager
def _open(path: PathLike) -> Iterator[BinaryIO]:
    try:
        if str(path).startswith("gs://"):
            with bucket(path) as storage, storage.open(str(path)) as file:
                yield file
        else:
            with open(os.path.expanduser(path), "rb") as file:
                yield file
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {reason}. Check the path and the file.") from error


def _suffix(path: PathLike) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def _read_text(path: PathLike) -> Iterator[Record]:
    with open_text(path) as file:
        # Blank lines at the two ends are an editor's doing, not part of the document.
        text = file.read(_FRAGMENT_CHARACTERS).lstrip("\n")
        if "\0" in text:
            raise UserError(f"{path} holds NUL bytes, so it is not plain text. Save it as UTF-8.")
        while more := file.read(_FRAGMENT_CHARACTERS):
            cut = match.end() if (match := _UP_TO_LAST_WORD_END.match(text)) else len(text)
            yield (Fragment(text[:cut]),)
            text = text[cut:] + more
        yield (text.rstrip(),)


def _read_json_lines(path: PathLike, columns: Sequence[str]) -> Iterator[Record]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if not isinstance(row, dict):
                raise UserError(
                    f"{path}, line {number} is not a JSON object: {line.strip()[:60]!r}. "
                    'Write one whole object a line, such as {"text": "..."}.'
                )
            yield select(row, columns, f"{path}, line {number}")


def _read_parquet(path: PathLike, columns: Sequence[str]) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with _open(path) as raw:
        try:
            # Buffered reads keep memory flat even when the file is one huge row group.
            file = pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
            select(dict.fromkeys(file.schema_arrow.names), columns, str(path))
            first = 1
            for batch in file.iter_batches(256, columns=list(set(columns)), use_threads=False):
                texts = [batch[column].to_pylist() for column in columns]
                if set(map(type, itertools.chain(*texts))) == {str}:  # Nothing to check or mend.
                    yield from zip(*texts, strict=True)
                else:
                    for number, row in enumerate(batch.to_pylist(), first):
                        yield select(row, columns, f"{path}, row {number}")
                first += len(batch)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(
                f"Cannot read {path} as Parquet ({error}). Get a whole copy."
            ) from error
