"""Exports: a folder of safetensors and JSON that needs nothing else to sample."""

import json
import re

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import xxhash
from etils import epath

from sflm_jax.errors import UserError
from sflm_jax.options import parsing
from sflm_jax.runtime import paths
from sflm_jax.storage.checksums import is_intact, signed
from sflm_jax.storage.spec import ModelSpec, StoredModel, check_version
from sflm_jax.tasks.provenance import Provenance

DESCRIPTION = "sflm_jax.json"
_TOKENIZER, _SCHEDULE, _SEEN = "tokenizer.json", "schedule.json", "seen.safetensors"

_CARD = """\
---
library_name: sflm-jax
tags: [jax, {spec.method_name}]
---

# {spec.method_name} language model

| | |
|---|---|
| method | {spec.method_name} |
| backbone | {spec.backbone.name}: {model.depth} blocks, width {model.width}, {model.heads} heads |
| parameters | {parameters:,} |
| task | {spec.codec.task}, {spec.codec.length} positions, {spec.codec.vocabulary.size:,} tokens |
| training steps | {step:,} |
| training data | {data} |

```python
import sflm_jax

lm = sflm_jax.load("path/to/this/folder")
print({spec.codec.example_call})
```

`ema.safetensors` holds the averaged weights, which `load` uses. `raw.safetensors` is read only
with `ema=False`.
"""


def write(folder: epath.Path, ema: StoredModel, raw: StoredModel) -> None:
    """Never overwrites other files. The description comes last, and marks a complete export."""
    files = _files(ema, raw)

    def is_ours(path: epath.Path) -> bool:
        same = path.name in files and path.read_bytes() == files[path.name]
        return same or path.name.startswith(".")

    if folder.exists() and not (folder.is_dir() and all(map(is_ours, folder.iterdir()))):
        raise UserError(f"{folder} holds other files. Choose a new or empty folder as --output.")
    for name in sorted(files, key=lambda name: name == DESCRIPTION):
        paths.write_atomically(folder / name, files[name])


def needed_files(folder: epath.Path, *, ema: bool) -> list[str]:
    """The other files that `read` opens. The description must be in the folder already."""
    saved = json.loads((folder / DESCRIPTION).read_bytes())
    has = {_TOKENIZER: "tokenizer" in saved["codec"], _SEEN: _SEEN in saved.get("checksums", {})}
    return [_SCHEDULE, _weights_file(ema), *filter(has.get, has)]


def read(folder: epath.Path, *, ema: bool) -> StoredModel:
    def content(name: str) -> bytes:
        found = (folder / name).read_bytes()
        if checksums is not None and _checksum(name, found) != checksums[name]:
            raise _damaged(folder, f"{name} does not match its checksum")
        return found

    try:
        saved = json.loads((folder / DESCRIPTION).read_bytes())
        checksums, intact = saved.get("checksums"), is_intact(saved)
        check_version(saved["format_version"])
        if "tokenizer" in saved["codec"]:
            saved["codec"]["tokenizer"] = content(_TOKENIZER).decode()
        table = json.loads(content(_SCHEDULE))["learned_alpha"]
        arrays = safetensors.numpy.load(content(_weights_file(ema)))
        has_hashes = _SEEN in (checksums or {})
        stored = StoredModel(
            spec=ModelSpec.from_dict(saved),
            params=parsing.unflatten(arrays),
            schedule_table=None if table is None else jnp.array(table),
            weights="ema" if ema else "raw",
            step=saved["step"],
            settings=parsing.flatten(saved["sample"], "sample."),
            provenance=Provenance.from_bytes(content(_SEEN)) if has_hashes else Provenance(),
        )
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        if paths.is_remote(folder) and isinstance(error, OSError):
            raise
        raise _damaged(folder, repr(error)) from error
    if not intact:  # Checked last, since the error for a mismatched setting is more useful.
        raise _damaged(folder, f"{DESCRIPTION} does not match its checksum")
    return stored


def _weights_file(ema: bool) -> str:
    return "ema.safetensors" if ema else "raw.safetensors"


def _damaged(folder: epath.Path, reason: str) -> UserError:
    return UserError(f"The export {folder} is damaged or incomplete: {reason}. Get a new copy.")


def _checksum(name: str, content: bytes) -> str:
    # Git may rewrite the line ends of a text file.
    return xxhash.xxh3_64_hexdigest(content.replace(b"\r", b"") if ".json" in name else content)


def _files(ema: StoredModel, raw: StoredModel) -> dict[str, bytes]:
    spec, files = ema.spec, {}
    for stored in (ema, raw):
        flat = parsing.flatten(stored.params)
        arrays = {name: np.asarray(array, order="C") for name, array in flat.items()}
        files[f"{stored.weights}.safetensors"] = safetensors.numpy.save(arrays)

    sample = parsing.unflatten(ema.settings).get("sample", {})
    saved = {**spec.to_dict(), "step": ema.step, "sample": sample}
    if "tokenizer" in saved["codec"]:
        files[_TOKENIZER] = saved["codec"]["tokenizer"].encode()
        saved["codec"]["tokenizer"] = _TOKENIZER
    table = None if ema.schedule_table is None else np.asarray(ema.schedule_table).tolist()
    files[_SCHEDULE] = json.dumps({"learned_alpha": table}).encode()
    if ema.provenance.seen or ema.provenance.unsplit:
        files[_SEEN] = ema.provenance.to_bytes()
    saved["checksums"] = {name: _checksum(name, content) for name, content in files.items()}
    files[DESCRIPTION] = json.dumps(signed(saved), indent=2).encode()
    files["README.md"] = _CARD.format(
        spec=spec,
        model=spec.model,
        step=ema.step,
        data=re.sub(r"([^\w\s])", r"\\\1", ema.provenance.name or "not recorded"),  # No markup.
        parameters=spec.size(),
    ).encode()
    return files
