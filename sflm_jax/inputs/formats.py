"""Tells a file's format from its name, and reads it with that format's reader."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from sflm_jax.errors import UserError
from sflm_jax.inputs import json_files, table_files
from sflm_jax.inputs.records import Fragment, Record, Rows, numbered, select
from sflm_jax.inputs.streams import COMPRESSIONS, not_text, open_text
from sflm_jax.runtime.paths import PathLike

_SUFFIXES = {
    "text": ".txt .md .rst .py",
    "jsonl": ".jsonl .ndjson .jsonlines",
    "json": ".json",
    "csv": ".csv",
    "tsv": ".tsv .tab",
    "parquet": ".parquet",
    "other": ".xlsx .xls .ods .numbers .docx .doc .odt .rtf .pdf .arrow .feather .npy .npz .pkl "
    ".zip .tar .tgz .7z .rar .lz4",
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}

_FRAGMENT_CHARACTERS = 2**16
_BOUNDARY = "<|endoftext|>"
_BOUNDARY_LINE = re.compile(rf"\n[ \t]*{re.escape(_BOUNDARY)}[ \t]*(?=\n)")

# The starts of files that decode as UTF-8 but are not plain text.
_JSON_START = re.compile(r"""\s*(\[\s*)?\{\s*["'][^"'\n]*["']\s*:|\s*\[\s*"[^\n]*"\s*[,\]]""")
_TABLE_START = re.compile(r'\s*+(?P<header>(?:"?\w[\w -]*+"?)?(?:[,;\t]"?\w[\w -]*+"?)++)\n')
_OTHER_START = ("%PDF-", "{\\rtf", "version https://git-lfs.github.com/spec/")


def format_of(path: PathLike) -> str | None:
    """A key of `_SUFFIXES`, by the last suffix that is known: a.jsonl.00 is JSON Lines."""
    suffixes = reversed(PurePath(str(path).lower()).suffixes)
    return next((_FORMATS[suffix] for suffix in suffixes if suffix in _FORMATS), None)


def is_plain(path: PathLike) -> bool:
    return format_of(path) in ("text", None)


def is_data_file(name: str) -> bool:
    """Whether a file found in a folder belongs to the corpus. JSON and CSV are often metadata."""
    path = PurePath(name.lower())
    while path.suffix in COMPRESSIONS or path.suffix[1:].isdecimal():  # As in a.jsonl.00.gz.
        path = path.with_suffix("")
    return path.suffix == ".txt" or _FORMATS.get(path.suffix) in ("jsonl", "parquet")


def read_file(path: PathLike, columns: Sequence[str]) -> Iterator[Record]:
    """The text in the given columns, row by row; or the documents of plain text."""
    if not is_plain(path):
        return (select(row, columns, where) for where, row in read_rows(path, columns))
    if len(columns) > 1:
        raise UserError(
            f"{path} is named as plain text, which has no columns {list(columns)}. "
            "Give a .jsonl, .json, .csv, .tsv or .parquet file."
        )
    return _read_documents(path, columns[0])


def read_rows(path: PathLike, columns: Sequence[str] = ()) -> Rows:
    """The rows of a file that is not plain text, as dicts that have the given columns.

    Without columns, a row is any JSON value, or a list of CSV cells; the header is a row too.
    """
    match kind := format_of(path):
        case "jsonl" | "json":
            values = json_files.read_values(path)
            return json_files.as_objects(values, columns) if columns else values
        case "csv" | "tsv":
            cells = table_files.read_cells(path, tabs=kind == "tsv")
            return table_files.by_header(cells, columns) if columns else cells
        case "parquet":
            return table_files.read_parquet(path, columns)
    raise UserError(
        f"{path} is of a kind that is not read. Unpack it if it is an archive, or else save it "
        "as .txt, .jsonl, .csv or .parquet."
    )


def read_lines(path: PathLike, column: str) -> list[tuple[str, str]]:
    """The lines of plain text, each after its place. A table that has `column` is refused."""
    with open_text(path) as file:
        check_plain(text := file.read(), path, column)
    return list(numbered(text.split("\n"), path))


def check_plain(start: str, name: PathLike, column: str) -> None:
    """Refuses a file whose start shows that it is not the plain text that its name suggests."""
    if "\0" in start:
        raise not_text(f"{name} holds NUL bytes, so it is not plain text")
    if start.startswith(_OTHER_START):
        raise UserError(f"{name} begins {start[:30]!r}, so it is not plain text. Give the text.")
    # A name such as .md or .py is trusted, unless the file has the wanted column.
    unnamed, table = format_of(name) is None, _TABLE_START.match(start)
    header = table["header"].lower() if table else ""
    # One line such as "Hello,world" does not make a table.
    counts = [len(re.findall("[,;\t]", row)) for row in start.strip().split("\n", 2)[:2]]
    is_regular = len(counts) == 2 and counts[1] >= counts[0]
    if _JSON_START.match(start) and (
        unnamed or f'"{column}":' in start or (".txt" in str(name).lower() and '":' in start[:99])
    ):
        kind = "JSON, and end its name in .jsonl or .json"
    elif header and (
        column.lower() in re.split('[,;\t"]', header)
        or (unnamed and is_regular and " " not in header)
    ):
        kind = "a table, and end its name in .csv or .tsv"
    else:
        return
    raise UserError(
        f"{name} is named as plain text, but begins {start.strip()[:60]!r}. Check that it is "
        f"{kind}; or, to use it as it stands, put its text in a .jsonl file's {column!r} column."
    )


def _read_documents(path: PathLike, column: str) -> Iterator[Record]:
    """Splits plain text in bounded memory, and drops the blank lines around each document."""
    with open_text(path) as file:
        check_plain(more := file.read(_FRAGMENT_CHARACTERS), path, column)
        text, in_document, found = "\n", False, False
        while True:
            text += more or f"\n{_BOUNDARY}\n"
            # Looking for one character is many times faster than the regular expression.
            *ended, text = _BOUNDARY_LINE.split(text) if "|" in text else [text]
            for end in ended:
                if in_document or end.strip():
                    yield ((end if in_document else end.lstrip("\n")).rstrip(),)
                    in_document, found = False, True
            if not more:
                break
            # Hold back the end: it may be the start of a boundary, or blank lines before one.
            part = text.rstrip()[: -len(_BOUNDARY)].rstrip()
            if part and len(text) > _FRAGMENT_CHARACTERS:
                yield (Fragment(part if in_document else part.lstrip("\n")),)
                text, in_document = text[len(part) :], True
            more = file.read(max(_FRAGMENT_CHARACTERS, len(text)))  # Linear in a long blank run.
        if not found:
            yield ("",)  # So that the file is counted among the records without text.
