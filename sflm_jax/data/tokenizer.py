"""Loads a tokenizer, and wraps it so that text is only ever plain text."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tokenizers

from sflm_jax.data import hub
from sflm_jax.data.formats import open_text
from sflm_jax.errors import UserError

Ids = Sequence[int] | np.ndarray

_PAD = "[PAD]"
# A tokenizer.json does not say which token ends a document, so it is found by its spelling.
_BOUNDARIES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


class Tokenizer:
    """A `tokenizer.json` with a boundary token (BOS and EOS in one) and a padding token."""

    def __init__(self, text: str) -> None:
        editable = tokenizers.Tokenizer.from_str(text)
        editable.padding = editable.truncation = None
        added = {token["content"] for token in json.loads(text).get("added_tokens", [])}
        boundary = next((name for name in _BOUNDARIES if name in added), _BOUNDARIES[0])
        editable.add_special_tokens([boundary, _PAD])
        self._compiled = editable.compile()
        ids = self._compiled.get_vocab()
        self.json = text
        self.size = max(ids.values()) + 1
        self.boundary, self.pad = ids[boundary], ids[_PAD]

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeError:  # As when a terminal passes an argument in another encoding.
            raise UserError(f"{text!r:.100} is not valid text. Give it as UTF-8.") from None
        return self.encode_batch([text])[0].tolist()

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._compiled.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=True
        )
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    def pack(self, parts: list[np.ndarray]) -> np.ndarray:
        """Joins arrays of ids in the narrowest type that holds the vocabulary."""
        dtype = "<u2" if self.size <= 2**16 else "<u4"
        return np.concatenate(parts or [np.empty(0)], dtype=dtype, casting="unsafe")

    def decode(self, ids: Ids, *, special: bool, boundary: str) -> str:
        """Unless `special`, drops special tokens and joins the documents with `boundary`."""
        known = [token for token in np.asarray(ids).tolist() if 0 <= token < self.size]
        if special:
            return self._compiled.decode(known, skip_special_tokens=False)
        runs = itertools.groupby(known, lambda token: token == self.boundary)
        return boundary.join(filter(None, (self._compiled.decode(list(run)) for _, run in runs)))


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


def _byte_tokenizer() -> str:
    """A byte-level model without merges, in which a byte's id is its value."""
    # GPT-2's spelling: printable bytes stand for themselves, the rest take U+0100 and on.
    stand_ins = map(chr, itertools.count(256))
    printable = {chr(byte) for byte in range(256) if chr(byte).isprintable()} - {" "}
    ids = {chr(byte) if chr(byte) in printable else next(stand_ins): byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], byte_level=True))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer.to_str()
