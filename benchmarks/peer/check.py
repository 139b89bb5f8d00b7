"""Compares the peer with outputs of the authors' code: python -m benchmarks.peer.check."""

import argparse
import pathlib
import pickle
import sys
import types
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from benchmarks.peer.base import Draws, Method
from benchmarks.peer.work import METHODS

FILES = ["sflm_dit", "sflm_arch", "sflm_inverted", "ar", "mdlm", "duo", "flm", "flm_caps", "candi"]
TINY = {"width": 32, "depth": 2, "heads": 2, "vocabulary": 12, "length": 24, "batch": 4}
Comparison = tuple[str, Tensor, Tensor, float]  # What, ours, theirs, tolerance.


class _StandIns(pickle.Unpickler):
    """Reads tensors and plain containers; the config and tokenizer become empty objects."""

    def find_class(self, module: str, name: str) -> type:
        if module in ("torch", "torch._utils", "collections", "__builtin__"):
            return super().find_class(module, name)
        return type(name, (), {"__setstate__": lambda self, state: None})


def _load(path: pathlib.Path, lean: bool, ema: bool) -> Method:
    reader = types.SimpleNamespace(__name__="stand_ins", Unpickler=_StandIns)
    saved = torch.load(path, pickle_module=reader, weights_only=False)
    weights = {
        "table" if "_embed." in name else name.removeprefix("backbone."): value
        for name, value in saved["state_dict"].items()
        if name.startswith("backbone.") and "inv_freq" not in name
    }
    if ema:
        weights = dict(zip(weights, saved["ema"]["shadow_params"], strict=True))
    case = TINY | {"backbone": "sarch" if "sz" in weights else "dit"}
    method = METHODS[path.stem.split("_")[0]](case, lean, "cpu", time_width=16)
    method.net.eval().load_state_dict(weights)
    if path.stem == "flm_caps":
        method.net.attention.cap, method.cap = 50.0, 30.0
    return method


def _training(method: Method, expected: Draws) -> Iterator[Comparison]:
    batch = expected["tokens"], expected["loss_mask"].bool(), expected
    yield "logits", method.logits(*batch), expected["logits_raw"], 1e-4
    yield "loss", method.loss(*batch), expected["loss"], 1e-4


def _sampling(method: Method, expected: Draws) -> Iterator[Comparison]:
    start, prompt = expected["sample/start"], expected["sample/prompt"].shape[1]
    conds, sizes = expected["sample/base/conds"], expected["sample/base/step_sizes"]
    rows = torch.stack([conds[: len(sizes)], sizes], -1).to(method.wide)
    method.top_k = 3
    for work, name in {"exact": "exact", "top1": "top1", "topk": "top3"}.items():
        method.case["work"], z, table = work, start, method.start()[1]
        for row in rows:
            z, _ = method.step((z, table), row)
            z[:, :prompt] = start[:, :prompt]
        yield f"{name} latents", z, expected[f"sample/base/{name}/before_last"], 1e-5
        tokens = method.finish((z, table), conds[len(sizes), None])[:, prompt:]
        yield f"{name} tokens", tokens, expected[f"sample/base/{name}/tokens"][:, prompt:], 0


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    beside = pathlib.Path(__file__).resolve().parents[3] / "shared" / "reference"
    parser.add_argument("--reference", type=pathlib.Path, default=beside)
    parser.add_argument("--compile", action="store_true", help="run torch.compile too; slow")
    args = parser.parse_args()
    if not args.reference.is_dir():
        parser.error(f"there is no folder {args.reference}; name one with --reference")
    failures = 0
    for name in FILES:
        with np.load(args.reference / f"{name}.npz") as arrays:
            expected = {key: torch.tensor(value) for key, value in arrays.items()}
        for form, lean in {"authors": False, "compiled": True}.items():
            torch.compiler.reset()
            for compare in [_training, _sampling] if "sflm" in name else [_training]:
                method = _load(args.reference / f"{name}.ckpt", lean, compare is _sampling)
                if args.compile:
                    method.loss = method.prepare(method.loss)
                    method.step = method.prepare(method.step)
                for what, ours, theirs, tolerance in compare(method, expected):
                    error = ((ours - theirs).abs() / theirs.abs().clamp_min(1)).max().item()
                    verdict = "ok" if error <= tolerance else "FAILED"
                    failures += verdict != "ok"
                    print(f"{name:14}{form:10}{what:15}{error:8.1e}  {verdict}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
