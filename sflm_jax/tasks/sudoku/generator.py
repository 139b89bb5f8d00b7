"""Seeded Sudoku puzzles with one solution each. Random numbers are drawn as in the paper."""

import functools
import random

import numpy as np
from tqdm.auto import tqdm

from sflm_jax.errors import UserError
from sflm_jax.tasks.sudoku import rules

GRID_COUNTS = {4: 288, 6: 28_200_960}  # How many complete grids exist.
_PUZZLES_PER_JOB = 2000


def generate(size: int, clues: int, count: int, seed: int) -> np.ndarray:
    """Puzzles and their distinct solutions, [count, 2, cells]; the validation set comes last."""
    import loky

    if clues >= size * size:
        raise UserError(
            f"data.sudoku.clues={clues} leaves nothing to solve in a {size}x{size} grid. "
            f"Use fewer than {size * size}, such as {size * size // 2}."
        )
    if count > GRID_COUNTS.get(size, count):
        raise UserError(
            f"Only {GRID_COUNTS[size]:,} different {size}x{size} grids exist, but data.sudoku."
            f"train_puzzles and validation_puzzles add up to {count:,}. Ask for fewer."
        )
    by_solution: dict[bytes, np.ndarray] = {}
    first = seed
    make = functools.partial(_make, size, clues)
    with (
        tqdm(desc="Making puzzles", total=count, unit=" puzzles", disable=None) as progress,
        # loky starts fresh interpreters, which is safe beside JAX and needs no main guard.
        loky.ProcessPoolExecutor(min(loky.cpu_count(), 1 + count // _PUZZLES_PER_JOB)) as pool,
    ):
        while missing := count - len(by_solution):
            seeds = range(first, first + max(missing, 100))  # Repeats call for another round.
            first = seeds.stop
            jobs = [seeds[i : i + _PUZZLES_PER_JOB] for i in range(0, len(seeds), _PUZZLES_PER_JOB)]
            for pairs in pool.map(make, jobs) if len(jobs) > 1 else map(make, jobs):
                for pair in pairs:
                    if len(by_solution) < count:
                        by_solution.setdefault(pair[1].tobytes(), pair)
                progress.update(len(by_solution) - progress.n)
    puzzles = list(by_solution.values())
    random.Random(seed).shuffle(puzzles)
    return np.stack(puzzles)


def _make(size: int, clues: int, seeds: range) -> np.ndarray:
    grids, orders = [], []
    for seed in seeds:
        rng = random.Random(seed)
        grids.append(_fill(size, rng))
        orders.append(list(range(size * size)))
        rng.shuffle(orders[-1])
    solutions = np.array(grids, np.uint8)
    return np.stack([_blank(solutions, np.array(orders), clues), solutions], 1)


def _fill(size: int, rng: random.Random) -> list[int]:
    """A complete grid, by backtracking in row order with the digits shuffled at each visit."""
    units_of_cells = rules.units_of_cells(size).tolist()
    grid, used = [0] * (size * size), [0] * (3 * size)
    bits = [1 << digit for digit in range(size)]
    swaps = [(i, (i + 1).bit_length()) for i in range(size - 1, 0, -1)]
    random_bits = rng.getrandbits

    def fill_from(cell: int) -> bool:
        if cell == len(grid):
            return True
        row, column, box = units_of_cells[cell]
        in_row, in_column, in_box = used[row], used[column], used[box]
        taken = in_row | in_column | in_box
        order = bits.copy()
        # The very draws of rng.shuffle(order), whose calls would take most of the time.
        for i, width in swaps:
            while (j := random_bits(width)) > i:
                pass
            order[i], order[j] = order[j], order[i]
        for bit in order:
            if not bit & taken:
                used[row], used[column], used[box] = in_row | bit, in_column | bit, in_box | bit
                if fill_from(cell + 1):
                    grid[cell] = bit.bit_length()
                    return True
        used[row], used[column], used[box] = in_row, in_column, in_box
        return False

    fill_from(0)
    return grid


def _blank(solutions: np.ndarray, orders: np.ndarray, clues: int) -> np.ndarray:
    """Blanks each grid's cells in its order, skipping any that would allow a second solution."""
    puzzles, every_digit = solutions.copy(), 2 ** int(solutions.max()) - 1
    for cells in orders.T:
        (rows,) = np.nonzero(np.count_nonzero(puzzles, axis=1) > clues)
        if not len(rows):
            break
        # The puzzle has one solution so far, so a second one would have to differ in this cell.
        boards = rules.to_boards(puzzles[rows])
        boards[cells[rows], np.arange(len(rows))] ^= every_digit
        unique = rows[rules.search(boards)[0] == 0]
        puzzles[unique, cells[unique]] = 0
    return puzzles
