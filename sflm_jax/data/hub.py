"""Tokenizers and data sets from the Hugging Face hub, through its own cache."""

import contextlib
import errno
import fnmatch
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub

from sflm_jax.data.formats import Record, Source, is_data_file, read_file
from sflm_jax.errors import UserError, first_line


def download(repo: str, name: str, **options: Any) -> Path:
    return Path(huggingface_hub.hf_hub_download(repo, name, **options))


def dataset_sources(path: str) -> list[Source]:
    """The files at hf://datasets/OWNER/REPO[@REVISION]/GLOB, each downloaded when first read."""
    from huggingface_hub.utils import disable_progress_bars

    local_setting = "data.path to a local copy of its files"
    with explained(path, local_setting), disable_progress_bars():
        uri = huggingface_hub.parse_hf_uri(path)
        # Fetching the card alone pins the commit and caches the list of files for use offline.
        commit = Path(
            huggingface_hub.snapshot_download(
                uri.id,
                repo_type="dataset",
                revision=uri.revision,
                allow_patterns="README.md",
            )
        ).name
        files = huggingface_hub.get_cached_repo_tree(uri.id, repo_type="dataset", revision=commit)

    def read(name: str, columns: Sequence[str]) -> Iterator[Record]:
        with explained(path, local_setting):
            file = download(uri.id, name, repo_type="dataset", revision=commit)
        return read_file(file, columns)

    pattern = uri.path_in_repo
    sources = [
        Source(
            f"hf://datasets/{uri.id}/{file.path}",
            f"{file.path} {file.blob_id}",
            functools.partial(read, file.path),
        )
        for file in sorted(files, key=lambda file: file.path)
        if fnmatch.fnmatchcase(file.path, pattern)
        or (is_data_file(file.path) and Path(file.path).is_relative_to(pattern))
    ]
    if not sources:
        names = [file.path for file in files if is_data_file(file.path)]
        raise UserError(f"No file matches {path}. Name some that it has, such as {names[:3]}.")
    return sources


@contextlib.contextmanager
def explained(what: str, local_setting: str) -> Iterator[None]:
    """Turns a failure to fetch `what` into a message that offers `local_setting`."""
    try:
        yield
    except Exception as error:  # The hub's errors and its HTTP client's share no other base.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            way_out = "Free some space and run again, or set $HF_HOME to a folder on a larger disk"
        else:
            way_out = f"Check the name and the network, or set {local_setting}"
        raise UserError(
            f"Cannot get {what} from the hub ({first_line(error)}). {way_out}."
        ) from error
