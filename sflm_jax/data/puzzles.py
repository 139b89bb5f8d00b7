"""Sudoku puzzles as people write them down."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator

from sflm_jax.data.formats import open_text
from sflm_jax.data.sudoku import BOX_SHAPES, is_valid
from sflm_jax.errors import UserError
from sflm_jax.paths import PathLike

_FIELD_SEPARATORS = re.compile(r"""[\s,;:|"']+""")
_DRAWING = re.compile(r"""[\s,;"'|+=\-\[\]\u2500-\u257f]""")
_RULE = re.compile(r"\D*(--|==|\u2500|\u2550)\D*")  # Its corners may be drawn with . or *.
_CELLS = re.compile(r"[0-9._*]+")
_BLANKS = str.maketrans("._*", "000")


def parse_puzzle(text: str, size: int) -> str:
    """The digits of the one puzzle in `text`, with 0 for a blank."""
    puzzles = list(scan_puzzles(text.splitlines(), size, "The puzzle"))
    if len(puzzles) != 1:
        raise UserError(f"Found {len(puzzles)} puzzles in {text[:100]!r}, not one. {_hint(size)}")
    return puzzles[0][0]


def read_puzzles(path: PathLike, size: int) -> list[tuple[str, str | None]]:
    """Every puzzle in a file, with its solution where the same line gives one."""
    with open_text(path) as lines:
        puzzles = list(scan_puzzles(lines, size, str(path)))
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
        f"{size}, with the digits 1 to {size} and . or 0 for a blank."
    )


def scan_puzzles(lines: Iterable[str], size: int, name: str) -> Iterator[tuple[str, str | None]]:
    """Each puzzle and its solution, if given. Errors speak of the lines as `name`."""
    rows: list[str] = []  # Of a grid that spans several lines.
    in_list = False  # Whether the last puzzle had a line to itself.
    for number, line in enumerate(lines, 1):
        line = unicodedata.normalize("NFKC", line)  # Full-width digits, and dots typed as "…".
        cells, where = _DRAWING.sub("", line), f"{name}, line {number}"
        if not cells or cells.startswith("#") or _RULE.fullmatch(line):
            continue
        fields = _FIELD_SEPARATORS.split(line)
        grids = [field for field in fields if _count_cells(field) > 0.75 * size**2] or [cells]
        if len(cells) == _count_cells(cells) == size:
            rows.append(cells)
            if len(rows) == size:
                yield _checked(["".join(rows)], size, where)
                rows, in_list = [], False
        elif not rows and all(len(grid) == _count_cells(grid) == size**2 for grid in grids):
            yield _checked(grids, size, where)
            in_list = True
        # What is left is a title or a header, unless it may be a damaged puzzle.
        elif rows or _count_cells(cells) > (0 if in_list else 0.75 * len(cells)):
            raise UserError(f"{where}: cannot read {line.strip()[:200]!r}. {_hint(size)}")
    if rows:
        raise UserError(f"{name} ends after {len(rows)} rows of a grid. {_hint(size)}")


def _count_cells(text: str) -> int:
    return sum(map(len, _CELLS.findall(text)))


def _checked(grids: list[str], size: int, where: str) -> tuple[str, str | None]:
    # The puzzle is the grid with more blanks, whichever column it stands in.
    puzzle, *others = sorted((g.translate(_BLANKS) for g in grids), key=lambda g: -g.count("0"))
    if int(max(puzzle)) > size:
        raise UserError(f"{where}: the digit {max(puzzle)} is too large. {_hint(size)}")
    if len(others) > 1 or (others and not is_valid(puzzle, others[0])):
        raise UserError(
            f"{where}: {others[-1]} does not solve the puzzle beside it. "
            "Give one puzzle a line, with its solution or with none."
        )
    return puzzle, others[0] if others else None
