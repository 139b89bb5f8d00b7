"""Exports: a folder of safetensors and JSON that needs nothing else to sample."""

import json

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath
from flax import traverse_util

from sflm_jax import paths
from sflm_jax.errors import UserError
from sflm_jax.storage.spec import ModelSpec, StoredModel

DESCRIPTION = "sflm_jax.json"
_TOKENIZER, _SCHEDULE = "tokenizer.json", "schedule.json"
FILES = (DESCRIPTION, _TOKENIZER, _SCHEDULE, "ema.safetensors", "raw.safetensors")

_CARD = """\
---
library_name: sflm-jax
tags: [jax, {spec.method_name}]
---

# {spec.method_name} language model

| | |
|---|---|
| method | {spec.method_name} |
| backbone | {model.backbone}: {model.depth} blocks, width {model.width}, {model.heads} heads |
| parameters | {parameters:,} |
| task | {spec.codec.task}, {spec.codec.length} positions, {spec.codec.vocabulary.size:,} tokens |
| training steps | {step:,} |

```python
import sflm_jax

lm = sflm_jax.load("path/to/this/folder")
print({call})
```

`ema.safetensors` holds the averaged weights, which `load` uses. `raw.safetensors` is read only
with `ema=False`.
"""


def write(folder: epath.Path, ema: StoredModel, raw: StoredModel) -> None:
    """Never takes the place of other files. The folder is an export once its description is in."""
    files = _files(ema, raw)

    def is_ours(path: epath.Path) -> bool:
        same = path.name in files and path.read_bytes() == files[path.name]
        return same or path.name.startswith(".")

    if folder.exists() and not (folder.is_dir() and all(map(is_ours, folder.iterdir()))):
        raise UserError(f"{folder} holds other files. Remove it, or choose another --output.")
    for name in sorted(files, key=lambda name: name == DESCRIPTION):
        paths.write_atomically(folder / name, files[name])


def read(folder: epath.Path, *, ema: bool) -> StoredModel:
    try:
        saved = json.loads((folder / DESCRIPTION).read_bytes())
        if "tokenizer" in saved["codec"]:
            saved["codec"]["tokenizer"] = (folder / _TOKENIZER).read_bytes().decode()
        spec, step, sample = ModelSpec.from_dict(saved), saved["step"], saved["sample"]
        learned = json.loads((folder / _SCHEDULE).read_bytes())["learned_alpha"]
        weights = folder / f"{'ema' if ema else 'raw'}.safetensors"
        arrays = safetensors.numpy.load(weights.read_bytes())
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"The export {folder} is damaged or incomplete: {error!r}.") from error
    return StoredModel(
        spec=spec,
        params=traverse_util.unflatten_dict(arrays, "."),
        learned=None if learned is None else jnp.array(learned),
        weights="ema" if ema else "raw",
        step=step,
        settings={"sample": sample},
    )


def _files(ema: StoredModel, raw: StoredModel) -> dict[str, bytes]:
    spec, files = ema.spec, {}
    for stored in (ema, raw):
        flat = traverse_util.flatten_dict(stored.params, sep=".")
        arrays = {name: np.ascontiguousarray(array) for name, array in flat.items()}
        files[f"{stored.weights}.safetensors"] = safetensors.numpy.save(arrays)

    saved = {**spec.to_dict(), "step": ema.step, "sample": ema.settings.get("sample", {})}
    if "tokenizer" in saved["codec"]:
        files[_TOKENIZER] = saved["codec"]["tokenizer"].encode()
        saved["codec"]["tokenizer"] = _TOKENIZER
    files[DESCRIPTION] = json.dumps(saved, indent=2).encode()
    learned = None if ema.learned is None else np.asarray(ema.learned).tolist()
    files[_SCHEDULE] = json.dumps({"learned_alpha": learned}).encode()
    files["README.md"] = _CARD.format(
        spec=spec,
        model=spec.model,
        step=ema.step,
        parameters=spec.network.size(),
        call="lm.solve([puzzle])" if spec.codec.task == "sudoku" else 'lm.generate(["The"]).text',
    ).encode()
    return files
