"""The comparisons of docs/text.md: bits a byte at equal training FLOPs.

python -m benchmarks.text_study train.jsonl test.jsonl --seeds=3
"""

import argparse
import json
from typing import Any

import numpy as np
from etils import epath

from sflm_jax.compare import compare
from sflm_jax.inputs.sources import read_records
from sflm_jax.inputs.tokenizer import load_tokenizer
from sflm_jax.runtime import paths

# The budget is what the best recipe spends in these steps: 3e12 FLOPs on bytes.
STEPS = 288
SMALL = {
    "data.length": 64,
    "data.prompt_rate": 0.0,
    "model.depth": 3,
    "optimizer.warmup_steps": 30,
    "optimizer.decay_share": 0.6,
    "optimizer.ema_decay": 0.95,
    "train.checkpoint_every": 10_000,
    "eval.every": None,
    "eval.examples": 512,
}
_BEST = {"recipe": ["best"], "optimizer.learning_rate": [1.2e-2]}
_PAPER = {"recipe": ["paper"], "optimizer.learning_rate": [3e-3]}
_BOUND = {"eval.draws": [12]}
_FLOW = _BOUND | {"method.sflm.adapt_after": [100]}
GRIDS: dict[str, dict[str, list[Any]]] = {
    "paper": _PAPER | _FLOW | {"method.name": ["sflm", "mdlm"]},
    "blocks": _BEST | _FLOW | {"method.name": ["sflm", "mdlm"]},
    "whole": _BEST | _FLOW | {"method.name": ["sflm"], "model.block": [None]},
    "whole-mdlm": _BEST | _BOUND | {"method.name": ["mdlm"], "model.block": [None]},
    "ar": _BEST | {"method.name": ["ar"]},
    "others": _PAPER | _BOUND | {"method.name": ["ar", "duo", "flm"]},
}


def small_tokenizer(corpus: str, size: int, path: epath.Path) -> str:
    """GPT-2's merges that the corpus uses most, so that the head does not take all the compute."""
    gpt2 = load_tokenizer("openai-community/gpt2")
    saved = json.loads(gpt2.json)
    ids, merges = saved["model"]["vocab"], saved["model"]["merges"]
    texts = [text for (text,) in read_records(corpus, ["text"])]
    uses = np.bincount(np.concatenate(gpt2.encode_batch(texts)), minlength=gpt2.size)
    for left, right in map(str.split, reversed(merges)):  # A token needs its parts.
        np.add.at(uses, [ids[left], ids[right]], uses[ids[left + right]])
    chosen = np.argsort(-uses[256 : 256 + len(merges)], kind="stable")[: size - 258]
    merges = [merges[index] for index in sorted(chosen)]
    pieces = [*sorted(ids, key=ids.get)[:256], *(merge.replace(" ", "") for merge in merges)]
    saved["model"] |= {"vocab": {piece: id_ for id_, piece in enumerate(pieces)}, "merges": merges}
    paths.write_atomically(path, json.dumps(saved | {"added_tokens": []}))
    return str(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--rows", nargs="+", choices=GRIDS, default=list(GRIDS))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--budget", type=float, default=1, help=f"in units of {STEPS} steps")
    parser.add_argument("--subwords", type=int, help="this many of GPT-2's tokens, not bytes")
    parser.add_argument("--workdir", default="runs/text-study")
    flags = parser.parse_args()
    data = {"data.path": flags.train, "data.validation_path": flags.test}
    if flags.subwords:
        path = paths.resolve(flags.workdir) / "tokenizer.json"
        data["data.tokenizer"] = small_tokenizer(flags.train, flags.subwords, path)
    fixed = SMALL | data | {"train.steps": round(STEPS * flags.budget)}
    grids = [GRIDS[name] for name in flags.rows]
    compare("text", grids, flags.workdir, fixed, seeds=flags.seeds, equal="flops")


if __name__ == "__main__":
    main()
