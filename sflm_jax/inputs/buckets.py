"""Google Cloud Storage, as a source of data."""

import contextlib
from collections.abc import Iterator
from typing import Any

from sflm_jax.errors import TransientError, UserError, first_line
from sflm_jax.runtime.paths import PathLike
from sflm_jax.runtime.retries import is_transient


@contextlib.contextmanager
def bucket(path: PathLike) -> Iterator[Any]:
    """Gives the fsspec file system, and explains any failure to reach `path`."""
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
