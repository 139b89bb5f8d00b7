"""The layout and display of a Sudoku."""

from typing import Any

import numpy as np

from sflm_jax.inputs.streams import STDIN
from sflm_jax.inputs.tokenizer import Ids
from sflm_jax.tasks.codec import UNWRITTEN, Cells, Codec
from sflm_jax.tasks.sudoku import puzzles
from sflm_jax.tasks.sudoku.rules import BOX_SHAPES, is_valid, to_array
from sflm_jax.tokens import FREE, Vocabulary


class SudokuCodec(Codec):
    """BOS, puzzle, BOS, solution, with a separator between rows; or, in place, the bare cells.

    Id 0 is a blank, 1 to `size` are the digits, and the row separator and BOS follow.
    """

    task, solves, example_call = "sudoku", True, "lm.solve([puzzle])"

    def __init__(self, *, size: int, in_place: bool, length: int | None = None) -> None:
        """`length` is for an imported model whose length is not that of the layout."""
        self.size, self.in_place = size, in_place
        self.vocabulary = Vocabulary(size=size + 3, bos=size + 2)
        cells = np.arange(size * size)
        self._cells = cells if in_place else cells + cells // size  # Their places in a grid's ids.
        self._grid_length = int(self._cells[-1]) + 1
        self._start = 0 if in_place else 2 + self._grid_length  # Of the solution.
        self.places = self._start + self._cells  # Of the solution's digits in an example.
        self.length = length or self._start + self._grid_length

    def encode(self, text: str) -> list[int]:
        return self._grids(to_array(puzzles.parse_puzzle(text, self.size))[None])[0].tolist()

    def encode_prompt(self, text: str) -> list[int]:
        if self.in_place:
            return [token or FREE for token in self.encode(text)]
        return [self.vocabulary.bos, *self.encode(text), self.vocabulary.bos]

    def examples(self, clues: np.ndarray, solutions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and mask for grids of digits with shape [batch, cells]."""
        if self.in_place:
            return self._grids(solutions), clues == 0
        bos = np.full((len(clues), 1), self.vocabulary.bos, np.int32)
        tokens = np.hstack([bos, self._grids(clues), bos, self._grids(solutions)])
        mask = np.arange(self.length) >= self._start
        return tokens, np.tile(mask, (len(clues), 1))

    def decode(self, ids: Ids, *, special: bool = False) -> str:
        """The digits of an example's solution, with 0 where a token is missing or no digit."""
        if not special:
            return self._digits(ids, self.places)
        spellings = dict(enumerate([*"0123456789"[: self.size + 1], "|", "[BOS]"]))
        return "".join(spellings.get(token, "?") for token in np.asarray(ids).tolist())

    def to_dict(self) -> dict[str, Any]:
        return {"size": self.size, "in_place": self.in_place, "length": self.length}

    def check_prompt(self, text: str, place: str) -> None:
        puzzles.in_lines(text.splitlines(), self.size, place)  # Refuses a full grid.

    def read_prompts(self, path: str, column: str | None = None) -> list[tuple[str, str]]:
        found = puzzles.in_file(STDIN if path == "-" else path, self.size)
        return [(puzzle.place, puzzle.clues) for puzzle in found]

    def prompt_text(self, row: np.ndarray) -> str:
        """The clues, with 0 for a blank."""
        return self._digits(row, self._cells + (not self.in_place))

    def describe(self, row: np.ndarray, text: str, source: str) -> str:
        puzzle = self.prompt_text(row)
        title = f"A {source} puzzle, {'solved' if is_valid(puzzle, text) else 'not solved'}:"
        lines = zip(*(puzzles.format_grid(x).splitlines() for x in (puzzle, text)), strict=True)
        return "\n".join([title, *(f"{left}     {right}" for left, right in lines)])

    def cells(self, row: np.ndarray, frames: np.ndarray, confidence: np.ndarray) -> Cells:
        height, width = BOX_SHAPES[self.size]
        squares = np.ndindex(self.size, self.size)
        return Cells(
            text=[list(self.decode(frame).replace("0", UNWRITTEN)) for frame in frames],
            confidence=confidence.take(self.places, -1, mode="clip"),
            given=to_array(self.prompt_text(row)) > 0,
            classes=[" top" * (y % height == 0) + " left" * (x % width == 0) for y, x in squares],
            columns=self.size,
        )

    def _digits(self, ids: Ids, places: np.ndarray) -> str:
        ids = np.asarray(ids).tolist()
        tokens = (ids[place] if place < len(ids) else 0 for place in places)
        return "".join(str(token) if 0 < token <= self.size else "0" for token in tokens)

    def _grids(self, digits: np.ndarray) -> np.ndarray:
        ids = np.full((len(digits), self._grid_length), self.size + 1, np.int32)
        ids[:, self._cells] = digits
        return ids
