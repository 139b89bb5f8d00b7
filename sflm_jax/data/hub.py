"""Files from the Hugging Face hub."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub

from sflm_jax.errors import UserError


@contextlib.contextmanager
def explained(what: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot get {what} from the hub ({error}). Set {way_out}.") from error


def download(repo: str, name: str, **options: Any) -> Path:
    return Path(huggingface_hub.hf_hub_download(repo, name, **options))
