"""The samples of text models, judged at the data's entropy, against their passes and seconds.

python -m benchmarks.text_quality --run flow runs/a 1 3 8 --run AR runs/b
"""

import argparse
import time
from typing import Any

import sflm_jax
from sflm_jax.plots.figure import Picture
from sflm_jax.runtime import paths

_MATCHED = "generative_perplexity_at_data_entropy"


def measure(path: str, steps: int | None, flags: argparse.Namespace) -> dict[str, Any]:
    """The figures at the data's entropy, and the cost of one batch of the samples."""
    lm = sflm_jax.load(path)
    options = {"steps": steps, "guidance": flags.guidance} if steps else {}
    judging = {"eval.judge": flags.judge, "eval.samples": flags.samples, "eval.entropy_search": 3}
    sampling = {f"sample.{key}": value for key, value in options.items()}
    metrics = sflm_jax.evaluate(path, judging | sampling | {"eval.validation": False})
    lm.generate([""] * flags.samples, **options)  # Compiles.
    start = time.perf_counter()
    out = lm.generate([""] * flags.samples, **options)
    cost = {"seconds": time.perf_counter() - start, "passes": out.passes.mean() / lm.codec.length}
    return metrics | cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", nargs="+", action="append", help="a name, a folder, and steps")
    parser.add_argument("--judge", default="distilbert/distilgpt2")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--guidance", type=float)
    parser.add_argument("--plot", default="text-quality.png")
    flags = parser.parse_args()
    figure, lines = Picture(9, 3.6), []
    panels = dict(zip(("passes", "seconds"), figure.subplots(1, 2, sharey=True), strict=True))
    for name, path, *counts in flags.run:
        points = [measure(path, steps, flags) for steps in list(map(int, counts)) or [None]]
        for point in points:
            shown = [key for key in point if key in panels or key.endswith("_at_data_entropy")]
            lines.append(f"{name}: " + ", ".join(f"{key} {point[key]:.4g}" for key in shown))
        points = [point for point in points if _MATCHED in point]
        for cost, axes in panels.items():
            axes.loglog(*([x[key] for x in points] for key in (cost, _MATCHED)), "o-", label=name)
    panels["passes"].set(xlabel="Passes a token", ylabel="Generative perplexity")
    panels["seconds"].set(xlabel=f"Seconds for {flags.samples} samples")
    figure.legend(
        *panels["passes"].get_legend_handles_labels(), loc="outside upper center", ncols=5
    )
    paths.write_atomically(paths.resolve(flags.plot), figure.png())
    print("\n".join(lines))


if __name__ == "__main__":
    main()
