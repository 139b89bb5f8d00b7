"""The files of a data set on the Hugging Face hub."""

import fnmatch
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sflm_jax.errors import TransientError, UserError
from sflm_jax.inputs.formats import is_data_file, read_file
from sflm_jax.inputs.records import Record, Source
from sflm_jax.runtime import hub


def dataset_sources(path: str) -> list[Source]:
    """The files at hf://datasets/OWNER/REPO[@REVISION]/GLOB, each downloaded when first read."""
    import huggingface_hub.utils

    local_setting = "data.path to a local copy of its files"
    with hub.explained(path, local_setting), huggingface_hub.utils.disable_progress_bars():
        uri = huggingface_hub.parse_hf_uri(path)
        commit = _listed_commit(uri.id, uri.revision)
        files = huggingface_hub.get_cached_repo_tree(uri.id, repo_type="dataset", revision=commit)

    def read(name: str, columns: Sequence[str]) -> Iterator[Record]:
        with hub.explained(path, local_setting):
            file = hub.download(uri.id, name, repo_type="dataset", revision=commit)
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


def _listed_commit(repo: str, revision: str | None) -> str:
    """Fetching a data set's card pins its commit, and caches its list of files for use offline."""
    options: dict[str, Any] = {"repo_type": "dataset", "revision": revision}

    def fetch_card(client: Any) -> str:
        folder = client.snapshot_download(repo, allow_patterns="README.md", **options)
        # If the hub fails to list the files, its client returns those that it happens to have.
        try:
            client.get_cached_repo_tree(repo, **options)
        except client.errors.CachedRepoTreeNotFoundError as error:
            if not client.is_offline_mode():
                raise TransientError("the hub did not list the files") from error
        return folder

    return hub.fetch(repo, fetch_card).name
