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
from sflm_jax.commands import config, jobs, unused
from sflm_jax.errors import UserError
from sflm_jax.inputs.shards import digest
from sflm_jax.inputs.sources import find_sources
from sflm_jax.main import read_overrides, reporting_errors
from sflm_jax.options.parts import Unused, refuse_unused
from sflm_jax.runtime import paths
from sflm_jax.tasks.intervals import describe
from sflm_jax.tasks.tables import AS_PUBLISHED, TABLES, TARGET_ENTROPY, Table
from sflm_jax.training.logs import read_metrics
from sflm_jax.training.settings import Settings

Values = dict[str, Any]
_ENDS = ("", "_low", "_high")  # The suffixes of a metric and of its interval's ends.


def sweep(table: Table, workdir: epath.Path, overrides: Values) -> Iterator[str]:
    yield f"{'row':24}{'published':>10}   ours (95% interval)"
    for name, row in table.rows.items():
        training, sampling = row.training | overrides, (row.sampling or {}) | overrides
        result = workdir / "results" / f"{name}.json"
        metrics = run_row(table.config, workdir / row.run, training, sampling, result)
        yield f"{name:24}{row.published:>10}   {figure(metrics)}"


def commands(table: Table, workdir: str, overrides: Values) -> Iterator[str]:
    """What the sweep does, as commands for `sflm_jax.main`."""
    for name, row in table.rows.items():
        yield f"# {name}: published {row.published}"
        main = ["python", "-m", "sflm_jax.main", f"--workdir={workdir}/{row.run}"]
        modes = {f"--config={table.config}": row.training, "--mode=eval": row.sampling or {}}
        for mode, own in modes.items():
            values = _in_effect(table.config, own | overrides, row.training)
            yield shlex.join([*main, mode, *(f"--config.{k}={x}" for k, x in values.items())])


def check_overrides(name: str, rows: Sequence[Values], overrides: Values) -> None:
    """Refuses an override that no row of the config `name` uses."""
    reasons = [_unused(name, row | overrides) for row in rows]
    refuse_unused(set(overrides).intersection(*reasons), reasons[0])


def _unused(name: str, values: Values) -> Unused:
    return unused.by_parts(config.merge(config.read_config(name).all, values), ())


def _in_effect(name: str, values: Values, earlier: Values | None = None) -> Values:
    """The values without those that the row does not use, which a command would refuse."""
    no_effect = _unused(name, (earlier or {}) | values)
    return {key: value for key, value in values.items() if key not in no_effect}


def run_row(
    name: str, run: epath.Path, training: Values, sampling: Values, kept: epath.Path
) -> Values:
    """Trains and evaluates a config, unless `kept` holds the metrics of these very inputs."""
    training, sampling = _in_effect(name, training), _in_effect(name, training | sampling)
    settings = config.resolve(config.read_config(name).all, sampling)
    named = filter(None, [settings.task.files, settings.task.problem_file])
    files = [source.identity for path in named for source in find_sources(path, [run.parent])]

    def inputs(saved_settings: Values) -> str:
        # The log stands for the weights, whose checkpoints may have been cleared away.
        return digest([saved_settings, files, read_metrics(run)])

    result = json.loads(kept.read_bytes()) if kept.exists() else {}
    if "settings" in result and result.get("inputs") == inputs(result["settings"]):
        # Compared by meaning, since releases differ in which keys they save.
        changed = dict(settings.values.items() - Settings(result["settings"]).values.items())
        if changed.keys() <= _unused(name, sampling).keys():
            return result["metrics"]

    from sflm_jax.commands import evaluate, train  # These import Orbax, which takes seconds.
    from sflm_jax.storage import checkpoints

    if result and run.exists() and not checkpoints.newest(run):
        raise UserError(
            f"{kept} may be of other settings or files, and {run} has no checkpoint to "
            "evaluate. To train it again, move that folder away or use another --workdir."
        )
    fitted = train.fit(jobs.Job(config=name, workdir=run, overrides=training))
    if fitted.had_steps_left:
        train.conclude(fitted)
    del fitted  # Evaluation needs the device's memory.
    # The config supplies `sample` and `eval`, since another command may have changed the run's.
    scoring = {key: x for key, x in sampling.items() if key not in evaluate.UNREAD}
    metrics, values = sflm_jax.evaluate(run, scoring, config=name), settings.to_dict()
    result = {"metrics": metrics, "settings": values, "inputs": inputs(values)}
    paths.write_atomically(kept, json.dumps(result, indent=1))
    return metrics


def figure(metrics: Values) -> str:
    """Accuracy; or the frontier's perplexity at the target entropy, else at its nearest end."""
    if "accuracy" in metrics:
        left_out = metrics.get("left_out")
        without = f", without {left_out:,} that it was trained on" if left_out else ""
        return describe(metrics, "accuracy", 1, percent=True).replace("%", "") + without
    if (found := at_entropy(metrics, TARGET_ENTROPY)) is None:
        return "not measured"
    *figures, entropy = found
    return f"{describe(dict(zip(_ENDS, figures, strict=True)), '', 1)} at entropy {entropy:.2f}"


def percent_solved(metrics: Values) -> list[float]:
    """Accuracy and its interval."""
    return [100 * metrics[f"accuracy{end}"] for end in _ENDS]


def at_entropy(metrics: Values, target: float) -> tuple[float, ...] | None:
    """Perplexity, its interval, and the entropy nearest to the target that the frontier has."""
    points = [p for p in metrics.get("frontier", [metrics]) if "generative_perplexity" in p]
    if not points:
        return None
    points.sort(key=lambda point: point["entropy"])
    entropies = [point["entropy"] for point in points]
    entropy = np.clip(target, entropies[0], entropies[-1])
    logs = (np.log([p.get(f"generative_perplexity{end}", np.nan) for p in points]) for end in _ENDS)
    return *(float(np.exp(np.interp(entropy, entropies, log))) for log in logs), float(entropy)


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
        rows = [row.training | (row.sampling or {}) for row in table.rows.values()]
        check_overrides(table.config, rows, overrides)
        if args.list:
            print(*commands(table, workdir, overrides), sep="\n")
        else:
            print(*sweep(table, paths.resolve(workdir), overrides), sep="\n")

    return reporting_errors(run)


if __name__ == "__main__":
    sys.exit(main())
