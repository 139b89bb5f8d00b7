"""Reads CSV, TSV and Parquet files."""

import csv
import itertools
from collections.abc import Sequence

from sflm_jax.errors import UserError, first_line
from sflm_jax.inputs.records import MAX_CHARACTERS, Rows, numbered, require_columns
from sflm_jax.inputs.streams import open_bytes, open_text
from sflm_jax.runtime.paths import PathLike


def read_cells(path: PathLike, *, tabs: bool) -> Rows:
    """The place and cells of each row of a CSV or TSV file, including the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    with open_text(path) as file:
        number, top = next(((n, line) for n, line in enumerate(file, 1) if line.strip()), (1, ""))
        # Where the comma is the decimal mark, spreadsheets write a .csv with semicolons.
        delimiter = "\t" if tabs else max(",;\t", key=top.count)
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


def by_header(rows: Rows, columns: Sequence[str]) -> Rows:
    """Turns lists of cells into dicts, with the first row as their keys."""
    header: list[str] = []
    for where, cells in rows:
        if not any(map(str.strip, cells)) and not len(cells) == len(header) == 1:
            continue  # A blank row. In a table of one column, "" is a record without text.
        if not header and cells == ["sep=", ""]:
            continue  # A hint for Excel.
        if not header:
            header = cells
            loose = {column.lower(): column for column in columns if column not in header}
            names = [loose.get(name.strip().lower(), name) for name in header]
            require_columns(names, columns, f"The header in {where}")
        elif cells == header:
            raise UserError(f"{where} repeats the header. Remove it.")
        elif len(cells) != len(header):
            raise UserError(
                f"{where} has {len(cells)} cell(s), but the header has {len(header)}. Put quotes "
                "round a cell that holds a separator or a line break, and check the file is whole."
            )
        else:
            yield where, dict(zip(names, cells, strict=True))


def read_parquet(path: PathLike, columns: Sequence[str]) -> Rows:
    """Reads the given columns, or all if none is given."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_bytes(path) as raw:
        try:
            # Buffered reads keep memory flat even when the file is one huge row group.
            file = pq.ParquetFile(
                raw, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            require_columns(file.schema_arrow.names, columns, str(path))
            batches = file.iter_batches(256, columns=[*{*columns}] or None, use_threads=False)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from numbered(rows, path, "row")
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(
                f"Cannot read {path} as Parquet ({first_line(error)}). Get a whole copy."
            ) from error


def _spans_rows(cells: list[str]) -> bool:
    """Whether each of the row's lines is a whole row, as in a TSV file written without quoting."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 < len(cells) and all(x.count("\t") == len(cells) - 1 for x in lines)
