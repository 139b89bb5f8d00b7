"""Google Cloud Storage, as a source of data."""

import contextlib
from collections.abc import Iterator

import fsspec

from sflm_jax.errors import UserError, first_line
from sflm_jax.paths import PathLike


@contextlib.contextmanager
def bucket(path: PathLike) -> Iterator[fsspec.AbstractFileSystem]:
    """Google Cloud Storage, with any failure to reach `path` explained."""
    try:
        yield fsspec.filesystem("gs")
    except UserError:
        raise
    except Exception as error:  # Those of gcsfs, google-auth and aiohttp share no other base.
        raise UserError(
            f"Cannot read {path} ({first_line(error)}). Check the name, the network and your "
            "credentials (`gcloud auth application-default login`)."
        ) from error
