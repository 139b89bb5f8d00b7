"""What a model was trained on, and which examples are therefore held out from it."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy

from sflm_jax.data.codecs import Codec, PairsCodec, SudokuCodec
from sflm_jax.data.generator import GRID_COUNTS
from sflm_jax.data.preparation import PreparedData, find_prepared, prepare
from sflm_jax.inputs.seen import Seen, has_examples, hash_spans
from sflm_jax.inputs.selection import NotData
from sflm_jax.data.settings import DataSettings
from sflm_jax.inputs.shards import digest
from sflm_jax.data.splits import Split, Subset, SudokuSplit, hash_solutions
from sflm_jax.data.sudoku import to_array
from sflm_jax.errors import UserError
from sflm_jax.runtime.paths import is_remote


@dataclasses.dataclass(frozen=True, kw_only=True)
class Provenance:
    # By fingerprint, with that of any model which this one was fine-tuned from.
    seen: dict[str, Seen] = dataclasses.field(default_factory=dict)
    fingerprint: str | None = None  # Of the data of the model's own run.
    name: str | None = None  # Of that data.
    task: str | None = None
    complete: bool = False  # Whether data that matches no hash is sure to be new to the model.
    # Data sets that it was trained on under a split that we cannot make again.
    unsplit: Sequence[str] = ()
    # For a file without hashes: the settings of its data, from which `recovered` makes them.
    unhashed: DataSettings | None = None

    def after(self, prepared: PreparedData) -> Self:
        """Once the model has been trained on this too."""
        name, task = describe(prepared.settings), prepared.settings.task
        # Small grids are so few that symmetries of the training solutions reach the others.
        augmented = prepared.augment and prepared.settings.sudoku.size < 9
        # Between text and pairs, only a prompt that is a whole line would be recognised.
        unsure = augmented or prepared.is_one_phrase or self.task not in (None, task)
        return dataclasses.replace(
            self,
            seen=self.seen | {prepared.fingerprint: prepared.seen},
            fingerprint=prepared.fingerprint,
            # A published model should not show its author's folders.
            name=name if is_remote(name) else os.path.basename(os.path.abspath(name)),
            task=task,
            complete=self.complete and not unsure,
            unhashed=None,
        )

    def recovered(self, codec: Codec, cache_dir: str | None) -> Self:
        """With the hashes that its file lacks, if the data can be had without a download."""
        if self.unhashed is None:
            return self
        settings = dataclasses.replace(self.unhashed, cache_dir=cache_dir)
        with contextlib.suppress(UserError):
            if not is_remote(settings.path or ""):
                return self.after(self.own_data(settings, codec, NotData()))
            if found := find_prepared(settings, codec, self.fingerprint or ""):
                return self.after(found)
        return dataclasses.replace(self, complete=False, unhashed=None)

    def own_data(self, settings: DataSettings, codec: Codec, not_data: NotData) -> PreparedData:
        """The data of the model's run: from the cache, or else from its files if unchanged."""
        if self.fingerprint and (found := find_prepared(settings, codec, self.fingerprint)):
            return found
        prepared = prepare(settings, not_data, codec)
        if self.fingerprint not in (None, prepared.fingerprint):
            raise UserError(
                f"{describe(settings)} is not the data that this model was trained with, which "
                "the cache no longer has. Name the original with --config.data.path, or name "
                "other data there to evaluate on that."
            )
        return prepared

    def has_problems(self, codec: Codec, problems: Sequence[Sequence[str]]) -> np.ndarray:
        """For each (puzzle, solution) or (prompt, answer), whether the model was trained on it."""
        if isinstance(codec, SudokuCodec):
            hashes = hash_solutions(np.stack([to_array(solution) for _, solution in problems]))
        else:
            assert isinstance(codec, PairsCodec)
            prompts = codec.tokenizer.encode_batch([codec.parts(p, "")[0] for p, _ in problems])
            bounds = np.cumsum([0, *map(len, prompts)])
            hashes = hash_spans(codec.tokenizer.pack(prompts), bounds[:-1], bounds[1:])
        return has_examples(list(self.seen.values()), hashes)

    def to_bytes(self) -> bytes:
        """A safetensors file."""
        about: dict[str, Any] = {key: getattr(self, key) for key in _DESCRIBED}
        about["limits"] = {key: seen.limit for key, seen in self.seen.items()}
        arrays = {
            f"{key}.{name}": getattr(seen, name)
            for key, seen in self.seen.items()
            for name in Seen.ARRAYS
        }
        arrays["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
        return safetensors.numpy.save(arrays)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = safetensors.numpy.load(content)
        about = json.loads(arrays["about"].tobytes())
        seen = {
            key: Seen(**{name: arrays[f"{key}.{name}"] for name in Seen.ARRAYS}, limit=limit)
            for key, limit in about.pop("limits").items()
        }
        return cls(seen=seen, **about)


_DESCRIBED = ("fingerprint", "name", "task", "complete", "unsplit")


class HeldOut(NamedTuple):
    """The validation examples of some data that a model is not known to have seen."""

    split: Split
    name: str
    fingerprint: str
    left_out: int  # How many more there would be, had the model not been trained on them.
    own: bool  # Whether it is the data of the model's run.


def held_out(prepared: PreparedData, provenance: Provenance) -> HeldOut:
    seen = [
        prepared.seen_by_validation if key == prepared.fingerprint else part
        for key, part in provenance.seen.items()
    ]
    fingerprint, wanted = prepared.fingerprint, len(prepared.reserved)
    only_this = provenance.seen.keys() == {fingerprint}  # Preparing has done the same search.
    split = prepared.validation if only_this else prepared.reserved.without(seen)
    if len(split) < wanted:  # Which examples are left depends on the model too.
        fingerprint = digest([fingerprint, list(provenance.seen)])
    if isinstance(split, SudokuSplit) and len(split) < wanted:
        split = _enough_new_puzzles(prepared.settings, split, seen)
    name, own = describe(prepared.settings), prepared.fingerprint == provenance.fingerprint
    if any(data_set in re.sub("[-_ ]", "", name.lower()) for data_set in provenance.unsplit):
        split = Subset(split, np.arange(0))
    return HeldOut(split, name, fingerprint, wanted - len(split), own)


def describe(settings: DataSettings) -> str:
    size, clues = settings.sudoku.size, settings.sudoku.clues
    return settings.path or f"{size}x{size} Sudoku with {clues} clues and seed {settings.seed}"


def _enough_new_puzzles(settings: DataSettings, new: SudokuSplit, seen: list[Seen]) -> SudokuSplit:
    """Draws as many more puzzles as the model has seen, so that enough of them must be new."""
    sudoku, known = settings.sudoku, sum(len(part.examples) for part in seen)
    wanted = sudoku.validation_puzzles
    spare = min(known, GRID_COUNTS.get(sudoku.size, known + wanted) - wanted)
    sudoku = dataclasses.replace(sudoku, train_puzzles=spare)
    more = prepare(dataclasses.replace(settings, sudoku=sudoku)).shard["grids"]
    pool = SudokuSplit(new.codec, more.reshape(-1, 2, sudoku.size**2)).without(seen)
    return SudokuSplit(new.codec, pool.grids[:wanted])
