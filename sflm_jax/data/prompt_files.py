"""Reads the file of `--prompts`."""

import sys
from collections.abc import Iterator

from sflm_jax.inputs import formats
from sflm_jax.data import puzzles
from sflm_jax.inputs import streams
from sflm_jax.errors import UserError


def read_prompts(path: str, sudoku_size: int | None = None) -> list[tuple[str, str]]:
    """Each prompt after its place, such as "in.txt, line 5". "-" is standard input."""
    name = "Standard input" if path == "-" else path
    if not formats.is_plain(path) and sudoku_size:
        prompts = [puzzle[:2] for puzzle in puzzles.puzzles_in_file(path, sudoku_size)]
    elif not formats.is_plain(path):
        prompts = list(_prompt_column(path))
    else:
        opened = streams.as_text(sys.stdin.buffer, name) if path == "-" else streams.open_text(path)
        with opened as file:
            lines = (text := file.read()).split("\n")
        if sudoku_size:
            prompts = [puzzle[:2] for puzzle in puzzles.puzzles_in_lines(lines, sudoku_size, name)]
        else:
            formats.check_plain(text, name, "prompt")
            prompts = [(f"{name}, line {n}", x) for n, x in enumerate(lines, 1) if x.strip()]
    if not prompts:
        raise UserError(f"{name} holds no prompts.")
    return prompts


def _prompt_column(path: str) -> Iterator[tuple[str, str]]:
    for place, row in formats.read_rows(path, ["prompt"]):
        (prompt,) = formats.select(row, ["prompt"], place)
        if not prompt.strip():
            raise UserError(
                f"{place}: 'prompt' is null or empty. Fill it in or remove the row. For samples "
                "without a prompt, leave out --prompts and set sample.count."
            )
        yield place, prompt
