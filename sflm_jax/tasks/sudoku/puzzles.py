"""Parses Sudoku puzzles in the many forms that people write them in."""

import json
import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sflm_jax.errors import UserError
from sflm_jax.inputs import formats
from sflm_jax.inputs.records import numbered
from sflm_jax.inputs.streams import open_text
from sflm_jax.runtime.paths import PathLike
from sflm_jax.tasks.sudoku import rules
from sflm_jax.tasks.sudoku.rules import BOX_SHAPES, is_valid

_FIELD = re.compile(r"""[^\s,;:|"'`+=\[\](){}\u2500-\u257f]+""")
_CELL = re.compile(r"[0-9._*-]")
_BLANKS = str.maketrans("._*-", "0000")
_RULE = re.compile(r"--|==|[\u2500\u2501\u2550]")  # In a line without digits.
_WORD = re.compile(r"([^\W\d_])(?!\1)[^\W\d_]")  # Not "xx", which may be two blanks.
_SPREADSHEET_DAMAGE = re.compile(r"\b\d([.,]\d+)?[Ee]\+\d\d\b|#(N/A|[A-Z/0]+[!?])")
_HASH = re.compile(r"\b(?=(?:\d*[a-f]){8})[0-9a-f]{64}\b")  # An id as long as a damaged grid.
_FEWEST_CLUES = {4: 4, 6: 8, 9: 17}  # Of any puzzle with one solution.
_PUZZLES_AT_ONCE = 1024


class Puzzle(NamedTuple):
    place: str  # Such as "puzzles.txt, line 5".
    clues: str
    solution: str | None


def parse_puzzle(text: str, size: int) -> str:
    """The digits of the one puzzle in `text`, with 0 for a blank. A lone grid may be full."""
    found = list(_grids(numbered(text.splitlines(), "The puzzle"), size))
    grids = [grid for _, grids in found for grid in grids]
    if len(grids) > 1:
        grids = [puzzle.clues for puzzle in _paired(found, size)]
    if len(grids) != 1:
        raise UserError(f"Found {len(grids)} puzzles in {text[:100]!r}, not one. {_hint(size)}")
    return grids[0]


def read_puzzles(path: PathLike, size: int) -> list[tuple[str, str | None]]:
    """Every puzzle in a file, with its solution where the file gives one."""
    return [puzzle[1:] for puzzle in in_file(path, size)]


def read_solved_puzzles(path: PathLike, size: int) -> list[tuple[str, str]]:
    """Each distinct puzzle in a file with its only solution, so that exact match is a fair test."""
    puzzles, places = in_file(path, size), dict[str, str]()
    for place, clues, _ in puzzles:
        if size**2 - clues.count("0") < _FEWEST_CLUES[size]:  # The search could take very long.
            raise _not_unique(place, "several solutions, or none")
        places.setdefault(clues, place)
    if repeats := len(puzzles) - len(places):
        logging.getLogger(__name__).warning("Leaving out %d repeat(s) in %s.", repeats, path)
    distinct, solutions = list(places), []
    for start in range(0, len(distinct), _PUZZLES_AT_ONCE):
        some = distinct[start : start + _PUZZLES_AT_ONCE]
        solutions += _only_solutions(some, [places[clues] for clues in some])
    return list(zip(distinct, solutions, strict=True))


def in_lines(lines: Iterable[str], size: int, name: str) -> list[Puzzle]:
    return _paired(_grids(numbered(lines, name), size), size)


def in_file(path: PathLike, size: int) -> list[Puzzle]:
    if formats.is_plain(path):
        with open_text(path) as lines:
            puzzles = in_lines(lines, size, str(path))
    else:
        rows = ((place, _as_line(row, size)) for place, row in formats.read_rows(path))
        header = formats.format_of(path) in ("csv", "tsv")
        puzzles = _paired(_grids(rows, size, titles=header, table=True), size)
    if not puzzles:
        raise UserError(f"{path} holds no puzzles. {_hint(size)}")
    return puzzles


def format_grid(digits: str) -> str:
    """Draws a grid, with lines between its boxes and a dot for a blank."""
    size = math.isqrt(len(digits))
    height, width = BOX_SHAPES[size]
    cells = digits.replace("0", ".")
    runs = [" ".join(cells[i : i + width]) for i in range(0, len(cells), width)]
    rows = [" | ".join(runs[i : i + height]) for i in range(0, len(runs), height)]
    rule = "-+-".join(["-" * len(runs[0])] * height)
    return f"\n{rule}\n".join("\n".join(rows[i : i + height]) for i in range(0, size, height))


def _hint(size: int) -> str:
    return (
        f"Write a {size}x{size} puzzle as {size * size} cells on one line, or as {size} lines of "
        f"{size}, with the digits 1 to {size} and . or 0 for a blank. Begin a comment with '# '. "
        "In a spreadsheet, format the cells as text, or it rounds them and drops leading zeros."
    )


def _as_line(row: Any, size: int) -> str:
    """A row of CSV, JSON or Parquet as a line of text, with each grid in it as one field."""
    if isinstance(row, dict):
        named = "puzzle" in row or "prompt" in row
        row = [v for k, v in row.items() if not named or k in ("puzzle", "prompt", "solution")]
        row = row if any(row) else [None]  # An empty record is no blank line.
    values = row if isinstance(row, list) else [row]
    texts = (x if isinstance(x, str) else json.dumps(x, default=str) for x in values)
    return ",".join(_drawn_grid(text, size) or text for text in texts)


def _drawn_grid(text: str, size: int) -> str | None:
    lines = (line for line in text.splitlines() if not _is_rule(line, size))
    cells = _joined([field for line in lines for field in _FIELD.findall(line)])
    return cells if len(cells) == size**2 else None


def _joined(fields: list[str]) -> str:
    """The cells, if the fields are even groups of them. An id beside a short grid is not."""
    cells = "".join(fields)
    return cells if len(set(map(len, fields))) == 1 and not _CELL.sub("", cells) else ""


def _is_rule(line: str, size: int) -> bool:
    """Spaced dashes are a row of blanks if they are as many as its cells, and have no corners."""
    if re.fullmatch(r"[-+| ]+", line) and ("+" in line or line.count("-") != size):
        return True
    return bool(_RULE.search(line)) and not any(map(str.isalnum, line))


def _grids(
    lines: Iterable[tuple[str, str]], size: int, *, titles: bool = True, table: bool = False
) -> Iterator[tuple[str, list[str]]]:
    """The grids on each line, or the one grid on several, after the place where they begin."""
    rows: list[str] = []  # Of a grid that spans several lines.
    first = ""
    for place, line in lines:
        line = unicodedata.normalize("NFKC", line).strip()  # Full-width digits, and "…" for dots.
        fields = _FIELD.findall(line := _HASH.sub("hash", line))
        if not fields or _is_rule(line, size) or re.match(r"#+(\s|$)", line):
            continue
        cells = _joined(fields)
        # A field that is nearly a grid counts as one, so that damage is refused, not passed over.
        long = [f for f in fields if len(f) > 0.75 * size**2 and len(_CELL.findall(f)) >= size]
        grids = [cells] if len(cells) == size**2 else long
        damaged = _SPREADSHEET_DAMAGE.search(line)
        if len(cells) == size:
            first = first if rows else place
            rows.append(cells)
            if len(rows) == size:
                yield first, [_digits("".join(rows), size, first)]
                rows = []
        elif grids and not (rows or damaged) and all(len(_joined([g])) == size**2 for g in grids):
            yield place, [_digits(grid, size, place) for grid in grids]
            titles = not table  # Below a table's header, every row must hold a puzzle.
        elif rows or grids or damaged or not (titles and _is_title(line, size)):
            within = f" as row {len(rows) + 1} of a grid" if rows else ""
            raise UserError(f"{place}: cannot read {line[:200]!r}{within}. {_hint(size)}")
    if rows:
        raise UserError(f"{first}: the text ends after {len(rows)} rows of a grid. {_hint(size)}")


def _is_title(line: str, size: int) -> bool:
    """Whether the line has words, and too few cells to be what is left of a grid or a row."""
    if sum(bool(re.fullmatch(r"[A-Za-z]\w*\d", name)) for name in line.split(",")) >= size**2:
        return True  # A header with a column for each cell.
    runs = [run for run in re.findall(r"[0-9._*]+", line) if run.strip("._*")]
    return (
        bool(_WORD.search(line))
        and len(re.findall(r"[0-9.]", line)) < max(_FEWEST_CLUES[size], 9)  # A date has 8.
        and all(len(run) < max(size, 6) for run in runs)
        and sum(len(field) == 1 for field in _FIELD.findall(line)) <= size
    )


def _digits(cells: str, size: int, place: str) -> str:
    if int(largest := max(digits := cells.translate(_BLANKS))) > size:
        raise UserError(f"{place}: the digit {largest} is too large. {_hint(size)}")
    return digits


def _paired(found: Iterable[tuple[str, list[str]]], size: int) -> list[Puzzle]:
    """A grid with blanks is a puzzle. A full one must solve the puzzle beside or before it."""
    puzzles: list[Puzzle] = []
    units = rules.units(size).tolist()
    for place, grids in found:
        unsolved = [grid for grid in grids if "0" in grid]
        if len(unsolved) > 1:
            raise UserError(f"{place} has {len(unsolved)} grids with blanks. Give one a line.")
        for clues in unsolved:
            given = ([clues[cell] for cell in unit if clues[cell] != "0"] for unit in units)
            if any(len(set(digits)) < len(digits) for digits in given):
                raise UserError(
                    f"{place}: {clues} has no solution, as a digit occurs twice in a row, column "
                    "or box. Fix or remove it."
                )
            puzzles.append(Puzzle(place, clues, None))
        for full in (grid for grid in grids if "0" not in grid):
            if not puzzles or puzzles[-1].solution or not is_valid(puzzles[-1].clues, full):
                raise UserError(
                    f"{place}: {full} has no blanks, so it is no puzzle, and it does not solve an "
                    "unsolved one beside or just before it. Fix or remove it."
                )
            puzzles[-1] = puzzles[-1]._replace(solution=full)
    return puzzles


def _only_solutions(puzzles: list[str], places: list[str]) -> list[str]:
    grids = np.stack([rules.to_array(puzzle) for puzzle in puzzles])
    boards = rules.to_boards(grids)
    solved = rules.search(boards)
    for index in np.flatnonzero(solved[0] == 0):
        raise _not_unique(places[index], "no solution")
    # A second solution would agree with the first up to some blank, and differ there.
    owners, blanks = np.nonzero(grids == 0)
    before = np.arange(len(boards))[:, None] < blanks
    others = np.where(before, solved[:, owners], boards[:, owners])
    others[blanks, np.arange(len(blanks))] ^= solved[blanks, owners]
    for index in owners[rules.search(others)[0] > 0]:
        raise _not_unique(places[index], "several solutions")
    return ["".join(str(bit.bit_length()) for bit in board) for board in solved.T.tolist()]


def _not_unique(place: str, solutions: str) -> UserError:
    return UserError(
        f"{place}: the puzzle has {solutions}, but accuracy compares with exactly one. "
        "Fix or remove it."
    )
