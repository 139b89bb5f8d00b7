"""Times sflm-jax beside a PyTorch peer and the machine's matmul rate.

    python -m benchmarks.speed [SUITE ...] [--only TEXT] [--peer-python PYTHON]

Each figure comes from a process of its own. Sampling is timed for each network call.
"""

import argparse
import json
import statistics
import subprocess
import sys
from typing import Any

Case = dict[str, Any]

_SMALL = {"width": 256, "depth": 4, "heads": 4, "vocabulary": 50_258, "length": 128, "batch": 16}
_SMALL |= {"method": "sflm", "backbone": "dit", "work": "train", "steps": 4}
_SUDOKU = _SMALL | {
    "width": 512,
    "depth": 8,
    "heads": 8,
    "vocabulary": 12,
    "length": 180,
    "batch": 8,
}
_FULL = _SMALL | {"width": 768, "depth": 12, "heads": 12, "length": 1024, "batch": 1}
_ODD = _SMALL | {
    "width": 384,
    "depth": 3,
    "heads": 6,
    "vocabulary": 32_001,
    "length": 300,
    "batch": 5,
}
_VELOCITIES = ("exact", "top1", "topk", "stochastic")
_BASELINES = ("ar", "mdlm", "duo", "flm", "candi")

SUITES: dict[str, dict[str, Case]] = {
    "headline": {
        "train": _SMALL,
        "train, Sudoku 8x512": _SUDOKU,
        **{work: _SMALL | {"work": work} for work in _VELOCITIES},
    },
    "methods": {
        "S-arch train": _SMALL | {"backbone": "sarch"},
        "S-arch exact": _SMALL | {"backbone": "sarch", "work": "exact"},
        **{
            f"{m} {w}": _SMALL | {"method": m, "work": w}
            for w in ("train", "sample")
            for m in _BASELINES
        },
    },
    "shapes": {
        f"{name} {work}": case | {"work": work}
        for name, case in {
            "12x768, length 1,024,": _FULL,
            "batch 1": _SMALL | {"batch": 1},
            "200,000 tokens": _SMALL | {"vocabulary": 200_000, "batch": 4},
            "3x384, length 300,": _ODD,
        }.items()
        for work in ("train", "exact")
    },
    "vocabulary": {
        f"{name}, {size:,} tokens": _SMALL | change | {"vocabulary": size}
        for size in (12, 50_000, 200_000)
        for name, change in {
            "S-FLM": {},
            "one-hot FLM": {"method": "flm", "options": {"dense_noise": True}},
            "projected FLM": {"method": "flm"},
        }.items()
    },
    "accelerator": {
        "train": _FULL | {"batch": 32, "log_every": 5},
        **{
            work: _FULL | {"work": work, "batch": 8, "steps": 16}
            for work in ("exact", "top1", "stochastic")
        },
        "Sudoku": _SUDOKU | {"batch": 256, "log_every": 5},
    },
}


def flops(case: Case) -> float | None:
    """The FLOPs of the matrix products in an S-FLM train step or an average sampling call."""
    if case["method"] != "sflm":
        return None
    width, positions = case["width"], case["batch"] * case["length"]
    blocks = 2 * positions * case["depth"] * (12 * width**2 + 2 * case["length"] * width)
    head = 2 * positions * width * case["vocabulary"]
    if case["work"] == "train":
        return 3 * (blocks + head)
    return blocks + head * (3 - 2 / case["steps"] if case["work"] == "exact" else 1)


def measure(python: str, contender: str, case: Case, repeats: int) -> dict[str, Any]:
    command = [python, "-m", "benchmarks.measure", contender, json.dumps(case), str(repeats)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(
            f"{contender} failed with status {done.returncode}: {done.stderr[-400:]}",
            file=sys.stderr,
        )
        return {}
    return json.loads(done.stdout.splitlines()[-1])


def row(name: str, case: Case, results: dict[str, dict[str, Any]], rate: float) -> str:
    calls = 1 if case["work"] == "train" else case["steps"]
    calls = case["length"] - 1 if (case["method"], case["work"]) == ("ar", "sample") else calls
    medians = {who: statistics.median(r["seconds"]) / calls for who, r in results.items() if r}
    cells = []
    for who, result in results.items():
        if not result:
            cells.append("failed")
            continue
        spread = (max(result["seconds"]) - min(result["seconds"])) / 2 / calls / medians[who]
        cells.append(f"{medians[who]:.3g} s ±{spread:.0%}, {result['peak_bytes'] / 1e9:.1f} GB")
        if who != "ours" and "ours" in medians:
            cells[-1] += f": **{medians[who] / medians['ours']:.1f}x**"
    work = flops(case)
    share = f"{work / medians['ours'] / rate:.0%}" if work and "ours" in medians else "-"
    first = " / ".join(f"{r['first_call']:.0f}" if r else "-" for r in results.values())
    speed = (
        f"{case['batch'] * case['length'] / calls / medians['ours']:,.0f}"
        if "ours" in medians
        else "-"
    )
    return f"| {' | '.join([name, *cells, speed, share, first])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["headline"], help=", ".join(SUITES))
    parser.add_argument("--only", default="", help="just the rows whose name holds this text")
    parser.add_argument("--peers", nargs="*", default=["authors", "compiled"])
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter with PyTorch")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peak-tflops", type=float, help="give shares of this, not of a matmul")
    args = parser.parse_args()

    machine = measure(sys.executable, "matmul", {}, 10)
    print(f"{machine['device']}: {machine['rate'] / 1e9:,.0f} GFLOP/s in {machine['dtype']}\n")
    pythons = {"ours": sys.executable} | dict.fromkeys(args.peers, args.peer_python)
    rate = args.peak_tflops * 1e12 if args.peak_tflops else machine["rate"]
    share = "share of peak" if args.peak_tflops else "share of matmul rate"
    columns = ["work", *pythons, "our tokens/s", share, "first call, s"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for suite in args.suites:
        for name, case in SUITES[suite].items():
            if args.only in name:
                results = {
                    who: measure(python, who, case, args.repeats) for who, python in pythons.items()
                }
                print(row(name, case, results, rate), flush=True)


if __name__ == "__main__":
    main()
