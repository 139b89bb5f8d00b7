"""The generator, solver, layouts and puzzle files, against slow and obvious versions."""

import dataclasses
import itertools
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sflm_jax import data, tasks
from sflm_jax.errors import UserError
from sflm_jax.tasks.sudoku.codec import SudokuCodec
from sflm_jax.tasks.sudoku.puzzles import format_grid, read_solved_puzzles
from sflm_jax.tasks.sudoku.rules import is_valid, search, to_array, to_boards
from sflm_jax.tokens import FREE

SHARED = Path(__file__).parents[3] / "shared/data/sudoku"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"no real puzzles at {SHARED}")
PUZZLE, SOLUTION = "1004001020030320", "1234341221434321"
OTHER, ITS_SOLUTION = "0001002003004000", "3241142323144132"


def peers(size):
    height, width = {4: (2, 2), 6: (2, 3), 9: (3, 3)}[size]
    places = [(r, c, (r // height, c // width)) for r in range(size) for c in range(size)]
    return [
        [j for j, b in enumerate(places) if a != b and any(map(lambda x, y: x == y, a, b))]
        for a in places
    ]


def paper_puzzle(size, clues, seed):
    """The paper's procedure, word for word."""
    rng, others, grid = random.Random(seed), peers(size), [0] * size**2

    def allowed(cell):
        return set(range(1, size + 1)) - {grid[other] for other in others[cell]}

    def fill():
        if 0 not in grid:
            return True
        cell, digits = grid.index(0), list(range(1, size + 1))
        rng.shuffle(digits)
        for digit in digits:
            if digit in allowed(cell):
                grid[cell] = digit
                if fill():
                    return True
                grid[cell] = 0
        return False

    def count_solutions():
        if 0 not in grid:
            return 1
        cell = min((i for i, digit in enumerate(grid) if not digit), key=lambda i: len(allowed(i)))
        total = 0
        for digit in allowed(cell):
            grid[cell] = digit
            if (total := total + count_solutions()) > 1:
                break
        grid[cell] = 0
        return total

    fill()
    solution, cells = grid.copy(), list(range(size**2))
    rng.shuffle(cells)
    for cell in cells:
        if size**2 - grid.count(0) > clues:
            grid[cell] = 0
            if count_solutions() > 1:
                grid[cell] = solution[cell]
    return grid, solution


def solve(puzzle):
    solution = search(to_boards(to_array(puzzle)[None]))[:, 0]
    return "".join(str(bit.bit_length()) for bit in solution.tolist()) if solution.all() else None


def settings(cache, **sudoku):
    sudoku = {"size": 4, "clues": 8, "train_puzzles": 20, "validation_puzzles": 5} | sudoku
    return tasks.Sudoku(cache_dir=str(cache), **sudoku)


def everything(prepared):
    parts = [split.take(range(len(split))) for split in (prepared.train, prepared.validation)]
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


# 4x4 meets repeated solutions, and 6x6 with one clue runs out of cells.
@pytest.mark.parametrize(("size", "clues", "count"), [(9, 30, 12), (6, 1, 20), (4, 6, 150)])
def test_examples_are_those_of_the_papers_procedure(tmp_path, size, clues, count):
    found, seed = {}, 42
    while len(found) < count:
        puzzle, solution = paper_puzzle(size, clues, seed)
        found.setdefault(tuple(solution), (puzzle, solution))
        seed += 1
    pairs = list(found.values())
    random.Random(42).shuffle(pairs)
    options = {"size": size, "clues": clues, "train_puzzles": count - 5}
    paper = data.prepare(settings(tmp_path, **options))
    in_place = data.prepare(settings(tmp_path, **options, in_place=True))

    def ids(grid):
        rows = [[*grid[i : i + size], size + 1] for i in range(0, size**2, size)]
        return [size + 2, *(token for row in rows for token in row)][:-1]

    tokens, mask = everything(paper)
    assert tokens.tolist() == [ids(puzzle) + ids(solution) for puzzle, solution in pairs]
    assert mask.tolist() == [[False] * (size**2 + size + 1) + [True] * (size**2 + size - 1)] * count
    assert (tokens.dtype, len(paper.validation)) == (np.int32, 5)
    tokens, mask = everything(in_place)
    assert tokens.tolist() == [solution for _, solution in pairs]
    assert mask.tolist() == [[digit == 0 for digit in puzzle] for puzzle, _ in pairs]
    assert paper.directory == in_place.directory
    assert paper.fingerprint != in_place.fingerprint


@pytest.mark.slow
def test_workers_run_from_an_unguarded_script_beside_jax_and_change_nothing(tmp_path):
    chosen = settings(tmp_path / "workers", size=6, clues=18, train_puzzles=100)
    script = tmp_path / "script.py"
    script.write_text(
        "from sflm_jax.tasks import Sudoku\nfrom sflm_jax.tasks.sudoku import generator\n"
        "import jax\njax.numpy.ones(2).block_until_ready()\n"
        f"generator._PUZZLES_PER_JOB = 30\nprint({chosen!r}.prepare().fingerprint)"
    )
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    alone = data.prepare(dataclasses.replace(chosen, cache_dir=str(tmp_path / "alone")))
    assert run.stdout.split() == [alone.fingerprint], run.stderr
    assert "fork" not in run.stderr


@pytest.mark.parametrize(
    ("options", "message"), [({"clues": 16}, "clues=16"), ({"train_puzzles": 284}, "Only 288")]
)
def test_impossible_requests_are_refused(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        data.prepare(settings(tmp_path, **options))


def test_codec_prompts_and_solutions():
    paper = data.DataSettings(task="sudoku").codec()
    assert (paper.length, paper.vocabulary.size, paper.vocabulary.bos) == (180, 12, 11)
    saved = json.dumps(tasks.codec_to_dict(SudokuCodec(size=4, in_place=False)))
    codec, in_place = (
        tasks.codec_from_dict(json.loads(saved)),
        SudokuCodec(size=4, in_place=True),
    )
    prompt = [6, 1, 0, 0, 4, 5, 0, 0, 1, 0, 5, 2, 0, 0, 3, 5, 0, 3, 2, 0, 6]
    assert codec.encode_prompt("1..4\n..1.\n2..3\n.32.") == prompt
    assert in_place.encode_prompt(PUZZLE)[:4] == [1, FREE, FREE, 4]
    assert codec.decode(prompt + codec.encode(SOLUTION)) == SOLUTION
    assert codec.decode([*prompt, 1, 5, 99, -1, 5, 3]) == "1000300000000000"
    assert codec.decode([]) == "0" * 16
    assert codec.decode([6, 1, 0, 5, 99], special=True) == "[BOS]10|?"


def test_validity_needs_rules_clues_and_a_full_grid():
    assert is_valid(PUZZLE, SOLUTION)
    assert not is_valid("2" + "0" * 15, SOLUTION)
    for grid in ("1234234134124123", "0" + SOLUTION[1:], SOLUTION[1:]):  # The first: boxes alone.
        assert not is_valid("0" * 16, grid)


def test_solver_on_empty_contradictory_and_malformed_puzzles():
    assert is_valid("0" * 81, solve("." * 81))
    assert solve("11" + "0" * 79) is None
    assert solve("1200000000300040") is None  # No clash, but the third cell has no digit.
    with pytest.raises(UserError, match="no Sudoku"):
        solve("5" + "0" * 15)


@needs_shared
def test_published_files_are_read_and_solved():
    counts = {"sudoku-top95": 95, "diabolical": 2000, "hard_puzzle_and_solution": 500}
    for name, count in counts.items():
        puzzles = data.read_puzzles(SHARED / f"{name}.txt", 9)
        assert len(puzzles) == count
        for puzzle, solution in puzzles[:20]:
            found = solve(puzzle)
            assert is_valid(puzzle, found)
            assert solution == (found if "solution" in name else None)


def test_a_grid_is_drawn_with_its_boxes():
    assert format_grid(PUZZLE) == "1 . | . 4\n. . | 1 .\n----+----\n2 . | . 3\n. 3 | 2 ."


@pytest.mark.parametrize(
    "text",
    [
        PUZZLE.replace("0", "."),
        PUZZLE.replace("0", "-"),
        "1 - | - 4\n- - | 1 -\n----+----\n2 - | - 3\n- 3 | 2 -",
        f"a7f3 {PUZZLE}  7.2",
        f'"{SOLUTION}";"{PUZZLE}"',
        " ".join(PUZZLE),
        "".join(chr(0xFF10 + int(digit)) for digit in PUZZLE),
        format_grid(PUZZLE),
        "Grid 01\n1004\n0010\n2003\n0320\n",
        "*-----*\n|1_|_4|\n|__|1_|\n:--+--:\n|2_|_3|\n|_3|2_|\n.-----.",
        "[[1, 0, 0, 4],\n [0, 0, 1, 0],\n [2, 0, 0, 3],\n [0, 3, 2, 0]]",
    ],
)
def test_puzzles_are_read_as_people_write_them(text):
    assert data.parse_puzzle(text, 4) == PUZZLE


def test_a_spreadsheet_export_gives_puzzles_and_solutions(tmp_path):
    path = tmp_path / "puzzles.csv"
    path.write_bytes(f"\ufeffquiz,answer\r\n\r\n{PUZZLE},{SOLUTION}\r\n{PUZZLE},\r\n".encode())
    assert data.read_puzzles(path, 4) == [(PUZZLE, SOLUTION), (PUZZLE, None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{PUZZLE}\n{PUZZLE[1:]}", "line 2"),
        (f"{PUZZLE[1:]},{SOLUTION}", "line 1"),
        (f"{PUZZLE[:8]}x{PUZZLE[9:]}\n{PUZZLE}", "line 1"),
        (f"{PUZZLE}\n1.004E+15", "line 2"),
        (f"{PUZZLE} {SOLUTION[::-1].replace('1', '2')}", "does not solve"),
        ("7" + PUZZLE[1:], "digit 7"),
        ("1004\n0010\n2003", "after 3 rows"),
        ("", "no puzzles"),
        (SOLUTION, "line 1: .* no blanks"),
        (f"{PUZZLE}\n{SOLUTION}\n{SOLUTION}", "line 3: .* no blanks"),
        (f"{PUZZLE}\n{OTHER}\n{SOLUTION}", "line 3: .* does not solve"),
        (f"{PUZZLE} {OTHER}", "2 grids with blanks"),
        (f"{PUZZLE.replace('0', 'x')},{SOLUTION}", "line 1"),
        (f"easy {PUZZLE.replace('0', '?')}\n{OTHER}", "line 1"),
        (f"{PUZZLE.replace('0', '#')[1:]}\n{OTHER}", "line 1"),
        (f"easy,1.004E+15\neasy,{OTHER}", "line 1: .* format the cells as text"),
        (f"{PUZZLE}\n#VALUE!", "line 2"),
        (f"easy,{int('000000' + OTHER[6:])}\neasy,{PUZZLE}", "line 1"),
        ("1234,102003032001", "line 1"),  # An id makes up for the lost zeros.
        (f"1xx4\nxx1x\n2xx3\nx32x\n{OTHER}", "line 1"),
        (f"1004\n0010\nGrid 2\n{OTHER}", "line 3: .* as row 3"),
        (f"Easy: {' '.join(OTHER.replace('0', '-'))}\n{PUZZLE}", "line 1"),
        ("11" + PUZZLE[2:], "occurs twice"),
    ],
)
def test_a_damaged_puzzle_is_named_and_never_skipped(tmp_path, text, message):
    (path := tmp_path / "puzzles.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        data.read_puzzles(path, 4)


def rows_of(grid):
    return [[int(digit) for digit in grid[i : i + 4]] for i in range(0, 16, 4)]


@pytest.mark.parametrize(
    ("name", "start", "entry", "end"),
    [
        ("a.txt", "# Saved 2024-03-01 12:00:00\n", lambda p, s: f"{p}\n{s}\n", ""),
        ("a.txt", "", lambda p, s: f"Puzzle 7\n{p}\nSolution:\n{s}\n\n", ""),
        ("a.txt", "", lambda p, s: f"{format_grid(p)}\n\n{format_grid(s)}\n\n", ""),
        ("a.txt", "", lambda p, s: f"#1 {p} {s}\n", ""),
        ("a.csv", "puzzle,solution\n", lambda p, s: f"{p.replace('0', '-')},{s}\n", ""),
        ("a.csv", "sep=;\nid;quiz;answer\n", lambda p, s: f'1;"=""{p}""";\'{s}\n', ";;\n"),
        ("a.csv", "", lambda p, s: f'"{format_grid(p)}",{s},"easy, they say"\n', ""),
        ("a.csv", "", lambda p, s: f"{','.join(p)}\n{','.join(s)}\n", ""),
        ("a.tsv", "", lambda p, s: f"{s}\t{p}\t7.2\n", ""),
        ("a.jsonl", "", lambda p, s: json.dumps({"q": rows_of(p), "a": int(s)}) + "\n", ""),
        ("a.jsonl", "", lambda p, s: json.dumps({"puzzle": p, "solution": s, "x": p}) + "\n", ""),
        ("a.json", "[", lambda p, s: json.dumps([rows_of(p), rows_of(s)], indent=1) + ",", "[]]"),
    ],
)
def test_a_solution_stays_with_its_puzzle(tmp_path, name, start, entry, end):
    pairs = [(PUZZLE, SOLUTION), (OTHER, ITS_SOLUTION)]
    text = start + "".join(itertools.starmap(entry, pairs)) + end
    (path := tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert data.read_puzzles(path, 4) == pairs


def test_every_row_of_a_table_must_hold_a_puzzle(tmp_path):
    (path := tmp_path / "a.csv").write_text(f"level,puzzle\neasy,{PUZZLE}\nhard,\n")
    with pytest.raises(UserError, match="line 3"):
        data.read_puzzles(path, 4)
    pq.write_table(pa.table({"puzzle": [None, PUZZLE]}), path := tmp_path / "a.parquet")
    with pytest.raises(UserError, match="row 1"):
        data.read_puzzles(path, 4)


def test_only_puzzles_with_one_solution_are_scored_and_each_once(tmp_path):
    rows = list(map("".join, itertools.permutations("1234")))
    halves = [a + b for a in rows for b in rows if len({*a[:2], *b[:2]}) == 4]
    grids = [
        a + b for a in halves for b in halves if all(len({*(a + b)[i::4]}) == 4 for i in range(4))
    ]
    assert len(grids) == 288
    rng, path, outcomes = random.Random(0), tmp_path / "a.txt", set()
    for grid in rng.sample(grids, 60):
        puzzle = "".join(digit if rng.random() < 0.4 else "0" for digit in grid)
        fitting = [g for g in grids if all(p in ("0", d) for p, d in zip(puzzle, g, strict=True))]
        path.write_text(f"{PUZZLE}\n{puzzle} {grid}\n{PUZZLE}")
        outcomes.add(len(fitting) == 1)
        if len(fitting) == 1:
            assert read_solved_puzzles(path, 4) == [(PUZZLE, SOLUTION), (puzzle, grid)]
        else:
            with pytest.raises(UserError, match="line 2: the puzzle has several solutions"):
                read_solved_puzzles(path, 4)
    assert outcomes == {True, False}
    path.write_text("1200000000300040")
    with pytest.raises(UserError, match="line 1: the puzzle has no solution"):
        read_solved_puzzles(path, 4)


NINE = "003020600900305001001806400008102900700000008006708200002609500800203009005010300"
CELLS = list(map(int, NINE))


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        (
            "a.txt",
            format_grid(NINE).replace("------+-------+------", "- - - + - - - + - - -"),
            1,
        ),
        ("a.txt", format_grid(NINE).replace("------+-------+------", "- " * 11), 1),
        ("a.jsonl", f"{CELLS}\n{CELLS}\n", 2),
        ("a.json", str(CELLS), 1),
        ("a.csv", ",".join(f"c{i}" for i in range(81)) + "\n" + ",".join(NINE), 1),
        ("a.csv", f"id,puzzle\n{'0123456789abcdef' * 4},{NINE}", 1),
    ],
    ids=range(6),
)
def test_other_ways_to_write_a_grid(tmp_path, name, text, count):
    (tmp_path / name).write_text(text)
    assert data.read_puzzles(tmp_path / name, 9) == [(NINE, None)] * count
