"""Models on disk: a run's checkpoints, exports, and the authors' checkpoints."""

import os

from etils import epath

from sflm_jax.errors import UserError
from sflm_jax.runtime import hub, paths
from sflm_jax.storage import authors, exports
from sflm_jax.storage.spec import ModelSpec, StoredModel


def read_model(source: paths.PathLike, *, ema: bool = True) -> StoredModel:
    """Opens a run, one of its checkpoints, an export or an authors' .ckpt, also from hf://."""
    name = os.fspath(source)
    path = _download(name, ema) if name.startswith("hf://") else paths.resolve(name)
    if not path.exists():
        raise UserError(f"There is no model at {name}: no such file or folder.")
    if not path.stat().is_directory:  # For a bucket, `is_dir` takes a broken connection for "no".
        return authors.read(path, ema=ema)
    if (path / exports.DESCRIPTION).exists():
        return exports.read(path, ema=ema)

    from sflm_jax.storage import checkpoints  # Orbax takes seconds to import.

    if (checkpoint := checkpoints.newest(path)) is None:
        raise UserError(f"{name} holds neither a checkpoint nor an export. Train there first.")
    return checkpoints.read_model(checkpoint, ema=ema)


def _download(url: str, ema: bool) -> epath.Path:
    """Fetches hf://OWNER/REPO/FILE.ckpt, or the export at hf://OWNER/REPO[/FOLDER]."""
    parts = url.removeprefix("hf://").strip("/").split("/")
    if len(parts) < 2:
        raise UserError(f"{url} names no repository. Write hf://OWNER/REPO/FILE.")
    repo, inside = "/".join(parts[:2]), "/".join(parts[2:])
    with hub.explained(url, "the path to a local copy"):
        if inside.endswith(".ckpt"):
            return epath.Path(hub.download(repo, inside))
        prefix = f"{inside}/" if inside else ""
        folder = epath.Path(hub.download(repo, prefix + exports.DESCRIPTION)).parent
        for name in exports.needed_files(folder, ema=ema):
            hub.download(repo, prefix + name)
        return folder


__all__ = ["ModelSpec", "StoredModel", "read_model"]
