"""Records: the text in chosen columns of one row, and the sources that give them."""

import numbers
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sflm_jax.errors import UserError

Record = tuple[str, ...]
Rows = Iterator[tuple[str, Any]]  # Each row with its place, such as "a.csv, line 2".

MAX_CHARACTERS = 2**30  # In a JSON line, a JSON array or a CSV cell, which are read whole.


class Source(NamedTuple):
    name: str  # The path of its file.
    identity: str  # Changes whenever the content may have.
    read: Callable[[Sequence[str]], Iterator[Record]]  # Takes the names of the columns.


class Fragment(str):
    """Part of a long document, which continues in the next record."""


def numbered(rows: Iterable[Any], name: object, unit: str = "line") -> Rows:
    return ((f"{name}, {unit} {number}", row) for number, row in enumerate(rows, 1))


def select(row: Mapping[str, Any], columns: Sequence[str], where: str) -> Record:
    """The row's text in the given columns. A null counts as no text."""
    texts = []
    for column in columns:
        if column not in row:
            require_columns(row, columns, where)
        value = "" if row[column] is None else row[column]
        # A number may be one part of a record, but a column of numbers alone is not a corpus.
        if type(value) is not str and len(columns) > 1 and is_integer(value):
            value = str(int(value))
        try:
            text = value.decode() if isinstance(value, bytes) else value
            if not text.isascii():
                text.encode()  # JSON can spell half a surrogate pair, which is not a character.
        except (AttributeError, UnicodeError):
            raise UserError(
                f"{where}: {column!r} is {value!r:.60}, which is not valid text. "
                "Store it as a string, remove the row, or choose another column."
            ) from None
        texts.append(text)
    return tuple(texts)


def require_columns(names: Collection[str], columns: Sequence[str], where: str) -> None:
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


def is_integer(value: Any) -> bool:
    """Whole floats count too, because pandas stores integers that way if any is missing."""
    if isinstance(value, float):
        return value.is_integer() and abs(value) < 2**53  # Larger ones have lost digits.
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
