"""Loads a tokenizer, and wraps it so that a text's ids spell exactly that text."""

import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import tokenizers

from sflm_jax.runtime import hub
from sflm_jax.inputs import pipeline
from sflm_jax.inputs.streams import open_text
from sflm_jax.errors import UserError

Ids = Sequence[int] | np.ndarray

_PAD = "[PAD]"
# A tokenizer.json does not say which token ends a document, so it is found by its spelling.
_BOUNDARIES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


class Tokenizer:
    """A `tokenizer.json` with a boundary token (BOS and EOS in one) and a padding token.

    SentencePiece and WordPiece spell a document as if a space came first. That space is `lead`.
    The caller adds it before encoding, and decoding removes it where a document begins. So `encode`
    and `spell` serve anywhere in a document.
    """

    def __init__(self, text: str) -> None:
        editable = tokenizers.Tokenizer.from_str(text)
        editable.padding = editable.truncation = None
        added = {token["content"] for token in json.loads(text).get("added_tokens", [])}
        boundary = next((name for name in _BOUNDARIES if name in added), _BOUNDARIES[0])
        editable.add_special_tokens([boundary, _PAD])
        # BPE reaches a token only through merges. The other models match any token's spelling.
        self._suffix = "" if isinstance(editable.model, tokenizers.models.BPE) else pipeline.HIDDEN
        if self._suffix:
            editable = pipeline.hide_special_tokens(editable)
        prepended = pipeline.keep_edges(editable)
        pipeline.keep_words_whole(editable)
        self._compiled = editable.compile()
        ids, tokens = self._compiled.get_vocab(), self._compiled.added_tokens
        self.json = text
        self.size = max(ids.values()) + 1
        self.boundary, self.pad = ids[boundary + self._suffix], ids[_PAD + self._suffix]
        self.special = frozenset(number for number, token in tokens.items() if token.special)
        self._plain = frozenset(ids.values()) - self.special
        self._anchor = len(self._compiled.decode([self.pad], False))
        self.lead = " " * (prepended or " " in self._compiled.decode([self.pad] * 2, False))
        # No token spells more characters than this.
        self.longest = len(self.lead) + max(len(t) for t, n in ids.items() if n in self._plain)

        # A byte-level model can lose only the bytes that it lacks, unless an added token swallows
        # a space or merges build a special one. None means that anything may be lost.
        self._absent_bytes = None
        probes = [f"{space}{t.content}{space}" for t in tokens.values() for space in ("", " ")]
        if (
            pipeline.passes_bytes_through(editable)
            and list(map(self.spell, self.encode_batch(probes))) == probes
        ):
            self._absent_bytes = [byte for t, byte in _byte_ids().items() if t not in ids]

    def encode(self, text: str, *, new_word: bool = False) -> list[int]:
        """Refuses a text that its ids do not spell. With `new_word`, `lead` may come first."""
        try:
            text.encode()
        except UnicodeError:  # As when a terminal passes an argument in another encoding.
            raise UserError(f"{text!r:.100} is not valid text. Give it as UTF-8.") from None
        (ids,) = self.encode_batch([text])
        if self.spell(ids) not in (text, self.lead * new_word + text):
            raise UserError(self.describe_loss(text, ids))
        return ids.tolist()

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Checks nothing: see `losses`."""
        encodings = self._compiled.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=True
        )
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    def losses(self, texts: Sequence[str], encoded: Sequence[np.ndarray]) -> Iterator[int]:
        """The indices of the texts that their ids do not spell."""
        if self._absent_bytes is not None:
            joined = "".join(texts).encode() if self._absent_bytes else b""
            if not any(byte in joined for byte in self._absent_bytes):
                return
        for index, (text, ids) in enumerate(zip(texts, encoded, strict=True)):
            # The table is faster than the decoder, but lacks characters that span several tokens.
            if "".join(self.spellings[ids].tolist()) != text and self.spell(ids) != text:
                yield index

    def describe_loss(self, text: str, ids: Ids) -> str:
        spelled = self.spell(ids)
        at = next(i for i in itertools.count() if text[i : i + 1] != spelled[i : i + 1])
        before, after = (version[max(at - 20, 0) : at + 40] for version in (text, spelled))
        if at <= 20 and text.startswith(self.lead):
            before, after = before.removeprefix(self.lead), after.removeprefix(self.lead)
        # A space is lost along with the unknown word that follows it.
        lost = text[at : at + 2] if text.startswith(" ", at) else text[at : at + 1]
        return (
            f"The tokenizer cannot spell {lost!a} here: {before!r} would become "
            f"{after!r}. Change the text, or train with a data.tokenizer that spells any text, "
            "such as bytes or openai-community/gpt2."
        )

    def pack(self, parts: list[np.ndarray]) -> np.ndarray:
        """Joins arrays of ids in the narrowest type that holds the vocabulary."""
        dtype = "<u2" if self.size <= 2**16 else "<u4"
        return np.concatenate(parts or [np.empty(0)], dtype=dtype, casting="unsafe")

    def spell(self, ids: Ids) -> str:
        """What the ids add to the text before them. Special and unknown ids add nothing."""
        plain = filter(self._plain.__contains__, np.asarray(ids).tolist())
        # Decoders treat the first token differently, so a token that is then cut off goes first.
        return self._compiled.decode([self.pad, *plain], False)[self._anchor :]

    def spell_documents(self, ids: Ids) -> list[str]:
        """What the ids add to the current document, then each document that they begin."""
        ids = np.asarray(ids)
        first, *others = map(self.spell, np.split(ids, np.flatnonzero(ids == self.boundary)))
        return [first, *(text.removeprefix(self.lead) for text in others)]

    def decode(self, ids: Ids, *, special: bool, boundary: str) -> str:
        """Unless `special`, drops special tokens and joins the documents with `boundary`."""
        if not special:
            first, *others = self.spell_documents(ids)
            return boundary.join(filter(None, [first.removeprefix(self.lead), *others]))
        known = [token for token in np.asarray(ids).tolist() if 0 <= token < self.size]
        return self._compiled.decode(known, False).replace(self._suffix, "")

    @functools.cached_property
    def spellings(self) -> np.ndarray:
        """What each id spells alone."""
        return np.array([self.spell([token]) for token in range(self.size)], object)


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is "bytes", a tokenizer.json, a folder that holds one, or a model on the hub."""
    if name == "bytes":
        return Tokenizer(_byte_tokenizer())
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "tokenizer.json"
    elif not path.exists() and path.suffix != ".json":
        with hub.explained(f"the tokenizer {name!r}", "data.tokenizer to a local tokenizer.json"):
            path = hub.download(name, "tokenizer.json")
    with open_text(path) as file:
        text = file.read()
    try:
        return Tokenizer(text)
    except ValueError as error:
        raise UserError(
            f"data.tokenizer: {path} is not a tokenizer.json ({error}). "
            'Give one saved by the tokenizers library, a hub name or "bytes".'
        ) from error


def _byte_ids() -> dict[str, int]:
    """GPT-2's spelling: printable bytes stand for themselves, the rest take U+0100 and on."""
    stand_ins = map(chr, itertools.count(256))
    printable = {chr(byte) for byte in range(256) if chr(byte).isprintable()} - {" "}
    return {chr(byte) if chr(byte) in printable else next(stand_ins): byte for byte in range(256)}


def _byte_tokenizer() -> str:
    """A byte-level model without merges, in which a byte's id is its value."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(_byte_ids(), [], byte_level=True))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer.to_str()
