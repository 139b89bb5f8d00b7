"""The columns of a prompt file: which one has the prompts, and the others for the JSON output."""

import base64
import contextlib
import datetime
import itertools
import json
import logging
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from sflm_jax.errors import UserError, first_line
from sflm_jax.inputs import formats

_NOT_FINITE = {"NaN": None, "Infinity": "Infinity", "-Infinity": "-Infinity"}


def prompt_column(path: str, trained_on: str | None) -> str | None:
    """The column that the model was trained on, or None if `prompt` should be read."""
    if trained_on is None or not _has_column(path, "prompt"):
        return trained_on
    if trained_on != "prompt" and _has_column(path, trained_on):
        message = "Reading the column 'prompt' of %s. For %r, pass --config.data.prompt_column=%s."
        logging.getLogger(__name__).warning(message, path, trained_on, trained_on)
    return None


def other_columns(
    path: str, prompts: Sequence[tuple[str, str]], taken: Collection[str]
) -> list[dict[str, Any]]:
    """For each (place, prompt), its row as JSON values, under names that are not `taken`."""
    found = _rows(path, {place for place, _ in prompts})
    rows = [found.get(place, {}) for place, _ in prompts]
    if all(row.get("prompt", text) == text for row, (_, text) in zip(rows, prompts, strict=True)):
        rows = [{name: x for name, x in row.items() if name != "prompt"} for row in rows]
    names = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    renamed = dict(zip(names, _unique(names, taken, path), strict=True))
    return [{renamed[name]: x for name, x in row.items()} for row in rows]


def _has_column(path: str, name: str) -> bool:
    with contextlib.suppress(UserError):  # A damaged file is reported when its prompts are read.
        return any(name in row for _, row in itertools.islice(formats.read_rows(path, [name]), 1))
    return False


def _rows(path: str, places: Collection[str]) -> dict[str, dict[str, Any]]:
    """The rows at these places that have named columns."""
    has_header, header = formats.format_of(path) in ("csv", "tsv"), list[str]()
    rows: dict[str, Any] = {}
    try:
        for place, row in formats.read_rows(path):
            if place in places:
                rows[place] = json.loads(
                    json.dumps(row, default=_as_text), parse_constant=_NOT_FINITE.get
                )
            elif has_header and not rows and any(map(str.strip, row)):
                header = row  # Titles may precede it in a file of puzzles.
    except UserError:
        raise
    except (ValueError, OverflowError) as error:  # Such as a Parquet date that Python lacks.
        raise UserError(
            f"A column of {path} cannot be copied to the output ({first_line(error)}). Store it "
            "as text, or remove it."
        ) from None
    if header:
        header += [""] * (max(map(len, rows.values()), default=0) - len(header))
        names = _unique(header, (), path)
        return {place: dict(zip(names, row, strict=False)) for place, row in rows.items()}
    return {place: row for place, row in rows.items() if isinstance(row, dict)}


def _unique(names: Sequence[str], taken: Iterable[str], path: str) -> list[str]:
    """Puts `input_` before a name that is taken or repeated, and a number after it if need be."""
    used, every, unique = set(taken), set(names), list[str]()
    for name in names:
        new = name
        if name in used:
            ends = itertools.chain([""], (f"_{n}" for n in itertools.count(len(unique) + 1)))
            free = (f"input_{name}{end}" for end in ends)
            new = next(x for x in free if x not in used and x not in every)
            message = "The column %r of %s is saved as %r, since its name is taken."
            logging.getLogger(__name__).warning(message, name, path, new)
        used.add(new)
        unique.append(new)
    return unique


def _as_text(value: Any) -> str:
    """A Parquet value that JSON has no type for."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
