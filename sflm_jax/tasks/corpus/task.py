"""The base of the tasks whose records are read from files and tokenised."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sflm_jax.errors import UserError
from sflm_jax.inputs.records import Record, Source
from sflm_jax.inputs.selection import training_sources
from sflm_jax.inputs.shards import Shard, cached, digest
from sflm_jax.inputs.tokenizer import Tokenizer, load_tokenizer
from sflm_jax.options.parts import Unused, option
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

    def records(self) -> Iterable[Record]:
        """Override it to generate the data, as tuples (document,) or (prompt, answer)."""
        raise NotImplementedError

    def recipe(self, codec: Any) -> list[Any]:
        """The settings that decide the shard's content, for its name in the cache."""
        raise NotImplementedError

    def write(self, codec: Any, sources: list[Source], shard: Shard) -> None:
        raise NotImplementedError

    @property
    def is_generated(self) -> bool:
        return type(self).records is not Corpus.records

    @property
    def name(self) -> str:
        return type(self).__name__ if self.is_generated else self.path or ""

    @property
    def files(self) -> str | None:
        return None if self.is_generated else self.path

    def unused(self, training: bool) -> Unused:
        fields = ("path", "text_column", "prompt_column", "answer_column")
        return dict.fromkeys(fields * self.is_generated, "this task generates its data")

    def load_tokenizer(self) -> Tokenizer:
        if self.length < 3:
            raise UserError(f"data.length={self.length} is all BOS and EOS. Use 3 or more.")
        return load_tokenizer(self.tokenizer)

    def shard(self, codec: Any, not_data: Folders) -> Shard:
        sources = self._sources(not_data)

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

    def _sources(self, not_data: Folders) -> list[Source]:
        if self.is_generated:
            return [self._generated_source()]
        if not self.path:
            raise UserError("There is no data to read. Set --config.data.path=FILE_OR_FOLDER.")
        return training_sources(self.path, [*not_data, self.cache], self.problem_file)

    def _generated_source(self) -> Source:
        records = list(self.records())

        def read(columns: Sequence[str]) -> Iterator[Record]:
            for record in records:
                parts = record if isinstance(record, tuple) else ()
                if len(parts) != len(columns) or not all(isinstance(x, str) for x in parts):
                    wanted = f"Give tuples of {len(columns)} string(s)."
                    raise UserError(f"{self.name}.records() gave {record!r:.60}. {wanted}")
            return iter(records)

        # Identified by content, so an edit never finds a stale shard.
        return Source(self.name, digest(repr(records)), read)
