"""Reads a `torch.save` file without PyTorch, and without importing or calling anything it names."""

import collections
import functools
import io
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


class Record(dict[Any, Any]):
    """A harmless placeholder for every class, function and object in a pickle.

    It accepts whatever a pickle can do to an object, and keeps only its items and its state.
    """

    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]  # An enum's member may be a key.

    def __new__(cls, /, *_: Any, **__: Any) -> "Record":
        return dict.__new__(Record)  # A pickle passes another record as `cls`.

    def __call__(self, *_: Any) -> "Record":
        return Record()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def append(self, _: Any) -> None:
        """Drops the items of a list's or a set's subclass."""

    add = append


class Tensor(NamedTuple):
    """Where an array lies in the file. Most of a checkpoint is never read."""

    storage: tuple[Any, ...]  # ("storage", dtype name, key, device, size)
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle._Unpickler):  # The C unpickler rejects a Record as a class.
    def find_class(self, module: str, name: str) -> Any:
        # Each result is a fresh object or a built-in, so a file cannot alter shared state.
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *args: Tensor(*args[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return name if module == "torch" and name in _DTYPES else Record()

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
        # Entries are read whole, since only then is their CRC checked.
        return _Unpickler(io.BytesIO(self._zip.read(f"{self._root}/data.pkl"))).load()

    def read(self, tensor: Tensor) -> np.ndarray:
        _, kind, key, *_ = tensor.storage
        flat = np.frombuffer(self._zip.read(f"{self._root}/data/{key}"), _DTYPES[kind])
        if math.prod(tensor.shape) > flat.size:
            raise UserError("a tensor is larger than its storage")
        # Unlike as_strided, this constructor checks that the view stays inside the buffer.
        strides = [stride * flat.itemsize for stride in tensor.strides]
        return np.ndarray(tensor.shape, flat.dtype, flat, tensor.offset * flat.itemsize, strides)
