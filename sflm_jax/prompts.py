"""Turns users' prompts into rows of token ids, and sampled rows back into text.

A subword tokenizer spells whitespace together with what follows it, so in training a token seldom
ends where a prompt's trailing whitespace does. That whitespace is left for the model to write.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from sflm_jax.data import Codec, PairsCodec, SudokuCodec, TextCodec
from sflm_jax.data.codecs import DOCUMENT_BREAK
from sflm_jax.inputs.tokenizer import Tokenizer
from sflm_jax.errors import UserError
from sflm_jax.tokens import FREE

Prompt = str | Sequence[int | str | None] | np.ndarray
"""Text; or a sequence of ids, pieces of text, and None for each position to fill in."""


class Piece(NamedTuple):
    """Text that the user gave, and the positions of its ids."""

    start: int
    stop: int
    text: str
    withheld: str  # The whitespace at its end that the ids leave out.


@dataclasses.dataclass(frozen=True)
class Template:
    row: Int[np.ndarray, " l"]  # FREE where the model writes.
    pieces: Sequence[Piece] = ()
    # Sampled instead if the model does not write the withheld whitespace. It withholds less.
    fallback: "Template | None" = None

    def needs_fallback(self, codec: Codec, tokens: np.ndarray) -> bool:
        if self.fallback is None or isinstance(codec, SudokuCodec):
            return False
        return not all(
            codec.tokenizer.spell_documents(tokens[piece.stop :])[0].startswith(piece.withheld)
            for piece, other in zip(self.pieces, self.fallback.pieces, strict=True)
            if piece.withheld != other.withheld
        )

    def text(self, codec: Codec, tokens: np.ndarray) -> str:
        """A sample's text, in which each piece stands as it was given."""
        if isinstance(codec, SudokuCodec):
            return codec.decode(tokens)
        end = codec.end(tokens, self.row)
        documents, done, withheld = [""], 0, codec.tokenizer.lead
        for piece in [*self.pieces, Piece(end, end, "", "")]:
            first, *others = codec.tokenizer.spell_documents(tokens[done : piece.start])
            documents[-1] += first.removeprefix(withheld)
            documents += others
            documents[-1] += piece.text
            done, withheld = piece.stop, piece.withheld
        return (DOCUMENT_BREAK if isinstance(codec, TextCodec) else "").join(
            filter(None, documents)
        )


def templates(
    codec: Codec,
    prompts: Iterable[Prompt],
    length: int,
    *,
    infills: bool,
    names: Sequence[str] | None = None,
) -> list[Template]:
    """An error about a prompt starts with its name, or else with its index."""
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
        raise UserError(f"prompts must be a list, such as [{prompts!r:.40}].")
    found = []
    for number, prompt in enumerate(prompts):
        name = names[number] if names else f"Prompt {number}"
        items = _items(codec, prompt, name)
        template = _template(codec, items, length, name, withhold_all=False)
        if not infills and (np.diff((template.row != FREE).astype(int)) > 0).any():
            raise UserError(
                f"{name} has a gap, but this method writes from left to right and can only "
                "continue a prefix."
            )
        if any(piece.text[-1:].isspace() for piece in template.pieces):
            shorter = _template(codec, items, length, name, withhold_all=True)
            if shorter.pieces != template.pieces:
                template = dataclasses.replace(shorter, fallback=template)
        found.append(template)
    return found


def _items(codec: Codec, prompt: Any, name: str) -> list[int | str]:
    """The prompt's ids, FREE and pieces of text, with neighbouring pieces joined."""
    if isinstance(prompt, str):
        return [prompt] if prompt else []
    given = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(given, Sequence):
        raise UserError(f"{name} is {prompt!r:.40}. Give a list of strings or of lists of ids.")
    items: list[Any] = []
    for item in given:
        if item is None:
            items.append(FREE)
        elif isinstance(item, str):
            # Only in plain text does the second piece continue the first. Elsewhere it answers it.
            continues = isinstance(codec, TextCodec) or (codec.task == "pairs" and len(items) > 1)
            if continues and items and isinstance(items[-1], str):
                item = items.pop() + item
            items.append(item)
        elif isinstance(item, int | np.integer) and 0 <= item < codec.vocabulary.size:
            items.append(int(item))
        else:
            raise UserError(
                f"{name} holds {item!r:.40}, which is not a token id from 0 to "
                f"{codec.vocabulary.size - 1}, text, or None for a gap."
            )
    return items


def _template(
    codec: Codec, items: list[int | str], length: int, name: str, *, withhold_all: bool
) -> Template:
    row: list[int] = []
    pieces: list[Piece] = []
    try:
        for item, following in itertools.pairwise([*items, FREE]):
            if not isinstance(item, str):
                row.append(item)
            elif isinstance(codec, SudokuCodec):
                row += codec.encode(item) if row else codec.encode_prompt(item)
            elif len(item.strip()) > length * codec.tokenizer.longest:  # Too costly to tokenise.
                raise UserError(f"{len(item):,} characters exceed {length} tokens. Shorten it.")
            elif isinstance(codec, PairsCodec) and not row:
                row = codec.encode_prompt(item)
                text = item + codec.full_separator
                pieces.append(Piece(1, len(row), text, codec.parts(item, "")[1]))
            else:
                row = row or [codec.vocabulary.bos]
                start = codec.tokenizer.lead if item and row[-1] == codec.vocabulary.bos else ""
                if pieces and pieces[-1].stop == len(row):  # It begins a pair's answer.
                    start = pieces[-1].withheld
                before_gap = following == FREE
                ids, withheld = _encode(codec.tokenizer, start + item, before_gap, withhold_all)
                text = (codec.tokenizer.spell(ids) + withheld).removeprefix(start)
                pieces.append(Piece(len(row), len(row) + len(ids), text, withheld))
                row += ids
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    if len(row) > length:
        raise UserError(
            f"{name} has {len(row)} tokens, but a sample has only {length} positions. Shorten it."
        )
    return Template(np.array(row + [FREE] * (length - len(row)), np.int32), pieces)


def _encode(
    tokenizer: Tokenizer, text: str, before_gap: bool, withhold_all: bool
) -> tuple[list[int], str]:
    """The ids of a piece of text, and the whitespace at its end that they leave out."""
    kept = text
    if before_gap and tokenizer.longest > 1:
        kept = text.rstrip() if withhold_all else text.removesuffix(" ")
    ids, withheld = tokenizer.encode(kept, new_word=True), text[len(kept) :]
    if before_gap and kept[-1:].isspace():
        # Whitespace can have other tokens at the end of a text than before a word.
        before_word = tokenizer.encode_batch([text + "a"])[0][:-1].tolist()
        if tokenizer.spell(before_word) == kept:
            ids = before_word
    return ids, withheld
