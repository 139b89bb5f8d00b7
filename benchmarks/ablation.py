"""Which options help: every row trained on the same FLOPs, at a size that one CPU core can train.

    python -m benchmarks.ablation sudoku

Finished rows are kept and an unfinished one resumes. It prints a table and draws quality against
training compute and against passes. --config.KEY=VALUE applies to each row that uses it.
"""

import argparse
import statistics
import sys
from typing import NamedTuple

import numpy as np

from benchmarks.ablation_rows import STUDIES, Row, Study
from sflm_jax import UserError
from sflm_jax.commands.trials import Experiment, Trial, refuse_unused_by_all
from sflm_jax.inputs.shards import digest
from sflm_jax.main import read_overrides, reporting_errors
from sflm_jax.plots.figure import Picture
from sflm_jax.runtime import paths
from sflm_jax.training.logs import read_metrics

# A run ends with an evaluation, which each row replaces with its own.
_BRIEF_EVALUATION = {"eval.examples": 1, "eval.validation": False, "sample.steps": 1}
_BRIEF_EVALUATION |= {"train.report": False}
_VALIDATION = {"data.seed": 1_000_000, "sample.seed": 1_000_000}
_ENDS = ("", "_low", "_high")  # The suffixes of a metric and of its interval's ends.


class Outcome(NamedTuple):
    score: float  # Percent solved.
    low: float
    high: float
    passes: float
    flops: float
    seconds: float


def trial(experiment: Experiment, study: Study, row: Row, seed: int, flags: dict) -> Trial:
    own, paper = (study.base | study.runs[name] | flags for name in (row.run, "paper"))
    steps = experiment.variant(own).steps_for_cost_of(experiment.variant(paper), row.compute)
    training = own | _BRIEF_EVALUATION | {"seed": seed, "train.steps": steps}
    scoring = training | study.evaluation | row.sampler | {"sample.steps": row.passes} | flags
    scoring |= {"train.steps": steps}
    run = experiment.folder / f"{row.run}-{steps}steps-seed{seed}"
    result_file = run / "results" / f"{digest(row.sampler)[:8]}-{row.passes}.json"
    return Trial(run, experiment.variant(training), experiment.variant(scoring), result_file)


def outcome(trial: Trial, metrics: dict) -> Outcome:
    settings, cost = trial.scoring.settings, trial.scoring.cost()
    speed = statistics.median(line["tokens_per_second"] for line in read_metrics(trial.folder))
    spent = metrics.get("passes", settings.sample.steps), cost["flops"], cost["tokens"] / speed
    return Outcome(*(100 * metrics[f"accuracy{end}"] for end in _ENDS), *spent)


def table(results: list[tuple[Row, list[Outcome]]]) -> str:
    lines = [
        "| Row | Compute | Passes | Score | By seed, or 95% interval | Training, s |",
        "|---" * 6 + "|",
    ]
    for row, outcomes in results:
        scores = [outcome.score for outcome in outcomes]
        score = f"{np.mean(scores):.1f}"
        interval = f"{outcomes[0].low:.1f} to {outcomes[0].high:.1f}"
        cells = [
            row.name,
            f"{row.compute:g}",
            f"{np.mean([outcome.passes for outcome in outcomes]):.3g} of {row.passes}",
            score,
            ", ".join(f"{value:.1f}" for value in scores) if len(scores) > 1 else interval,
            f"{np.mean([outcome.seconds for outcome in outcomes]):.0f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(study: Study, results: list[tuple[Row, list[Outcome]]]) -> Picture:
    """A line for each name that has several rows."""
    figure = Picture(9, 3.6)
    by_compute, by_passes = figure.subplots(1, 2, sharey=True)
    names = [row.name for row, _ in results]
    for number, name in enumerate(n for n in dict.fromkeys(names) if names.count(n) > 1):
        rows = [(row, outcomes) for row, outcomes in results if row.name == name]
        panels = {
            by_compute: [(o[0].flops / 1e12, o) for row, o in rows if row.passes == Row.PASSES],
            by_passes: [(row.passes, o) for row, o in rows if row.compute == 1],
        }
        for axes, points in panels.items():
            points = sorted((x, [outcome.score for outcome in seeds]) for x, seeds in points)
            means = [np.mean(scores) for _, scores in points]
            axes.plot([x for x, _ in points], means, color=f"C{number}", label=name)
            for x, scores in points:
                axes.plot([x] * len(scores), scores, ".", color=f"C{number}")
    by_compute.set(xlabel=f"Training TFLOP ({Row.PASSES} passes)", ylabel=study.score)
    by_passes.set(xlabel="Passes allowed (full training)")
    for axes in (by_compute, by_passes):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.2)
    figure.legend(*by_passes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("study", choices=list(STUDIES))
    parser.add_argument("--only", default="", help="just the rows whose name holds this text")
    parser.add_argument("--validation", action="store_true", help="other seeds, to choose settings")
    parser.add_argument("--workdir", default="runs/ablation")
    args, extra = parser.parse_known_args(argv)

    def run() -> None:
        study, flags = STUDIES[args.study], read_overrides(extra)
        if "seed" in flags:
            raise UserError("Each row has its own seeds. For others, pass --validation.")
        folder = paths.resolve(args.workdir) / (args.study + "-validation" * args.validation)
        if not (rows := [row for row in study.rows if args.only in row.name]):
            raise UserError(f"No row's name holds {args.only!r}.")
        named, flags = list(flags), (_VALIDATION if args.validation else {}) | flags
        experiment = Experiment(study.config, folder)
        trials = [
            trial(experiment, study, row, 1 + n, flags) for row in rows for n in range(row.seeds)
        ]
        refuse_unused_by_all(named, [x.scoring.unused for x in trials])
        found = zip(trials, experiment.run(trials), strict=True)
        results = [(row, [outcome(*next(found)) for _ in range(row.seeds)]) for row in rows]
        print(f"\n{study.score}\n\n{table(results)}")
        if not args.only:
            paths.write_atomically(folder / "table.md", table(results) + "\n")
            paths.write_atomically(folder / "curves.png", plot(study, results).png())
            print(f"\nSaved with curves.png in {folder}")

    return reporting_errors(run)


if __name__ == "__main__":
    sys.exit(main())
