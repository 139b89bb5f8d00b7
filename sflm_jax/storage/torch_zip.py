"""Reads a `torch.save` file without PyTorch, and without importing or calling anything it names."""

import collections
import functools
import math
import pickle
import zipfile
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from sflm_jax.errors import UserError

_DTYPES = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "BoolStorage": np.bool_,
    "ByteStorage": np.uint8,
}

# What Lightning keeps beside the weights. Each becomes an inert `Record`.
_RECORD_PACKAGES = ("omegaconf", "tokenizers", "transformers")
_TYPES = "dict list tuple set frozenset long int float bool str unicode bytes"
_RECORD_NAMES = {
    "dataloader.SudokuTokenizer",
    "typing.Any",
    "collections.defaultdict",
    "pathlib.PosixPath",
    "_codecs.encode",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{c}.multiarray.{n}" for c in ("core", "_core") for n in ("scalar", "_reconstruct")),
    *(f"{module}.{name}" for module in ("__builtin__", "builtins") for name in _TYPES.split()),
    "lightning.fabric.utilities.data.AttributeDict",
}


class Record(dict[Any, Any]):
    """Stands in for an object of an allowed class, and only keeps what it was given."""

    state: Any = None

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.state = state


class Tensor(NamedTuple):
    """Where an array lies in the file. Most of a checkpoint is never read."""

    storage: tuple[Any, ...]  # ("storage", dtype name, key, device, size)
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each answer is a fresh object or a built-in, so a file cannot alter shared state.
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *args: Tensor(*args[:4])
        if module == "torch" and name in _DTYPES:
            return name
        is_class = name.isidentifier() and name[0].isupper()
        if f"{module}.{name}" in _RECORD_NAMES or (
            is_class and module.partition(".")[0] in _RECORD_PACKAGES
        ):
            return type(name, (Record,), {})
        raise UserError(f"it names {module}.{name}, which is not on the allow-list")

    def persistent_load(self, pid: Any) -> Any:
        return pid


class TorchZip:
    """`content` is the saved object, with a `Tensor` for each array; `read` fetches one."""

    def __init__(self, file: IO[bytes]) -> None:
        self._zip = zipfile.ZipFile(file)
        if any(info.compress_type != zipfile.ZIP_STORED for info in self._zip.infolist()):
            raise UserError("it is a compressed archive, which torch.save never writes")

    @functools.cached_property
    def _root(self) -> str:
        for name in self._zip.namelist():
            if name.endswith("/data.pkl"):
                return name.removesuffix("/data.pkl")
        raise UserError("it is a zip file, but not one that torch.save wrote")

    @functools.cached_property
    def content(self) -> Any:
        with self._zip.open(f"{self._root}/data.pkl") as pickled:
            return _Unpickler(pickled).load()

    def read(self, tensor: Tensor) -> np.ndarray:
        _, kind, key, *_ = tensor.storage
        flat = np.frombuffer(self._zip.read(f"{self._root}/data/{key}"), _DTYPES[kind])
        if math.prod(tensor.shape) > flat.size:
            raise UserError("a tensor is larger than its storage")
        # Unlike as_strided, this constructor checks that the view stays inside the buffer.
        strides = [stride * flat.itemsize for stride in tensor.strides]
        return np.ndarray(tensor.shape, flat.dtype, flat, tensor.offset * flat.itemsize, strides)
