"""Opens a file on disk or in a bucket, as bytes or as text, and explains any failure."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, BinaryIO, TextIO

from sflm_jax.errors import TransientError, UserError, first_line
from sflm_jax.runtime.paths import PathLike
from sflm_jax.runtime.retries import is_transient

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSIONS = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd, ".zstd": zstd}
STDIN = PurePath("Standard input")  # Recognised by identity, so it is never taken for a file.


@contextlib.contextmanager
def open_bytes(path: PathLike) -> Iterator[Any]:
    try:
        if path is STDIN:
            yield sys.stdin.buffer
        elif str(path).startswith("gs://"):
            with bucket(path) as storage:
                remote = storage.open(str(path))
            with remote, io.BufferedReader(_BucketFile(remote, path), 2**20) as file:
                yield file
        else:
            with open(os.path.expanduser(path), "rb") as local:
                yield local
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(
            f"Cannot read {path}: {reason}. Check the name, and that the file is whole."
        ) from error


@contextlib.contextmanager
def open_text(path: PathLike) -> Iterator[TextIO]:
    """Opens UTF-8 text, decompressed as its name says, without a BOM and with plain line ends."""
    with open_bytes(path) as file:
        if compression := COMPRESSIONS.get(PurePath(path).suffix.lower()):
            if not file.peek(1):  # gzip would accept it.
                raise EOFError("the archive has no bytes")
            file = compression.open(file)
            if compression in (bz2, lzma):
                # Otherwise Python takes a damaged later stream for the end of the file.
                file._buffer.raw._trailing_error = ()
        try:
            with io.TextIOWrapper(file, "utf-8-sig") as text:
                yield text
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            raise not_text(f"{path} is not UTF-8 near {near!r}") from error


def not_text(cause: str) -> UserError:
    return UserError(
        f"{cause}. If it is text, save it as UTF-8. If it is compressed or Parquet, end its name "
        "in .gz, .bz2, .xz, .zst or .parquet."
    )


@contextlib.contextmanager
def bucket(path: PathLike) -> Iterator[Any]:
    """Gives Google Cloud Storage's file system, and explains any failure to reach `path`."""
    import fsspec

    try:
        yield fsspec.filesystem("gs")
    except Exception as error:  # The errors of gcsfs, google-auth and aiohttp share no other base.
        if is_transient(error):  # gcsfs has already retried the request, with back-off.
            raise TransientError(f"Cannot read {path} ({first_line(error)}).") from error
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"Cannot read {path} ({first_line(error)}). Check the name and your credentials "
            "(`gcloud auth application-default login`)."
        ) from error


class _BucketFile(io.RawIOBase):
    """Wraps each read in `bucket`, to tell network errors from damaged content."""

    def __init__(self, file: BinaryIO, path: PathLike) -> None:
        self._file, self._path = file, path

    def readinto(self, buffer: Any) -> int:
        with bucket(self._path):
            content = self._file.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
