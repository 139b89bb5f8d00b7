"""Resolves `data.path` into an ordered list of sources."""

import fnmatch
import functools
import logging
import os
import statistics
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from sflm_jax.errors import TransientError, UserError, first_line
from sflm_jax.inputs.formats import is_data_file, read_file
from sflm_jax.inputs.listing import identity, list_files
from sflm_jax.inputs.records import Fragment, Record, Source, numbered, select
from sflm_jax.runtime import hub
from sflm_jax.runtime.paths import PathLike
from sflm_jax.runtime.retries import retrying


def find_sources(path: str, skipped: Collection[PathLike] = ()) -> list[Source]:
    if path.startswith("hf://datasets/"):
        return _hub_sources(path)
    if path.startswith("tfds://"):
        return [_tfds_source(path)]
    is_folder, identities = list_files(path, skipped)
    files = _data_files(path, sorted(identities)) if is_folder else sorted(identities)
    if not files:
        raise UserError(
            f"There is no file at {path}. Give a file, a folder or a glob, local or gs://, "
            "hf://datasets/OWNER/REPO/GLOB or tfds://NAME."
        )
    return [Source(file, identities[file], functools.partial(read_file, file)) for file in files]


def read_records(path: PathLike, columns: Sequence[str]) -> Iterator[Record]:
    """The text in the given columns, row by row. A plain text file is one row."""
    fragments: list[str] = []
    for source in find_sources(str(path)):
        for first, *rest in source.read(columns):
            fragments.append(first)
            if not isinstance(first, Fragment):
                yield ("".join(fragments), *rest)
                fragments = []


def _data_files(path: str, found: list[str]) -> list[str]:
    others = [file for file in found if not is_data_file(file)]
    suffixes = [os.path.splitext(file)[1] for file in others]
    commonest = statistics.mode(filter(None, [*suffixes, ".md"]))
    pattern = os.path.join(path, "**", f"*{commonest}")
    way_out = f"Name other kinds with a glob, such as '{pattern}'."
    if not (files := list(filter(is_data_file, found))):
        raise UserError(f"{path} holds no .txt, .jsonl or .parquet file. {way_out}")
    if others:
        message = "Leaving out %d file(s), such as %s. %s"
        logging.getLogger(__name__).warning(message, len(others), others[0], way_out)
    return files


def _hub_sources(path: str) -> list[Source]:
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


def _tfds_source(path: str) -> Source:
    """One split of a TensorFlow Datasets data set: tfds://NAME[/CONFIG][:VERSION][@SPLIT]."""
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core import visibility
    except ImportError as error:
        raise UserError(
            f"{path} needs TFDS. In the checkout, run: pip install '.[tfds]'"
        ) from error

    name, _, split = path.removeprefix("tfds://").partition("@")
    try:
        # Community data sets are left out, since their index lies in a Google bucket.
        with visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]):
            builder = tfds.builder(name)
        if not builder.is_prepared():
            # Unlike TFRecord, ArrayRecord is written and read without TensorFlow.
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            options = {"file_format": "array_record", "download_config": config}
            retrying(f"download {path}", lambda: builder.download_and_prepare(**options))
        rows = builder.as_data_source(split or "train")
    except TransientError:
        raise
    except Exception as error:  # A builder is arbitrary code, and fails in arbitrary ways.
        raise UserError(
            f"Cannot load {path} ({type(error).__name__}: {first_line(error)}). Check the name and "
            "the network, or put it in $TFDS_DATA_DIR with `tfds build --file_format=array_record`."
        ) from error

    def read(columns: Sequence[str]) -> Iterator[Record]:
        return (select(row, columns, where) for where, row in numbered(rows, path, "row"))

    info = os.path.join(builder.data_dir, "dataset_info.json")
    return Source(path, f"{split} {identity(info)}", read)
