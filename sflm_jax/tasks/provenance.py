"""Records what a model was trained on, and which examples are therefore held out from it."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
import safetensors.numpy

from sflm_jax.errors import UserError
from sflm_jax.inputs.seen import Seen
from sflm_jax.inputs.shards import digest
from sflm_jax.inputs.splits import Split, Subset
from sflm_jax.runtime.paths import is_remote
from sflm_jax.tasks.base import Folders, Task
from sflm_jax.tasks.codec import Codec
from sflm_jax.tasks.prepared import PreparedData

_JSON_FIELDS = ("fingerprint", "name", "task", "complete", "unsplit")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Provenance:
    # By the data's fingerprint. It includes what the model's source and teacher have seen.
    seen: dict[str, Seen] = dataclasses.field(default_factory=dict)
    fingerprint: str | None = None  # Identifies the data of the model's own run.
    name: str | None = None  # The name of that data.
    task: str | None = None
    complete: bool = False  # Whether data that matches no hash is sure to be new to the model.
    # Data sets that it was trained on under a split that we cannot make again.
    unsplit: Sequence[str] = ()
    # For a file without hashes: the task from which `recovered` computes them.
    unhashed: Task | None = None

    def after(self, task: Task, prepared: PreparedData) -> Self:
        """The provenance after training on this data too."""
        name = task.name
        this = Provenance(
            seen={prepared.fingerprint: prepared.seen},
            task=prepared.codec.task,
            complete=not task.may_leak(prepared),
        )
        return dataclasses.replace(
            self.joined(this),
            fingerprint=prepared.fingerprint,
            # A published model should not show its author's folders.
            name=name if is_remote(name) else os.path.basename(os.path.abspath(name)),
            unhashed=None,
        )

    def joined(self, other: "Provenance") -> Self:
        """The provenance of a model that has also learned from the other's data."""
        # One task's hashes do not recognise the examples of another.
        comparable = len({self.task, other.task} - {None}) < 2
        return dataclasses.replace(
            self,
            seen=self.seen | other.seen,
            task=other.task or self.task,
            complete=self.complete and other.complete and comparable,
            unsplit=sorted({*self.unsplit, *other.unsplit}),
        )

    def recovered(
        self, codec: Codec, cache_dir: str | None, at_hand: PreparedData | None = None
    ) -> Self:
        """Adds the hashes that an older file lacks, if the data is available without a download."""
        if self.unhashed is None:
            return self
        task = dataclasses.replace(self.unhashed, cache_dir=cache_dir)
        if at_hand and at_hand.fingerprint == self.fingerprint:
            return self.after(task, at_hand)
        with contextlib.suppress(UserError):
            if not is_remote(task.files or ""):
                return self.after(task, self.own_data(task, codec, ()))
            if found := task.find_prepared(codec, self.fingerprint or ""):
                return self.after(task, found)
        return dataclasses.replace(self, complete=False, unhashed=None)

    def own_data(self, task: Task, codec: Codec, not_data: Folders) -> PreparedData:
        """The data of the model's run: from the cache, or else from its files if unchanged."""
        if self.fingerprint and (found := task.find_prepared(codec, self.fingerprint)):
            return found
        prepared = task.prepare(not_data, codec)
        if self.fingerprint not in (None, prepared.fingerprint):
            raise UserError(
                f"{task.name} is not the data that this model was trained with, which the cache "
                "no longer has. Name the original with --config.data.path, or name other data "
                "there to evaluate on that."
            )
        return prepared

    def to_bytes(self) -> bytes:
        """A safetensors file."""
        metadata: dict[str, Any] = {key: getattr(self, key) for key in _JSON_FIELDS}
        metadata["limits"] = {key: seen.limit for key, seen in self.seen.items()}
        arrays = {
            f"{key}.{name}": getattr(seen, name)
            for key, seen in self.seen.items()
            for name in Seen.ARRAYS
        }
        arrays["about"] = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
        return safetensors.numpy.save(arrays)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = safetensors.numpy.load(content)
        metadata = json.loads(arrays["about"].tobytes())
        seen = {
            key: Seen(**{name: arrays[f"{key}.{name}"] for name in Seen.ARRAYS}, limit=limit)
            for key, limit in metadata.pop("limits").items()
        }
        return cls(seen=seen, **metadata)


class HeldOut(NamedTuple):
    """The validation examples of some data that a model is not known to have seen."""

    split: Split
    name: str
    fingerprint: str
    left_out: int  # How many more there would be, had the model not been trained on them.
    own: bool  # False for the validation split of other data than the model's run had.
    separate: bool = False  # Whether `name` is a validation file, and not data with such a split.

    def nonempty(self) -> Split:
        if not self.split:
            raise UserError(f"The model was trained on all the validation data of {self.name}.")
        return self.split


@runtime_checkable
class _TakesValidationFile(Protocol):
    @property
    def validation_path(self) -> str | None: ...

    def read_validation(self, codec: Codec) -> tuple[Split, str]: ...


def validation_file(task: Task) -> str | None:
    return task.validation_path if isinstance(task, _TakesValidationFile) else None


def held_out_file(task: Task, codec: Codec, provenance: Provenance) -> HeldOut:
    """The examples of the task's `validation_file` that are new to a model."""
    assert isinstance(task, _TakesValidationFile) and task.validation_path
    whole, fingerprint = task.read_validation(codec)
    unseen = whole.without(list(provenance.seen.values()))
    if _was_not_split(task.validation_path, provenance):
        unseen = Subset(whole, np.arange(0))
    # Text is packed again without its seen documents, and may then fill as many examples.
    if left_out := max(len(whole) - len(unseen), int(unseen.split is not whole)):
        fingerprint = digest([fingerprint, list(provenance.seen)])
    return HeldOut(unseen, task.validation_path, fingerprint, left_out, own=True, separate=True)


def held_out(task: Task, prepared: PreparedData, provenance: Provenance) -> HeldOut:
    if prepared.separate:
        return held_out_file(task, prepared.codec, provenance)
    seen = [
        prepared.seen_by_validation if key == prepared.fingerprint else part
        for key, part in provenance.seen.items()
    ]
    fingerprint, wanted = prepared.fingerprint, len(prepared.reserved)
    only_this = provenance.seen.keys() == {fingerprint}  # Preparing has done the same search.
    unseen = prepared.validation if only_this else prepared.reserved.without(seen)
    split: Split = unseen
    if len(unseen) < wanted:  # Which examples are left depends on the model too.
        fingerprint = digest([fingerprint, list(provenance.seen)])
        split = task.replenish(prepared.codec, unseen, seen)
    name, own = task.name, prepared.fingerprint == provenance.fingerprint
    if _was_not_split(name, provenance):
        split = Subset(split, np.arange(0))
    return HeldOut(split, name, fingerprint, wanted - len(split), own)


def _was_not_split(name: str, provenance: Provenance) -> bool:
    """Whether the model was trained on the named data under a split that we cannot make again."""
    return any(data_set in re.sub("[-_ ]", "", name.lower()) for data_set in provenance.unsplit)
