"""Hashes of what settings only name: the files that they point to, and users' own code."""

import functools
import inspect
import os
import pathlib
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType
from typing import Any

import jax
import numpy as np
import xxhash

from sflm_jax.evaluation.metrics import METRICS
from sflm_jax.inputs.listing import list_files
from sflm_jax.inputs.shards import digest
from sflm_jax.tasks.provenance import validation_file
from sflm_jax.training.settings import REGISTRIES, Settings

_PATH_KEYS = ("path", "dir", "folder")
_LIBRARIES = (
    f"{pathlib.Path(__file__).parents[1]}{os.sep}",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


def is_for_scoring(key: str) -> bool:
    """Whether the key can change after training. `eval.every` acts only during training."""
    return key.startswith(("sample.", "eval.", "data.validation_path")) and key != "eval.every"


def data_paths(settings: Settings) -> list[str]:
    task = settings.task
    return list(filter(None, [task.files, task.problem_file, validation_file(task)]))


def of_files_and_code(settings: Settings, *, scoring: bool = True) -> str:
    """Leaves out the data and the source models, which have checksums of their own."""
    values = {key: x for key, x in settings.values.items() if scoring or not is_for_scoring(key)}
    skipped = [*data_paths(settings), settings.task.cache_dir, *settings.not_data(None)]
    files = [
        _of_path(name, key.endswith(_PATH_KEYS) or name in settings.task.scoring_models)
        for key, value in values.items()
        for name in (value if isinstance(value, tuple) else [value])
        if isinstance(name, str) and name not in skipped
    ]
    parts: list[Any] = [kind[values[kind.key]] for kind in REGISTRIES if values.get(kind.key)]
    if scoring:
        parts += [type(settings.sample.sampler), *map(METRICS.get, settings.eval.metrics)]
    return digest([list(filter(None, files)), list(_user_code(parts, {}))])


def _of_path(name: str, is_path: bool = False) -> Any:
    """None unless the value names a local file or folder."""
    path = os.path.expanduser(name)
    if os.path.isfile(path):
        status = os.stat(path)
        return _of_file(os.path.abspath(path), status.st_size, status.st_ctime_ns)
    # A word such as "text" is a name, even if some folder is called that too.
    may_be_folder = os.sep in name or is_path
    if may_be_folder and name.strip(os.sep) and os.path.isdir(path):
        return sorted(list_files(path, ())[1].values())
    return None


@functools.cache
def _of_file(path: str, size: int, changed: int) -> str:
    """`size` and `changed` make the cache miss when the file is edited."""
    hashed = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            hashed.update(block)
    return hashed.hexdigest()


def _user_code(value: Any, seen: dict[int, Any]) -> Iterator[str]:
    """The source of a user's class or function, and of the helpers and constants that it names.

    Other lines of the same file do not count, so adding a part to it leaves the rest valid.
    """
    if isinstance(value, bool | int | float | str | bytes | None):
        yield repr(value)
        return
    if id(value) in seen:
        return
    seen[id(value)] = value  # Holding the value keeps its id from being reused.
    inner: list[Any] = []
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        yield xxhash.xxh3_128_hexdigest(np.asarray(value).tobytes())
    elif isinstance(value, list | tuple | dict):
        inner = list(value.items() if isinstance(value, dict) else value)
    elif isinstance(value, set | frozenset):
        inner = sorted(value, key=repr)
    elif isinstance(value, functools.partial):
        inner = [value.func, value.args, value.keywords]
    elif isinstance(value, property | functools.cached_property):
        inner = [value.fget if isinstance(value, property) else value.func]
    elif inspect.ismodule(value):
        if _is_users(file := getattr(value, "__file__", None)):
            yield _of_path(str(file))
    elif inspect.isclass(value):
        if not _is_library_class(value):
            members = [x for x in vars(value).items() if x[0] == "__call__" or x[0][:2] != "__"]
            inner = [*members, getattr(value, "__post_init__", None), *value.__bases__]
    elif hasattr(value, "__wrapped__"):  # By `jax.jit`, Flax or `staticmethod`.
        inner = [value.__wrapped__]
    elif inspect.isfunction(value) and _is_users(value.__code__.co_filename):
        code, scope = value.__code__, value.__globals__
        named = [scope[name] for name in _names(code) if name in scope]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        inner = [code, value.__defaults__, value.__kwdefaults__, *named, *cells]
    elif isinstance(value, CodeType):  # Unlike the source, it is at hand in any kind of session.
        inner = [value.co_code, value.co_names, value.co_consts]
    elif not _is_library_class(type(value)):
        inner = [type(value), getattr(value, "__dict__", None)]
    for item in inner:
        yield from _user_code(item, seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_library_class(cls: type) -> bool:
    file = getattr(inspect.getmodule(cls), "__file__", None)
    if file is None:  # It is built in, or from a config file or a notebook.
        return cls.__module__ in sys.builtin_module_names
    return not _is_users(file)


def _is_users(file: str | None) -> bool:
    return bool(file) and not str(file).startswith(_LIBRARIES)
