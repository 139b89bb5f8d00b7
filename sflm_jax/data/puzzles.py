"""Sudoku puzzles as people write them down."""

import math
import os
import re
from collections.abc import Iterable, Iterator

from sflm_jax.data.formats import open_text
from sflm_jax.data.sudoku import BOX_SHAPES, is_valid
from sflm_jax.errors import UserError

_FIELD_SEPARATORS = re.compile(r"""[\s,;:|"']+""")
_DRAWING = re.compile(r"""[\s,;"'|+=\-\[\]\u2500-\u257f]""")
_CELLS = re.compile(r"[0-9._*]+")
_BLANKS = str.maketrans("._*", "000")


def parse_puzzle(text: str, size: int) -> str:
    """The digits of the one puzzle in `text`, with 0 for a blank."""
    puzzles = list(_scan(text.splitlines(), size, "The puzzle"))
    if len(puzzles) != 1:
        raise UserError(f"Found {len(puzzles)} puzzles in {text[:100]!r}, not one. {_hint(size)}")
    return puzzles[0][0]


def read_puzzles(path: str | os.PathLike[str], size: int) -> list[tuple[str, str | None]]:
    """Every puzzle in a file, with its solution where the same line gives one."""
    with open_text(path) as lines:
        puzzles = list(_scan(lines, size, str(path)))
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


def _scan(lines: Iterable[str], size: int, name: str) -> Iterator[tuple[str, str | None]]:
    rows: list[str] = []  # Of a grid that spans several lines.
    for number, line in enumerate(lines, 1):
        where = f"{name}, line {number}"
        fields = _FIELD_SEPARATORS.split(line)
        grids = [field for field in fields if len(field) == size**2 and _CELLS.fullmatch(field)]
        cells = _DRAWING.sub("", line)
        only_cells = _CELLS.fullmatch(cells)
        if line.lstrip().startswith("#") or not cells:
            continue
        if only_cells and len(cells) == size:
            rows.append(cells)
            if len(rows) == size:
                yield _checked(["".join(rows)], size, where)
                rows = []
        elif not rows and (grids or (only_cells and len(cells) == size**2)):
            yield _checked(grids or [cells], size, where)
        # Anything else is a title or a header, unless it looks like a damaged puzzle.
        elif rows or only_cells or re.search(f"[0-9.]{{{size**2 // 2 + 1}}}", cells):
            raise UserError(f"{where}: cannot read {line.strip()[:100]!r}. {_hint(size)}")
    if rows:
        raise UserError(f"{name} ends after {len(rows)} rows of a grid. {_hint(size)}")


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
