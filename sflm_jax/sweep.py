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
from sflm_jax.tasks.tables import AS_PUBLISHED, TABLES, Table, figure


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
