"""The files that a local or gs:// path names: a file, a folder or a glob."""

import fnmatch
import functools
import glob
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterator

from sflm_jax.errors import UserError
from sflm_jax.inputs.streams import bucket
from sflm_jax.runtime.paths import PathLike, is_remote, resolve

# What a run writes in its folder.
_RUN_FILES = re.compile(
    r"run\.json|metrics.*\.jsonl|report\.html|wandb.*|checkpoints|eval|export|samples|tensorboard"
)


def list_files(path: str, skipped: Collection[PathLike] = ()) -> tuple[bool, dict[str, str]]:
    """Whether `path` is a folder, and the identity of each file that it names.

    Wildcards do not enter runs, exports or the `skipped` folders.
    """
    folders = {_canonical(os.fspath(resolve(folder))) for folder in skipped}
    if path.startswith("gs://"):
        return _list_bucket(path, folders)
    name = os.path.expanduser(path)
    is_folder = os.path.isdir(name)
    try:
        if os.path.isfile(name):
            files = [name]
        elif is_folder:
            files = list(_expand(name, ["**"], folders))
        else:
            files = list(_expand("/" * os.path.isabs(name), name.split("/"), folders))
        return is_folder, {file: identity(file) for file in files}
    except OSError as error:
        reason = "it is a broken link" if os.path.islink(error.filename) else error.strerror
        raise UserError(
            f"Cannot read {error.filename}, which is part of {path}: {reason}. Fix or remove it, "
            "or name the other files with a glob."
        ) from error


def identity(file: str) -> str:
    stat = os.stat(file)
    # Unlike mtime, ctime cannot be set back, so `cp -p` over a file is noticed.
    return f"{os.path.realpath(file)} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _expand(path: str, parts: list[str], skipped: set[str]) -> Iterator[str]:
    """Like `glob`, but an unreadable folder or a broken link raises an error."""
    if not parts:
        if os.path.isfile(path):
            yield path
        return
    part, *rest = parts
    if not glob.has_magic(part):
        try:
            os.lstat(inside := os.path.join(path, part) or ".")
        except (FileNotFoundError, NotADirectoryError):
            return
        os.stat(inside)  # Raises for a broken link.
        yield from _expand(inside, rest, skipped)
    elif os.path.isdir(path or "."):
        names = fnmatch.filter(os.listdir(path or "."), part)
        if part == "**":
            yield from _expand(path, rest or ["*"], skipped)
            # Skip links back to this folder, which would recurse for ever.
            rest, skipped = parts, skipped | {os.path.realpath(path)}
        for name in names:
            is_folder = os.path.isdir(inside := os.path.join(path, name))
            is_hidden = name[0] == "." and part[0] != "."
            if is_hidden or _is_excluded(inside, is_folder, os.path.exists, skipped):
                continue
            os.stat(inside)  # Raises for a broken link.
            if is_folder or not rest:
                yield from _expand(inside, rest, skipped)


def _list_bucket(path: str, skipped: set[str]) -> tuple[bool, dict[str, str]]:
    with bucket(path) as storage:
        storage.invalidate_cache()  # An earlier listing would hide an object replaced since.
        try:  # `isdir` and `isfile` would take an outage for "no".
            top = storage.info(path)
        except FileNotFoundError:
            top = {"type": None}
        if is_folder := top["type"] == "directory":
            found = storage.find(path, detail=True)
        elif top["type"] == "file":
            return False, {path: f"{path} {top['generation']}"}
        else:
            found = storage.glob(path, detail=True)
        parts, exists = path.rstrip("/").split("/"), functools.cache(storage.exists)
        named = next((i for i, part in enumerate(parts) if glob.has_magic(part)), len(parts))

        def is_data(url: str) -> bool:
            steps = url.split("/")
            paths = ("/".join(steps[: end + 1]) for end in range(named, len(steps)))
            return not any(_is_excluded(each, each != url, exists, skipped) for each in paths)

        return is_folder, {
            f"gs://{name}": f"gs://{name} {info['generation']}"
            for name, info in found.items()
            if info["type"] == "file"
            and not name.endswith("/")  # An empty object that stands for a folder.
            and name.count("/.") <= path.count("/.")  # As on disk, hidden files must be asked for.
            and is_data(f"gs://{name}")
        }


def _is_excluded(
    path: str, is_folder: bool, exists: Callable[[str], bool], skipped: set[str]
) -> bool:
    """Whether wildcards skip this: a run, an export, a `skipped` folder or a tokenizer's file."""

    def has(folder: str, *names: str) -> bool:
        return any(exists(posixpath.join(folder, name)) for name in names)

    def is_run(folder: str) -> bool:  # Other programs write a run.json too.
        return has(folder, "run.json") and has(folder, "metrics.jsonl", "checkpoints")

    parent, name = posixpath.split(path)
    if name in ("merges.txt", "vocab.txt") and has(parent, "tokenizer.json"):
        return True
    if _RUN_FILES.fullmatch(name) and is_run(parent):
        return True
    return is_folder and (_canonical(path) in skipped or is_run(path) or has(path, "sflm_jax.json"))


def _canonical(path: str) -> str:
    return path if is_remote(path) else os.path.realpath(path)
