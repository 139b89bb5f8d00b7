"""Trains and evaluates every combination of some settings, and writes tables and curves.

    python -m sflm_jax.compare --config=quickstart --vary recipe paper best --seeds=3

Finished runs are skipped, and an unfinished one resumes. --config.KEY=VALUE applies to each
variant that uses it.
"""

import argparse
import itertools
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Literal

from sflm_jax.commands.comparison import Comparison, Row
from sflm_jax.commands.config import Config
from sflm_jax.commands.grid import Grid, Planned, plan
from sflm_jax.commands.jobs import Job, Overrides
from sflm_jax.commands.output import say
from sflm_jax.commands.trials import Experiment
from sflm_jax.errors import UserError
from sflm_jax.main import read_overrides, reporting_errors
from sflm_jax.options import parsing
from sflm_jax.runtime import paths

Equal = Literal["steps", "flops"]


def compare(
    config: Config,
    vary: Grid | Sequence[Grid],
    workdir: paths.PathLike | None = None,
    overrides: Overrides | None = None,
    *,
    seeds: int = 1,
    equal: Equal = "steps",
) -> Comparison:
    """Runs a grid such as {"recipe": ["paper", "best"]}, or each grid of a list.

    With `equal="flops"`, each variant trains for as many FLOPs as the config itself would.
    """
    experiment, planned = _plan(config, vary, workdir, overrides, seeds, equal)
    results = iter(experiment.run([x for row in planned for x in row.trials], keep_going=True))
    comparison = Comparison([Row(*row, list(itertools.islice(results, seeds))) for row in planned])
    comparison.save(experiment.folder)
    say(f"\n{comparison.markdown()}\nThe tables and curves are in {experiment.folder}")
    return comparison


def _plan(
    config: Config,
    vary: Grid | Sequence[Grid],
    workdir: paths.PathLike | None,
    overrides: Overrides | None,
    seeds: int,
    equal: Equal,
) -> tuple[Experiment, list[Planned]]:
    job = Job(config=config, workdir=workdir, overrides=overrides or {})
    folder = job.folder.with_name(f"{job.folder.name}-compare") if workdir is None else job.folder
    grids = [parsing.flatten(grid) for grid in ([vary] if isinstance(vary, Mapping) else vary)]
    equal_flops = parsing.convert(Equal, equal, "equal") == "flops"
    experiment = Experiment(config, folder)
    return experiment, plan(experiment, grids, job.flags, seeds, equal_flops)


def _split_vary(words: Sequence[str]) -> tuple[list[list[str]], list[str]]:
    """The words after each --vary, and the rest. Argparse would take "->" or "-1e-3" for a flag."""
    varied: list[list[str]] = []
    into = rest = list[str]()
    for word in words:
        if word == "--vary":
            varied.append(into := [])
            continue
        if re.match("--[a-z]|-h$", word):
            into = rest
        into.append(word)
    return varied, rest


def _read_grid(lists: Sequence[Sequence[str]]) -> Grid:
    grid = {}
    for key, *values in (words or [""] for words in lists):
        if "=" in key or not values:
            raise UserError(
                "Give a key and its values with spaces, as in --vary recipe paper best."
            )
        if key in grid:
            raise UserError(f"{key} is varied twice. Give all its values after one --vary.")
        grid[key] = [parsing.Flag(value) for value in values]
    return grid


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m sflm_jax.compare",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--config", required=True, help="a config file, or the name of one that ships")
    add("--vary", nargs="+", action="append", metavar=("KEY", "VALUE"), help="may be repeated")
    add("--seeds", type=int, default=1, help="how many seeds, counted from the config's `seed`")
    add("--equal", choices=["steps", "flops"], default="steps", help="what all variants get")
    add("--workdir", help="holds the runs, tables and curves (default: runs/CONFIG-compare)")
    add("--list", action="store_true", help="only print each variant's steps and folders")
    varied, words = _split_vary(sys.argv[1:] if argv is None else argv)
    args, flags = parser.parse_known_args(words)

    def run() -> None:
        grid, overrides = _read_grid([*varied, *(args.vary or [])]), read_overrides(flags)
        given = (args.config, grid, args.workdir, overrides)
        if args.list:
            for values, trials in _plan(*given, args.seeds, args.equal)[1]:
                steps = f"{trials[0].scoring.settings.train.steps:,} steps in"
                print(*(f"{k}={x}" for k, x in values.items()), steps, *(x.folder for x in trials))
        elif any(row.failed for row in compare(*given, seeds=args.seeds, equal=args.equal).rows):
            raise UserError("Some runs failed, as reported above. The same command retries them.")

    return reporting_errors(run)


if __name__ == "__main__":
    sys.exit(main())
