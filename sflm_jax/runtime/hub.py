"""Tokenizers and data sets from the Hugging Face hub, through its own cache."""

import contextlib
import errno
import fnmatch
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub

from sflm_jax.errors import TransientError, UserError, first_line
from sflm_jax.inputs.formats import Record, Source, is_data_file, read_file
from sflm_jax.runtime.retries import retrying

_TIMEOUT_SECONDS = 60


def download(repo: str, name: str, **options: Any) -> Path:
    return _fetch(f"{repo}/{name}", lambda: huggingface_hub.hf_hub_download(repo, name, **options))


def _listed_commit(repo: str, revision: str | None) -> str:
    """Fetching a data set's card pins its commit, and caches its list of files for use offline."""
    options: dict[str, Any] = {"repo_type": "dataset", "revision": revision}

    def fetch_card() -> str:
        folder = huggingface_hub.snapshot_download(repo, allow_patterns="README.md", **options)
        # If the hub fails to list the files, its client returns those that it happens to have.
        try:
            huggingface_hub.get_cached_repo_tree(repo, **options)
        except huggingface_hub.errors.CachedRepoTreeNotFoundError as error:
            if not huggingface_hub.is_offline_mode():
                raise TransientError("the hub did not list the files") from error
        return folder

    return _fetch(repo, fetch_card).name


def _fetch(what: str, call: Callable[[], str]) -> Path:
    def attempt() -> str:
        hooks = huggingface_hub.get_session().event_hooks["request"]
        hooks.append(_limit_time)
        try:
            return call()
        finally:
            hooks.remove(_limit_time)

    return Path(retrying(f"get {what} from the hub", attempt))


def _limit_time(request: Any) -> None:
    """The hub's client would wait for ever for a repository's commit or its list of files."""
    limits = request.extensions["timeout"]
    request.extensions["timeout"] = {step: limits[step] or _TIMEOUT_SECONDS for step in limits}


def dataset_sources(path: str) -> list[Source]:
    """The files at hf://datasets/OWNER/REPO[@REVISION]/GLOB, each downloaded when first read."""
    from huggingface_hub.utils import disable_progress_bars

    local_setting = "data.path to a local copy of its files"
    with explained(path, local_setting), disable_progress_bars():
        uri = huggingface_hub.parse_hf_uri(path)
        commit = _listed_commit(uri.id, uri.revision)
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
    except TransientError as error:
        raise TransientError(f"{error} Without a network, set {local_setting}.") from error
    except Exception as error:  # The hub's errors and its HTTP client's share no other base.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            way_out = "Free some space and run again, or set $HF_HOME to a folder on a larger disk"
        else:
            way_out = f"Check the name and $HF_TOKEN, or set {local_setting}"
        raise UserError(
            f"Cannot get {what} from the hub ({first_line(error)}). {way_out}."
        ) from error
