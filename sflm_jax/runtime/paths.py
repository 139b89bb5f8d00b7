"""Paths on disk and in buckets, and the cache folder."""

import os
import pathlib

from etils import epath

from sflm_jax.runtime.retries import retrying

PathLike = str | os.PathLike[str]


def cache_root() -> pathlib.Path:
    """Holds prepared data and compiled programs, all of which can be made again."""
    user_cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "sflm_jax"
    return pathlib.Path(os.environ.get("SFLM_JAX_CACHE") or user_cache).expanduser()


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def resolve(path: PathLike) -> epath.Path:
    """Makes a local path absolute, and leaves a URL as it is."""
    return epath.Path(path if is_remote(path) else os.path.abspath(os.path.expanduser(path)))


def write_atomically(path: epath.Path, content: str | bytes) -> None:
    """After a kill, the file holds either the old content or the new."""
    data = content.encode() if isinstance(content, str) else content
    if is_remote(path):  # Writes to a bucket are atomic, and need no folders.
        retrying(f"write {path}", lambda: path.write_bytes(data))
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    draft.write_bytes(data)
    draft.replace(path)
