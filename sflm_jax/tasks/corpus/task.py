"""The base of the tasks whose records are read from files and tokenised."""

import dataclasses
import logging
from typing import Any

from sflm_jax.errors import UserError
from sflm_jax.inputs.records import Source
from sflm_jax.inputs.selection import training_sources
from sflm_jax.inputs.shards import Shard, cached
from sflm_jax.inputs.tokenizer import Tokenizer, load_tokenizer
from sflm_jax.options.parts import option
from sflm_jax.options.ranges import BelowOne, Positive
from sflm_jax.tasks.base import Folders, Task
from sflm_jax.tasks.prepared import READER_VERSION


@dataclasses.dataclass(frozen=True, kw_only=True)
class Corpus(Task):
    path: str | None = option(None, "data.path")  # A file, folder, glob, gs://, hf:// or tfds://.
    tokenizer: str = option("bytes", "data.tokenizer")  # Or a hub name, or a tokenizer.json.
    length: Positive = option(128, "data.length")  # Tokens in an example.
    validation_share: BelowOne = option(0.05, "data.validation_share")  # Of tokens, or of prompts.
    max_documents: Positive | None = option(None, "data.max_documents")  # Read only the first N.

    def recipe(self, codec: Any) -> list[Any]:
        """The settings that decide the shard's content, for its name in the cache."""
        raise NotImplementedError

    def write(self, codec: Any, sources: list[Source], shard: Shard) -> None:
        raise NotImplementedError

    @property
    def name(self) -> str:
        return self.path or ""

    @property
    def files(self) -> str | None:
        return self.path

    def load_tokenizer(self) -> Tokenizer:
        if self.length < 3:
            raise UserError(f"data.length={self.length} is all BOS and EOS. Use 3 or more.")
        return load_tokenizer(self.tokenizer)

    def shard(self, codec: Any, not_data: Folders) -> Shard:
        if not self.path:
            raise UserError("There is no data to read. Set --config.data.path=FILE_OR_FOLDER.")
        sources = training_sources(self.path, [*not_data, self.cache], self.problem_file)

        def build(shard: Shard) -> None:
            self.write(codec, sources, shard)
            shard.progress["reader"] = READER_VERSION

        identities = [source.identity for source in sources]
        recipe = [READER_VERSION, identities, *self.recipe(codec), self.max_documents]
        shard = cached(self.cache, codec.task, recipe, build)
        if empty := shard.progress.get("empty"):
            message = "Leaving out %d record(s) of %s that lack text."
            logging.getLogger(__name__).warning(message, empty, self.name)
        return shard
