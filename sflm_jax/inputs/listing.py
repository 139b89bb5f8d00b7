"""The files that a local or gs:// path names: a file, a folder or a glob."""

import fnmatch
import functools
import glob
import os
import posixpath
from collections.abc import Callable, Collection, Iterator

from sflm_jax.errors import UserError
from sflm_jax.inputs.buckets import bucket
from sflm_jax.runtime.paths import PathLike, resolve

# What a run writes in its folder.
_OF_A_RUN = (
    "run.json",
    "metrics*.jsonl",
    "report.html",
    "wandb*",
    "checkpoints",
    "eval",
    "export",
    "samples",
    "tensorboard",
)


def list_files(path: str, skipped: Collection[PathLike] = ()) -> tuple[bool, dict[str, str]]:
    """Whether `path` is a folder, and the identity of each file that it names.

    Wildcards do not enter runs, exports or the `skipped` folders.
    """
    if path.startswith("gs://"):
        return _list_bucket(path, {os.fspath(resolve(folder)) for folder in skipped})
    name = os.path.expanduser(path)
    is_folder, folders = os.path.isdir(name), {os.path.realpath(resolve(f)) for f in skipped}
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
            f"Cannot read {error.filename}, which is part of {path}: {reason}. Mend or remove it, "
            "or name the other files with a glob."
        ) from error


def identity(file: str) -> str:
    stat = os.stat(file)
    # Unlike mtime, ctime cannot be set back, so `cp -p` over a file does not pass unseen.
    return f"{os.path.realpath(file)} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _expand(path: str, parts: list[str], skipped: set[str]) -> Iterator[str]:
    """Like `glob`, which however passes over unreadable folders and broken links in silence."""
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
        os.stat(inside)
        yield from _expand(inside, rest, skipped)
    elif os.path.isdir(path or "."):
        names = fnmatch.filter(os.listdir(path or "."), part)
        is_run = _is_run(path, os.path.exists)
        if os.path.exists(os.path.join(path, "tokenizer.json")):
            names = [name for name in names if name not in ("merges.txt", "vocab.txt")]
        if part == "**":
            yield from _expand(path, rest or ["*"], skipped)
            # A link back to this folder would never end.
            rest, skipped = parts, skipped | {os.path.realpath(path)}
        for name in names:
            if (name[0] == "." and part[0] != ".") or (is_run and _belongs_to_run(name)):
                continue
            os.stat(inside := os.path.join(path, name))
            is_folder = os.path.isdir(inside)
            if is_folder and (
                os.path.realpath(inside) in skipped or _is_ours(inside, os.path.exists)
            ):
                continue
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
            root, *folders = ("/".join(steps[:end]) for end in range(named, len(steps)))
            return not (
                (_belongs_to_run(steps[named]) and _is_run(root, exists))
                or any(folder in skipped or _is_ours(folder, exists) for folder in folders)
            )

        return is_folder, {
            f"gs://{name}": f"gs://{name} {info['generation']}"
            for name, info in found.items()
            if info["type"] == "file"
            and not name.endswith("/")  # An empty object that stands for a folder.
            and name.count("/.") <= path.count("/.")  # As on disk, hidden files must be asked for.
            and is_data(f"gs://{name}")
        }


def _is_run(folder: str, exists: Callable[[str], bool]) -> bool:
    # Other programs write a run.json too.
    others = (posixpath.join(folder, name) for name in ("metrics.jsonl", "checkpoints"))
    return exists(posixpath.join(folder, "run.json")) and any(map(exists, others))


def _is_ours(folder: str, exists: Callable[[str], bool]) -> bool:
    return _is_run(folder, exists) or exists(posixpath.join(folder, "sflm_jax.json"))


def _belongs_to_run(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in _OF_A_RUN)
