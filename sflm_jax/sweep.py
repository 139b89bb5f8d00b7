"""Runs the rows of one of the paper's tables, and prints our figures beside the published ones.

Finished rows are skipped, and an unfinished one resumes. --config.KEY=VALUE applies to each
row that uses it.
"""

import argparse
import json
import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

import sflm_jax
from sflm_jax.errors import UserError
from sflm_jax.inputs.shards import digest
from sflm_jax.main import read_overrides, reporting_errors
from sflm_jax.options.parts import refuse_unused
from sflm_jax.runtime import paths
from sflm_jax.tasks.tables import AS_PUBLISHED, TABLES, TARGET_ENTROPY, Row, Table

_ENDS = ("", "_low", "_high")


def sweep(table: Table, workdir: epath.Path, overrides: dict[str, Any]) -> str:
    lines = [f"{'row':24}{'published':>10}   ours (95% interval)"]
    for (name, row), own in zip(table.rows.items(), for_each_row(table, overrides), strict=True):
        training, sampling = row.training | own, (row.sampling or {}) | own
        result = workdir / "results" / f"{name}.json"
        metrics = run_row(table.config, workdir / row.run, training, sampling, result)
        lines.append(f"{name:24}{row.published:>10}   {figure(metrics)}")
    return "\n".join(lines)


def for_each_row(table: Table, overrides: dict[str, Any]) -> list[dict[str, Any]]:
    """The overrides that each row uses. One that no row uses is refused."""
    from sflm_jax.commands import config, unused

    values = config.read_config(table.config).all
    layers = [(row.training, row.sampling or {}) for row in table.rows.values()]
    idle = [unused.by_parts(config.merge(values, *row, overrides), ()) for row in layers]
    refuse_unused(set(overrides).intersection(*idle), idle[0])
    return [{key: x for key, x in overrides.items() if key not in keys} for keys in idle]


def run_row(
    name: str, run: epath.Path, training: dict[str, Any], sampling: dict[str, Any], kept: epath.Path
) -> dict[str, Any]:
    """Trains and evaluates a config, unless `kept` holds the metrics of these very inputs."""
    from sflm_jax.commands import config, jobs
    from sflm_jax.inputs.sources import find_sources
    from sflm_jax.training.logs import read_metrics

    settings = config.resolve(config.read_config(name).all, training, sampling)
    values = settings.to_dict()
    named = filter(None, [settings.task.files, settings.task.problem_file])
    files = [source.identity for path in named for source in find_sources(path, [run.parent])]

    def inputs() -> str:
        # The log stands for the weights, whose checkpoints may have been cleared away.
        return digest([values, files, read_metrics(run)])

    result = json.loads(kept.read_bytes()) if kept.exists() else {}
    if result.get("inputs") != inputs():
        from sflm_jax.commands import train  # It imports Orbax, which takes seconds.
        from sflm_jax.storage import checkpoints

        if result and run.exists() and not checkpoints.newest(run):
            raise UserError(
                f"{kept} may be of other settings or files, and {run} has no checkpoint to "
                "evaluate. To train it again, move that folder away or use another --workdir."
            )
        if (
            fitted := train.fit(jobs.Job(config=name, workdir=run, overrides=training))
        ).had_steps_left:
            train.conclude(fitted)
        del fitted  # Evaluation needs the device's memory.
        # The config supplies `sample` and `eval`, since another command may have changed the run's.
        metrics = sflm_jax.evaluate(run, training | sampling, config=name)
        result = {"metrics": metrics, "settings": values, "inputs": inputs()}
        paths.write_atomically(kept, json.dumps(result, indent=1))
    return result["metrics"]


def figure(metrics: dict[str, Any]) -> str:
    """Accuracy; or the frontier's perplexity at the target entropy, else at its nearest end."""
    from sflm_jax.tasks.intervals import describe

    if "accuracy" in metrics:
        left_out = metrics.get("left_out")
        without = f", without {left_out:,} that it was trained on" if left_out else ""
        return describe(metrics, "accuracy", 1, percent=True).replace("%", "") + without
    if (found := at_entropy(metrics, TARGET_ENTROPY)) is None:
        return "not measured"
    *figures, entropy = found
    return f"{describe(dict(zip(_ENDS, figures, strict=True)), '', 1)} at entropy {entropy:.2f}"


def percent_solved(metrics: dict[str, Any]) -> list[float]:
    """Accuracy and its interval."""
    return [100 * metrics[f"accuracy{end}"] for end in _ENDS]


def at_entropy(metrics: dict[str, Any], target: float) -> tuple[float, ...] | None:
    """Perplexity, its interval, and the entropy nearest to the target that the frontier has."""
    points = [p for p in metrics.get("frontier", [metrics]) if "generative_perplexity" in p]
    if not points:
        return None
    points.sort(key=lambda point: point["entropy"])
    entropies = [point["entropy"] for point in points]
    entropy = np.clip(target, entropies[0], entropies[-1])
    logs = (np.log([p.get(f"generative_perplexity{end}", np.nan) for p in points]) for end in _ENDS)
    return *(float(np.exp(np.interp(entropy, entropies, log))) for log in logs), float(entropy)


def commands(config: str, row: Row, workdir: str, overrides: dict[str, Any]) -> Iterator[str]:
    """What the sweep does for a row, as commands for `sflm_jax.main`."""
    main = ["python", "-m", "sflm_jax.main", f"--workdir={workdir}/{row.run}"]
    for mode, values in ((f"--config={config}", row.training), ("--mode=eval", row.sampling or {})):
        yield shlex.join(
            [*main, mode, *(f"--config.{k}={v}" for k, v in (values | overrides).items())]
        )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m sflm_jax.sweep", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("table", choices=list(TABLES))
    parser.add_argument("--row", action="append", help="only this row; may be repeated")
    parser.add_argument("--workdir", help="holds one run for each row (default: runs/TABLE-table)")
    parser.add_argument(
        "--list", action="store_true", help="print each row's commands, run nothing"
    )
    args, flags = parser.parse_known_args(argv)

    def run() -> None:
        table, overrides = TABLES[args.table], AS_PUBLISHED | read_overrides(flags)
        if unknown := set(args.row or ()) - table.rows.keys():
            raise UserError(f"There is no row {min(unknown)}. Choose from {', '.join(table.rows)}.")
        table = table._replace(rows={name: table.rows[name] for name in args.row or table.rows})
        workdir = args.workdir or f"runs/{args.table}-table"
        if not args.list:
            print(sweep(table, paths.resolve(workdir), overrides))
            return
        for (name, row), own in zip(
            table.rows.items(), for_each_row(table, overrides), strict=True
        ):
            print(
                f"# {name}: published {row.published}",
                *commands(table.config, row, workdir, own),
                sep="\n",
            )

    return reporting_errors(run)


if __name__ == "__main__":
    sys.exit(main())
