"""The layout of free text."""

from typing import Any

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

    def to_dict(self) -> dict[str, Any]:
        return {"length": self.length, "tokenizer": self.tokenizer.json}
