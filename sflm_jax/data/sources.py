"""Turns `data.path` into an ordered list of things to read."""

import dataclasses
import functools
import glob
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from sflm_jax.data.formats import READERS, Fragment, Record, suffix
from sflm_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Source:
    identity: str  # Changes whenever the content may have.
    read: Callable[[Sequence[str]], Iterator[Record]]  # Takes the names of the columns.


def find_sources(path: str) -> list[Source]:
    return [_local_source(file) for file in _local_files(path)]


def read_records(path: str | os.PathLike[str], columns: Sequence[str]) -> Iterator[Record]:
    """The text in the given columns, row by row. A plain text file is one row."""
    fragments: list[str] = []
    for source in find_sources(str(path)):
        for first, *rest in source.read(columns):
            fragments.append(first)
            if not isinstance(first, Fragment):
                yield ("".join(fragments), *rest)
                fragments = []


def _local_files(path: str) -> list[str]:
    pattern = os.path.expanduser(path)
    if os.path.isfile(pattern):
        return [pattern]
    if os.path.isdir(pattern):
        pattern = os.path.join(glob.escape(pattern), "**")
    files = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    files = [file for file in files if suffix(file) in READERS]
    if not files:
        raise UserError(f"No data at {path}. Give a file, folder or glob: {', '.join(READERS)}.")
    return files


def _local_source(file: str) -> Source:
    stat = os.stat(file)
    # Unlike mtime, ctime cannot be set back, so `cp -p` over a file does not pass unseen.
    identity = f"{os.path.realpath(file)} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return Source(identity, functools.partial(READERS[suffix(file)], Path(file)))
