"""Reads JSON Lines, or one JSON array."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from sflm_jax.errors import UserError
from sflm_jax.inputs.records import MAX_CHARACTERS, Rows, is_integer, numbered
from sflm_jax.inputs.streams import open_text
from sflm_jax.runtime.paths import PathLike


def read_values(path: PathLike) -> Rows:
    """The place and value of each line of JSON Lines, or of each item of one JSON array."""
    with open_text(path) as file:
        every = enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1)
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
                yield f"{path}, line {number}", _parse(line, path, number)
            return
        pieces = iter(lambda: file.read(2**20), "")  # One read would allocate the whole limit.
        rest = itertools.islice(pieces, MAX_CHARACTERS // 2**20 + 1)
        whole = _parse("".join([line, *rest]), path, number)
        # An array of numbers is one record, not one for each number.
        has_items = isinstance(whole, list) and not (whole and all(map(is_integer, whole)))
        yield from numbered(whole if has_items else [whole], path, "item")


def as_objects(values: Rows, columns: Sequence[str]) -> Rows:
    for where, value in values:
        if isinstance(value, str) and len(columns) == 1:
            value = {columns[0]: value}
        if not isinstance(value, dict):
            example = json.dumps(dict.fromkeys(columns, "..."))
            raise UserError(f"{where} is not a JSON object: {value!r:.60}. Write it as {example}.")
        yield where, value


def _parse(text: str, path: PathLike, line: int) -> Any:
    if len(text) > MAX_CHARACTERS:
        cause = f"it has more than {MAX_CHARACTERS:,} characters"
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
