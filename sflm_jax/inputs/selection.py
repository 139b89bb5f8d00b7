"""Chooses which of a path's files are trained on: no test files, and no file twice."""

import collections
import filecmp
import functools
import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence

import xxhash

from sflm_jax.errors import UserError
from sflm_jax.inputs.records import Fragment, Record, Source
from sflm_jax.inputs.sources import find_sources
from sflm_jax.runtime.paths import PathLike, is_remote

_log = logging.getLogger(__name__)

_SPLIT_NAMES = re.compile(
    r"(?<![a-z])(?:(?:dev|news)?test[abs]?|testing|valid|validation|val|dev|eval|evaluation|h[eo]ld.?out)"
    r"(?:set|data)?(?![a-z])"
)


def training_sources(path: str, skipped: Sequence[PathLike], test_path: str | None) -> list[Source]:
    """The sources of `path`, outside the `skipped` folders and without those of `test_path`."""
    evaluated = find_sources(test_path) if test_path else []
    named = _split_names(os.path.expanduser(path))  # A split named in the path is trained on.
    kept, reserved = [], []
    for source in find_sources(path, skipped):
        if _split_names(source.name) - named or any(_same_file(source, x) for x in evaluated):
            reserved.append(source.name)
        else:
            kept.append(source)
    if not kept:
        raise UserError(
            f"{path} holds only test data, such as {reserved[0]}, which is named as a test or "
            "validation split or is set to be evaluated on. Name a training file in data.path."
        )
    if reserved:
        _log.warning("Not training on %d test file(s): %s", len(reserved), ", ".join(reserved[:5]))
    return _without_copies(kept)


def _same_file(one: Source, other: Source) -> bool:
    local = not (is_remote(one.name) or is_remote(other.name))
    return filecmp.cmp(one.name, other.name, False) if local else one.identity == other.identity


def _split_names(name: str) -> collections.Counter[str]:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?=[A-Z][a-z])", " ", name).lower()
    return collections.Counter(_SPLIT_NAMES.findall(words))


def _without_copies(sources: list[Source]) -> list[Source]:
    """Makes each source that repeats an earlier one give no records. Read the results in order.

    Only sources that start with the same record are compared in full.
    """
    first_by_start: dict[int, int] = {}  # The first source with each hash of a first record.
    first_by_content: dict[int, int] = {}  # Likewise, for a hash of all records.
    checked = 0

    @functools.cache
    def original(index: int, columns: tuple[str, ...]) -> int:
        content = xxhash.xxh3_128()
        for record in sources[index].read(columns):
            content.update("\0".join(record).encode() + b"\xff" * (type(record[0]) is not Fragment))
        return first_by_content.setdefault(content.intdigest(), index)

    def unless_copy(index: int, columns: tuple[str, ...]) -> Iterator[Record] | None:
        records = sources[index].read(columns)
        if (start := next(records, None)) is None:
            return records
        if (first := first_by_start.setdefault(hash(start), index)) != index:
            original(first, columns)
            if original(index, columns) != index:
                return None
        return itertools.chain([start], records)

    def read(index: int, columns: Sequence[str]) -> Iterator[Record]:
        nonlocal checked
        for earlier in range(checked, index):  # Read before preparation was interrupted.
            unless_copy(earlier, tuple(columns))
        checked = index + 1
        if (records := unless_copy(index, tuple(columns))) is None:
            first = sources[original(index, tuple(columns))]
            _log.warning("Leaving out %s, a copy of %s.", sources[index].name, first.name)
        return records or iter(())

    return [x._replace(read=functools.partial(read, i)) for i, x in enumerate(sources)]
