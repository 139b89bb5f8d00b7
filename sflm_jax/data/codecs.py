"""Text to ids and back for each task: all that a trained model needs to know of its data."""

from typing import Any

import numpy as np

from sflm_jax.data.puzzles import parse_puzzle
from sflm_jax.data.settings import DataSettings
from sflm_jax.data.sudoku import to_array
from sflm_jax.errors import UserError
from sflm_jax.inputs.tokenizer import Ids, Tokenizer, load_tokenizer
from sflm_jax.tokens import FREE, Vocabulary

DOCUMENT_BREAK = "\n\n"  # Stands for an EOS inside a sample.


class TextCodec:
    """BOS, a stretch of the documents with an EOS after each, EOS."""

    task = "text"

    def __init__(self, *, tokenizer: Tokenizer, length: int) -> None:
        self.tokenizer, self.length = tokenizer, length
        spare = tokenizer.pad == tokenizer.size - 1
        self.vocabulary = Vocabulary(
            size=tokenizer.size, bos=tokenizer.boundary, last_is_spare=spare
        )

    def encode(self, text: str) -> list[int]:
        """The ids of a text that starts a document."""
        return self.tokenizer.encode(text and self.tokenizer.lead + text)

    def encode_prompt(self, text: str) -> list[int]:
        return [self.vocabulary.bos, *self.encode(text)]

    def end(self, ids: Ids, template: Ids = ()) -> int:
        """Where a sample's text ends."""
        return len(ids)

    def decode(self, ids: Ids, *, special: bool = False) -> str:
        return self.tokenizer.decode(ids, special=special, boundary=DOCUMENT_BREAK)

    def to_dict(self) -> dict[str, Any]:
        return {"task": self.task, "length": self.length, "tokenizer": self.tokenizer.json}


class PairsCodec:
    """BOS, prompt, separator, answer, EOS, padding."""

    task = "pairs"

    def __init__(
        self, *, tokenizer: Tokenizer, length: int, separator: str, one_document: bool = False
    ) -> None:
        """Without `one_document`, each part has the tokenizer's `lead`, as in release 0.3."""
        self.tokenizer, self.length, self.one_document = tokenizer, length, one_document
        self.vocabulary = Vocabulary(
            size=tokenizer.size, bos=tokenizer.boundary, stop=tokenizer.boundary, pad=tokenizer.pad
        )
        # A tokenizer with a lead spells a space as the start of the next word, so the answer
        # takes the space that ends the separator.
        self.full_separator = separator
        self.separator = separator.removesuffix(tokenizer.lead * one_document)
        self.answer_start = separator[len(self.separator) :] if one_document else tokenizer.lead

    def parts(self, prompt: str, answer: str) -> tuple[str, str]:
        """The two texts that are tokenised, to stand before and after `separator`."""
        if self.full_separator:
            answer = _trim(answer)
        else:  # Only their own whitespace keeps the two apart.
            answer = prompt[len(prompt.rstrip()) :] + answer.rstrip()
        prompt = _trim(prompt)
        return prompt and self.tokenizer.lead + prompt, self.answer_start + answer

    def encode(self, text: str) -> list[int]:
        """The ids of a text that follows the prompt."""
        if self.one_document or not self.tokenizer.lead:
            return self.tokenizer.encode(text)
        return self.tokenizer.encode_as_saved(text)

    def encode_prompt(self, text: str) -> list[int]:
        prompt = self.tokenizer.encode(self.parts(text, "")[0])
        return [self.vocabulary.bos, *prompt, *self.encode(self.separator)]

    def end(self, ids: Ids, template: Ids = ()) -> int:
        """Where a sample's text ends: after the first EOS that follows all given text."""
        no_text = self.tokenizer.special | {FREE}
        given = [place for place, token in enumerate(template) if token not in no_text]
        start = max(given, default=0) + 1
        stops = np.flatnonzero(np.asarray(ids)[start:] == self.tokenizer.boundary)
        return start + int(stops[0]) + 1 if len(stops) else len(ids)

    def decode(self, ids: Ids, *, special: bool = False) -> str:
        ids = ids if special else ids[: self.end(ids)]
        return self.tokenizer.decode(ids, special=special, boundary="")

    def to_dict(self) -> dict[str, Any]:
        layout = {"length": self.length, "separator": self.full_separator}
        if self.one_document:
            layout["one_document"] = True
        return {"task": self.task, **layout, "tokenizer": self.tokenizer.json}


def _trim(text: str) -> str:
    """Strips whitespace, but for the first line's indentation. A lone space is no indentation."""
    start = len(text) - len(text.lstrip())
    if not start:
        return text.rstrip()
    indentation = text[len(text[:start].rstrip(" \t")) : start]
    return (indentation * (indentation != " ") + text[start:]).rstrip()


class SudokuCodec:
    """BOS, puzzle, BOS, solution, with a separator between rows; or, in place, the bare cells.

    Id 0 is a blank, 1 to `size` are the digits, and the row separator and BOS follow.
    """

    task = "sudoku"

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
        return self._grids(to_array(parse_puzzle(text, self.size))[None])[0].tolist()

    def encode_prompt(self, text: str) -> list[int]:
        if self.in_place:
            return [token or FREE for token in self.encode(text)]
        return [self.vocabulary.bos, *self.encode(text), self.vocabulary.bos]

    def examples(self, puzzles: np.ndarray, solutions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and mask for grids of digits with shape [batch, cells]."""
        if self.in_place:
            return self._grids(solutions), puzzles == 0
        bos = np.full((len(puzzles), 1), self.vocabulary.bos, np.int32)
        tokens = np.hstack([bos, self._grids(puzzles), bos, self._grids(solutions)])
        mask = np.arange(self.length) >= self._start
        return tokens, np.tile(mask, (len(puzzles), 1))

    def solution(self, ids: Ids) -> str:
        """The digits of a whole example's solution; 0 where a token is missing or no digit."""
        return self._digits(ids, self.places)

    def puzzle(self, template: Ids) -> str:
        """The clues that a prompt gives, with 0 for a blank."""
        return self._digits(template, self._cells + (not self.in_place))

    def decode(self, ids: Ids, *, special: bool = False) -> str:
        if not special:
            return self.solution(ids)
        spellings = dict(enumerate([*"0123456789"[: self.size + 1], "|", "[BOS]"]))
        return "".join(spellings.get(token, "?") for token in np.asarray(ids).tolist())

    def to_dict(self) -> dict[str, Any]:
        layout = {"size": self.size, "in_place": self.in_place, "length": self.length}
        return {"task": self.task, **layout}

    def _digits(self, ids: Ids, places: np.ndarray) -> str:
        ids = np.asarray(ids).tolist()
        tokens = (ids[place] if place < len(ids) else 0 for place in places)
        return "".join(str(token) if 0 < token <= self.size else "0" for token in tokens)

    def _grids(self, digits: np.ndarray) -> np.ndarray:
        ids = np.full((len(digits), self._grid_length), self.size + 1, np.int32)
        ids[:, self._cells] = digits
        return ids


Codec = TextCodec | PairsCodec | SudokuCodec


def make_codec(settings: DataSettings) -> Codec:
    """The codec that `prepare` would give, without reading any data."""
    if settings.task == "sudoku":
        return SudokuCodec(size=settings.sudoku.size, in_place=settings.sudoku.in_place)
    if settings.length < 3:
        raise UserError(f"data.length={settings.length} is all BOS and EOS. Use 3 or more.")
    tokenizer = load_tokenizer(settings.tokenizer)
    if settings.task == "text":
        return TextCodec(tokenizer=tokenizer, length=settings.length)
    codec = PairsCodec(
        tokenizer=tokenizer,
        length=settings.length,
        separator=settings.separator,
        one_document=bool(tokenizer.lead),
    )
    try:
        codec.encode(codec.separator)
    except UserError as error:
        raise UserError(
            f"data.separator={settings.separator!r}: {error} A separator such as ' = ' suits "
            "most tokenizers."
        ) from None
    return codec


def codec_from_dict(saved: dict[str, Any]) -> Codec:
    """The inverse of a codec's `to_dict`."""
    fields = dict(saved)
    if "tokenizer" in fields:
        fields["tokenizer"] = Tokenizer(fields["tokenizer"])
    classes = {"text": TextCodec, "pairs": PairsCodec, "sudoku": SudokuCodec}
    return classes[fields.pop("task")](**fields)
