"""The layout of free text."""

from typing import Any

from sflm_jax.inputs.splits import Batch
from sflm_jax.inputs.tokenizer import Tokenizer
from sflm_jax.tasks.corpus.codec import TokenizerCodec
from sflm_jax.tokens import Vocabulary


class TextCodec(TokenizerCodec):
    """BOS, a stretch of the documents with an EOS after each, EOS."""

    task, needs_prompt, document_break = "text", False, "\n\n"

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

    def encode_scored(self, text: str, prompt: str) -> tuple[list[int], int]:
        ids = self.encode_prompt(text)
        # A subword takes the whitespace before it, so that may have to be scored too.
        for given in map(self.encode_prompt, (prompt, prompt.removesuffix(" "), prompt.rstrip())):
            if ids[: len(given)] == given:
                return ids, len(given)
        given = self.encode_prompt(prompt)  # It ends inside a token, which is split.
        return given + self.tokenizer.encode(text[len(prompt) :]), len(given)

    def text_of(self, batch: Batch) -> Batch:
        """The BOS and EOS around an example are no part of the text.

        Counting them would favour the methods that can see where an example ends.
        """
        mask = batch.mask.copy()
        mask[:, [0, -1]] = False
        return batch._replace(mask=mask)

    def count_bytes(self, batch: Batch) -> list[int]:
        """The UTF-8 bytes that each example scores. A character that is cut counts as one byte."""
        texts = (self.tokenizer.spell(row[mask]) for row, mask in zip(*batch, strict=True))
        return [len(text.replace("\N{REPLACEMENT CHARACTER}", "?").encode()) for text in texts]

    def to_dict(self) -> dict[str, Any]:
        return {"length": self.length, "tokenizer": self.tokenizer.json}
