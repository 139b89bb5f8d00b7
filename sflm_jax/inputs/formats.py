"""Reads records from one text, JSON, CSV or Parquet file. Its name tells its format."""

import csv
import dataclasses
import itertools
import json
import numbers
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from sflm_jax.errors import UserError, first_line
from sflm_jax.inputs.streams import COMPRESSIONS, not_text, open_bytes, open_text
from sflm_jax.runtime.paths import PathLike

Record = tuple[str, ...]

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
_MOST_CHARACTERS = 2**30  # Of a JSON line, a JSON array or a CSV cell, which are read whole.
_BOUNDARY = "<|endoftext|>"
_BOUNDARY_LINE = re.compile(rf"\n[ \t]*{re.escape(_BOUNDARY)}[ \t]*(?=\n)")
# How files begin that decode as UTF-8 but are not plain text.
_JSON_START = re.compile(r"""\s*(\[\s*)?\{\s*["'][^"'\n]*["']\s*:|\s*\[\s*"[^\n]*"\s*[,\]]""")
_TABLE_START = re.compile(r'\s*+(?P<header>(?:"?\w[\w -]*+"?)?(?:[,;\t]"?\w[\w -]*+"?)++)\n')
_OTHER_START = ("%PDF-", "{\\rtf", "version https://git-lfs.github.com/spec/")


@dataclasses.dataclass(frozen=True)
class Source:
    name: str  # The path of its file.
    identity: str  # Changes whenever the content may have.
    read: Callable[[Sequence[str]], Iterator[Record]]  # Takes the names of the columns.


class Fragment(str):
    """Part of a long document, which goes on in the next record."""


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
    return _read_text(path, columns[0])


def read_rows(path: PathLike, columns: Sequence[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each row of a file that is not plain text, after its place, such as "a.csv, line 2"."""
    match format_of(path):
        case "jsonl" | "json":
            return _read_json_rows(path, columns)
        case "csv" | "tsv":
            return _read_csv_rows(path, columns)
        case "parquet":
            return _read_parquet(path, columns)
    raise _unreadable(path)


def read_values(path: PathLike) -> Iterator[tuple[str, Any]]:
    """Like `read_rows`, whatever the columns. A CSV row is a list, and so is its header."""
    match format_of(path):
        case "jsonl" | "json":
            return _read_json(path)
        case "csv" | "tsv":
            return _read_csv(path)
        case "parquet":
            return _read_parquet(path)
    raise _unreadable(path)


def select(row: Mapping[str, Any], columns: Sequence[str], where: str) -> Record:
    """The row's text in the given columns. A null counts as no text."""
    texts = []
    for column in columns:
        if column not in row:
            _require(row, columns, where)
        value = "" if row[column] is None else row[column]
        # A number may be an answer, but a column of them is no corpus.
        if type(value) is not str and len(columns) > 1 and _is_whole(value):
            value = str(int(value))
        try:
            text = value.decode() if isinstance(value, bytes) else value
            if not text.isascii():
                text.encode()  # JSON can spell half a surrogate pair, which is no character.
        except (AttributeError, UnicodeError):
            raise UserError(
                f"{where}: {column!r} is {value!r:.60}, which is not valid text. "
                "Store it as a string, remove the row, or choose another column."
            ) from None
        texts.append(text)
    return tuple(texts)


def check_plain(start: str, name: PathLike, column: str) -> None:
    """Refuses a file whose start shows that it is not the plain text that its name suggests."""
    if "\0" in start:
        raise not_text(f"{name} holds NUL bytes, so it is not plain text")
    if start.startswith(_OTHER_START):
        raise UserError(f"{name} begins {start[:30]!r}, so it is not plain text. Give the text.")
    # A name such as .md or .py is believed, unless the file has the very column that is wanted.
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


def _read_json(path: PathLike) -> Iterator[tuple[str, Any]]:
    """The place and value of each line of JSON Lines, or of each item of one JSON array."""
    with open_text(path) as file:
        every = enumerate(iter(lambda: file.readline(_MOST_CHARACTERS + 1), ""), 1)
        # Files that were joined may each begin with a BOM.
        lines = ((n, line.removeprefix("\ufeff")) for n, line in every if not line.isspace())
        number, line = next(lines, (0, ""))
        if re.match(r"\s*\[", line) and line.rstrip().endswith("]"):
            head = [(number, line), *itertools.islice(lines, 1)]
            is_one_value = len(head) == 1
        else:
            head = [(number, line)] * bool(line)
            is_one_value = bool(re.match(r"\s*(\[|\{\s*$)", line))  # It may span lines.
        if not is_one_value:
            for number, line in itertools.chain(head, lines):
                yield f"{path}, line {number}", _parse_json(line, path, number)
            return
        pieces = iter(lambda: file.read(2**20), "")  # One read would reserve the limit.
        rest = itertools.islice(pieces, _MOST_CHARACTERS // 2**20 + 1)
        whole = _parse_json("".join([line, *rest]), path, number)
        # An array of numbers is one record, such as a puzzle's cells.
        has_items = isinstance(whole, list) and not (whole and all(map(_is_whole, whole)))
        for index, item in enumerate(whole if has_items else [whole], 1):
            yield f"{path}, item {index}", item


def _read_csv(path: PathLike) -> Iterator[tuple[str, list[str]]]:
    """The place and cells of each row, the header included."""
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_CHARACTERS))
    with open_text(path) as file:
        number, top = next(((n, line) for n, line in enumerate(file, 1) if line.strip()), (1, ""))
        # Where the comma is the decimal mark, spreadsheets write a .csv with semicolons.
        delimiter = "\t" if format_of(path) == "tsv" else max(",;\t", key=top.count)
        spaced = 0 < top.count(delimiter) == top.count(f"{delimiter} ")
        lines = itertools.chain([top], file)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        where = f"{path}, line {number}"
        try:
            for cells in reader:
                if delimiter == "\t" and _spans_rows(cells):
                    raise csv.Error("a quote at a cell's start joins it to the next rows")
                yield where, cells
                where = f"{path}, line {number + reader.line_num}"
        except csv.Error as error:
            raise UserError(
                f"{where}: the row is cut off or badly quoted ({error}). Put a cell that holds "
                'quotes in quotes, and double its own: "He said ""no""."'
            ) from None


def _spans_rows(cells: list[str]) -> bool:
    """Whether each of the row's lines is a whole row, as in a TSV file written without quoting."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 < len(cells) and all(x.count("\t") == len(cells) - 1 for x in lines)


def _read_parquet(
    path: PathLike, columns: Sequence[str] | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The place and the given columns, or all, of each row."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_bytes(path) as raw:
        try:
            # Buffered reads keep memory flat even when the file is one huge row group.
            file = pq.ParquetFile(
                raw, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            _require(file.schema_arrow.names, columns or (), str(path))
            wanted = columns and list(set(columns))
            batches = file.iter_batches(256, columns=wanted, use_threads=False)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(
                f"Cannot read {path} as Parquet ({first_line(error)}). Get a whole copy."
            ) from error


def _read_text(path: PathLike, column: str) -> Iterator[Record]:
    """Documents, without the blank lines at their ends, which are an editor's doing."""
    with open_text(path) as file:
        check_plain(more := file.read(_FRAGMENT_CHARACTERS), path, column)
        text, inside, found = "\n", False, False
        while True:
            text += more or f"\n{_BOUNDARY}\n"
            # Looking for one character is many times faster than the regular expression.
            *ended, text = _BOUNDARY_LINE.split(text) if "|" in text else [text]
            for end in ended:
                if inside or end.strip():
                    yield ((end if inside else end.lstrip("\n")).rstrip(),)
                    inside, found = False, True
            if not more:
                break
            # What may turn out to be a boundary, or the blank lines before one, is held back.
            part = text.rstrip()[: -len(_BOUNDARY)].rstrip()
            if part and len(text) > _FRAGMENT_CHARACTERS:
                yield (Fragment(part if inside else part.lstrip("\n")),)
                text, inside = text[len(part) :], True
            more = file.read(max(_FRAGMENT_CHARACTERS, len(text)))  # Linear in a long blank run.
        if not found:
            yield ("",)  # So that the file is counted among the records without text.


def _read_json_rows(path: PathLike, columns: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for where, value in _read_json(path):
        if isinstance(value, str) and len(columns) == 1:
            value = {columns[0]: value}
        if not isinstance(value, dict):
            example = json.dumps(dict.fromkeys(columns, "..."))
            raise UserError(f"{where} is not a JSON object: {value!r:.60}. Write it as {example}.")
        yield where, value


def _parse_json(text: str, path: PathLike, line: int) -> Any:
    if len(text) > _MOST_CHARACTERS:
        cause = f"it has more than {_MOST_CHARACTERS:,} characters"
    else:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            place = min(error.pos, len(text.rstrip()))
            line += text.count("\n", 0, place)
            cause = f"{error.msg}, near {text[max(place - 30, 0) : place + 30].strip()!r}"
        except RecursionError:
            cause = "it is nested too deeply"
        except ValueError as error:  # A number of thousands of digits.
            cause = str(error).partition(":")[0]
    raise UserError(
        f"{path}, line {line} cannot be read as JSON ({cause}). "
        "Write one whole object a line, or one array of objects."
    )


def _read_csv_rows(path: PathLike, columns: Sequence[str]) -> Iterator[tuple[str, dict[str, str]]]:
    header: list[str] = []
    for where, cells in _read_csv(path):
        if not any(map(str.strip, cells)) and not len(cells) == len(header) == 1:
            continue  # A blank row. In a table of one column, "" is a record without text.
        if not header and cells == ["sep=", ""]:
            continue  # A hint for Excel.
        if not header:
            header = cells
            loose = {column.lower(): column for column in columns if column not in header}
            names = [loose.get(name.strip().lower(), name) for name in header]
            _require(names, columns, f"The header in {where}")
        elif cells == header:
            raise UserError(f"{where} repeats the header. Remove it.")
        elif len(cells) != len(header):
            raise UserError(
                f"{where} has {len(cells)} cell(s), but the header has {len(header)}. Put quotes "
                "round a cell that holds a separator or a line break, and check the file is whole."
            )
        else:
            yield where, dict(zip(names, cells, strict=True))


def _require(names: Collection[str], columns: Sequence[str], where: str) -> None:
    for column in columns:
        if (count := list(names).count(column)) > 1:
            raise UserError(f"{where} has {count} columns named {column!r}. Rename all but one.")
        if not count:
            way_out = f"Rename the right one to {column!r}"
            if len(columns) > 1:
                way_out += ", or to train, name it in data.prompt_column or data.answer_column"
            elif column != "prompt":  # No setting names the column of a prompt file.
                way_out += ", or name it in data.text_column"
            raise UserError(
                f"{where} has no column {column!r}, only {list(names)!r:.300}. {way_out}."
            )


def _unreadable(path: PathLike) -> UserError:
    return UserError(
        f"{path} is of a kind that is not read. Unpack it if it is an archive, or else save it "
        "as .txt, .jsonl, .csv or .parquet."
    )


def _is_whole(value: Any) -> bool:
    """Floats count because pandas turns a column of integers with a gap into them."""
    if isinstance(value, float):
        return value.is_integer() and abs(value) < 2**53  # Larger ones have lost digits.
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
