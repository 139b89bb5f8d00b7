"""The rules of Sudoku and an exact solver that works on thousands of boards at once.

A grid is a string or array of digits in row order, with 0 for a blank. Inside the solver a board
is a column of bit sets, one for each cell, in which bit d - 1 says that digit d is still possible.
"""

import functools
import math

import numpy as np

from sflm_jax.errors import UserError

BOX_SHAPES = {4: (2, 2), 6: (2, 3), 9: (3, 3)}
_BOARDS_AT_ONCE = 2048  # Fits the CPU's cache, and bounds the search's memory.


@functools.cache
def units(size: int) -> np.ndarray:
    """The cells of every row, column and box, with shape [3 * size, size]."""
    height, width = BOX_SHAPES[size]
    rows = np.arange(size * size).reshape(size, size)
    boxes = rows.reshape(-1, height, size // width, width).swapaxes(1, 2).reshape(size, size)
    return np.concatenate([rows, rows.T, boxes])


@functools.cache
def units_of_cells(size: int) -> np.ndarray:
    """For every cell, its row, column and box as indices into `units`: [size * size, 3]."""
    return np.argsort(units(size), axis=None).reshape(-1, 3) // size


def to_array(grid: str) -> np.ndarray:
    size = math.isqrt(len(grid))
    if size not in BOX_SHAPES or size**2 != len(grid) or grid.strip(".0123456789"[: size + 2]):
        raise UserError(f"{grid!r} is no Sudoku. Give 16, 36 or 81 digits, with 0 for a blank.")
    return np.array([int(digit) for digit in grid.replace(".", "0")], np.uint8)


def to_boards(grids: np.ndarray) -> np.ndarray:
    """Grids [count, cells] to boards [cells, count]."""
    size = math.isqrt(grids.shape[1])
    return np.array([2**size - 1, *(1 << np.arange(size))], np.uint16)[grids.T.copy()]


def is_valid(puzzle: str, grid: str) -> bool:
    """Whether `grid` is complete, obeys the rules and keeps the puzzle's clues."""
    size = math.isqrt(len(to_array(puzzle)))
    digits = set("123456789"[:size])
    return (
        len(grid) == len(puzzle)
        and all(clue in ("0", ".", digit) for clue, digit in zip(puzzle, grid, strict=True))
        and all({grid[cell] for cell in unit} == digits for unit in units(size).tolist())
    )


def symmetry_draws(size: int) -> int:
    """How many uniform numbers choose one symmetry."""
    return 5 * size + 1


def apply_symmetries(grids: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Grids [count, any, cells] with digits, bands, stacks and their lines each reordered.

    Where boxes are square, half are transposed too. Each row of `draws` chooses one symmetry.
    """
    count, size = len(grids), math.isqrt(grids.shape[-1])
    height, width = BOX_SHAPES[size]
    digits, *lines = np.split(draws[:, 1:], 5, 1)

    def order(of_groups: np.ndarray, within: np.ndarray, group: int) -> np.ndarray:
        return np.lexsort((within, of_groups[:, np.arange(size) // group]))

    rows, columns = order(lines[0], lines[1], height), order(lines[2], lines[3], width)
    cells = size * rows[:, :, None] + columns[:, None]
    flip = (height == width) & (draws[:, :1, None] < 0.5)
    cells = np.where(flip, cells.swapaxes(1, 2), cells).reshape(count, 1, -1)
    labels = np.pad(1 + digits.argsort(1), [(0, 0), (1, 0)])[:, None]
    return np.take_along_axis(labels, np.take_along_axis(grids, cells, 2), 2)


def search(boards: np.ndarray) -> np.ndarray:
    """One solution for each board, or a column of zeros where there is none."""
    solutions = np.zeros_like(boards)
    stack = [(boards, np.arange(boards.shape[1]))]  # Open branches, and the boards they came from.
    while stack:
        branches, origins = stack.pop()
        if len(origins) > _BOARDS_AT_ONCE:
            stack.append((branches[:, _BOARDS_AT_ONCE:], origins[_BOARDS_AT_ONCE:]))
            branches, origins = branches[:, :_BOARDS_AT_ONCE], origins[:_BOARDS_AT_ONCE]
        narrowed, possible = _narrow(branches)
        stalled = (narrowed == branches).all(0)
        solved = possible & stalled & _is_single(narrowed).all(0)
        solutions[:, origins[solved]] = narrowed[:, solved]
        open_ = possible & (solutions[0, origins] == 0)
        if open_.any():
            moving, stuck = open_ & ~stalled, open_ & stalled
            parts = [narrowed.compress(moving, 1), *_branch(narrowed.compress(stuck, 1))]
            origins = np.concatenate([origins[moving], origins[stuck], origins[stuck]])
            stack.append((np.concatenate(parts, 1), origins))
    return solutions


def _is_single(bits: np.ndarray) -> np.ndarray:
    return bits & (bits - 1) == 0


def _narrow(boards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One round of deduction. Returns the narrowed boards and which show no contradiction."""
    size = math.isqrt(len(boards))

    def seen_once_and_again(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        once, again = np.zeros((2, 3 * size, cells.shape[1]), np.uint16)
        for members in units(size).T:
            bits = cells[members]
            again |= once & bits
            once |= bits
        return once, again

    def in_any_unit(bits: np.ndarray) -> np.ndarray:
        return np.bitwise_or.reduce(bits[units_of_cells(size).T])

    # A digit that is placed leaves the other cells of its units.
    placed = boards * _is_single(boards)
    taken, clashes = seen_once_and_again(placed)
    boards = boards & ~in_any_unit(taken) | placed
    # A digit with one place left in a unit goes there.
    anywhere, repeated = seen_once_and_again(boards)
    forced = boards & in_any_unit(~repeated)
    possible = boards.all(0) & ((anywhere == 2**size - 1) & (clashes == 0)).all(0)
    return forced | boards * (forced == 0), possible


def _branch(boards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Splits each board at its most constrained open cell: with its lowest digit, and without."""
    choices = np.bitwise_count(boards) - 2  # Unsigned, so settled cells wrap round to come last.
    cell = choices.argmin(0), np.arange(boards.shape[1])
    with_digit, without = boards.copy(), boards.copy()
    without[cell] &= boards[cell] - 1
    with_digit[cell] ^= without[cell]
    return with_digit, without
