"""Runs the rows of one of the paper's tables, and prints our figures beside the published ones.

Finished rows are skipped, and an unfinished one resumes. --config.KEY=VALUE applies to each
row that uses it.
"""

import argparse
import shlex
import sys
from collections.abc import Iterator, Sequence

from etils import epath

from sflm_jax.commands.trials import Experiment, Trial, Values, refuse_unused_by_all
from sflm_jax.errors import UserError
from sflm_jax.main import read_overrides, reporting_errors
from sflm_jax.runtime import paths
from sflm_jax.tasks.intervals import describe
from sflm_jax.tasks.tables import AS_PUBLISHED, TABLES, TARGET_ENTROPY, Table
from sflm_jax.tasks.text.perplexity import at_entropy


def sweep(table: Table, workdir: epath.Path, overrides: Values) -> Iterator[str]:
    experiment = Experiment(table.config, workdir)
    results = experiment.run(_trials(experiment, table, overrides))
    yield f"{'row':24}{'published':>10}   ours (95% interval)"
    for (name, row), metrics in zip(table.rows.items(), results, strict=True):
        yield f"{name:24}{row.published:>10}   {figure(metrics)}"


def commands(table: Table, workdir: str, overrides: Values) -> Iterator[str]:
    """What the sweep does, as commands for `sflm_jax.main`."""
    trials = _trials(Experiment(table.config, paths.resolve(workdir)), table, overrides)
    for (name, row), trial in zip(table.rows.items(), trials, strict=True):
        yield f"# {name}: published {row.published}"
        main = ["python", "-m", "sflm_jax.main", f"--workdir={workdir}/{row.run}"]
        used, named = trial.scoring.overrides, (row.sampling or {}) | overrides
        scoring = {key: x for key, x in named.items() if key in used}
        modes = {f"--config={table.config}": trial.training.overrides, "--mode=eval": scoring}
        for mode, values in modes.items():
            yield shlex.join([*main, mode, *(f"--config.{k}={x}" for k, x in values.items())])


def _trials(experiment: Experiment, table: Table, overrides: Values) -> list[Trial]:
    trials = [
        Trial(
            folder=experiment.folder / row.run,
            training=experiment.variant(row.training | overrides),
            scoring=experiment.variant(row.training | (row.sampling or {}) | overrides),
            result_file=experiment.folder / "results" / f"{name}.json",
        )
        for name, row in table.rows.items()
    ]
    refuse_unused_by_all(list(overrides), [trial.scoring.unused for trial in trials])
    return trials


def figure(metrics: Values) -> str:
    """Accuracy; or the frontier's perplexity at the target entropy, else at its nearest end."""
    if "accuracy" in metrics:
        left_out = metrics.get("left_out")
        without = f", without {left_out:,} that it was trained on" if left_out else ""
        return describe(metrics, "accuracy", 1, percent=True).replace("%", "") + without
    if (found := nearest_to_entropy(metrics, TARGET_ENTROPY)) is None:
        return "not measured"
    return f"{describe(found, 'generative_perplexity', 1)} at entropy {found['entropy']:.2f}"


def nearest_to_entropy(metrics: Values, target: float) -> Values | None:
    """The frontier's figures at its most steps, and at the entropy nearest to the target."""
    points = [p for p in metrics.get("frontier", [metrics]) if "generative_perplexity" in p]
    if not points:
        return None
    most = max(point.get("steps", 0) for point in points)
    points = [point for point in points if point.get("steps", 0) == most]
    entropies = [point["entropy"] for point in points]
    return at_entropy(points, min(max(target, min(entropies)), max(entropies)))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m sflm_jax.sweep", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("table", choices=list(TABLES))
    parser.add_argument("--row", action="append", help="only this row; may be repeated")
    parser.add_argument("--workdir", help="holds one run for each row (default: runs/TABLE-table)")
    parser.add_argument("--list", action="store_true", help="only print each row's commands")
    args, flags = parser.parse_known_args(argv)

    def run() -> None:
        table, overrides = TABLES[args.table], AS_PUBLISHED | read_overrides(flags)
        if unknown := set(args.row or ()) - table.rows.keys():
            raise UserError(f"There is no row {min(unknown)}. Choose from {', '.join(table.rows)}.")
        table = table._replace(rows={name: table.rows[name] for name in args.row or table.rows})
        workdir = args.workdir or f"runs/{args.table}-table"
        if args.list:
            print(*commands(table, workdir, overrides), sep="\n")
        else:
            print(*sweep(table, paths.resolve(workdir), overrides), sep="\n")

    return reporting_errors(run)


if __name__ == "__main__":
    sys.exit(main())
