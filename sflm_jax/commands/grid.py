"""Expands a grid of settings into distinct variants, and gives each seed of them a folder."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from sflm_jax.commands import contents
from sflm_jax.commands.config import passed_on
from sflm_jax.commands.trials import (
    EXECUTION,
    Experiment,
    Trial,
    Values,
    Variant,
    refuse_unused_by_all,
)
from sflm_jax.errors import UserError
from sflm_jax.inputs.shards import digest
from sflm_jax.options.parts import Unused
from sflm_jax.storage.checksums import checksum
from sflm_jax.training.settings import defaults

Grid = Mapping[str, Iterable[Any]]
"""For each dotted key, the values to try."""

MAX_TRIALS = 10_000


class Planned(NamedTuple):
    values: Values  # The grid's values that this variant uses.
    trials: list[Trial]  # One for each seed.


def plan(
    experiment: Experiment, grids: Sequence[Grid], fixed: Values, seeds: int, equal_flops: bool
) -> list[Planned]:
    """Every combination of each grid's values, without duplicates."""
    points = list(_points(grids, fixed, seeds))
    variants = [experiment.variant(fixed | point) for point in points]
    refuse_unused_by_all(list(fixed), [variant.unused for variant in variants])
    ignored = [_ignored(*pair) for pair in zip(points, variants, strict=True)]
    for key in {key for point in points for key in point}:
        reasons = [x for point, x in zip(points, ignored, strict=True) if key in point]
        refuse_unused_by_all([key], reasons)

    planned: dict[Any, Planned] = {}
    for point, variant, left_out in zip(points, variants, ignored, strict=True):
        overrides = dict(variant.overrides)
        if equal_flops:
            # The budget comes from the config, so that adding a value changes no other variant.
            budget = experiment.variant(fixed | {k: point[k] for k in {"train.steps"} & {*point}})
            overrides["train.steps"] = variant.steps_for_cost_of(budget)
        first = variant.settings.seed
        seeded = [experiment.variant(overrides | {"seed": first + n}) for n in range(seeds)]
        run, result = _names(experiment, seeded[0], point)
        folders = [experiment.folder / f"{run}-seed{x.settings.seed}" for x in seeded]
        trials = [
            Trial(folder, x, x, folder / "results" / f"{result}.json")
            for folder, x in zip(folders, seeded, strict=True)
        ]
        values, _ = planned.get((run, result), (point, None))
        used = {key: x for key, x in values.items() if key not in left_out}
        planned[run, result] = Planned(used, trials)
    return list(planned.values())


def _points(grids: Sequence[Grid], fixed: Values, seeds: int) -> Iterator[Values]:
    if not isinstance(seeds, int) or seeds < 1:
        raise UserError(f"seeds={seeds!r} is not allowed. Give how many seeds to train, such as 3.")
    lists = [{key: _values(key, x, fixed) for key, x in grid.items()} for grid in grids]
    count = seeds * sum(math.prod(map(len, grid.values())) for grid in lists)
    if not 1 <= count <= MAX_TRIALS:
        raise UserError(f"The grid has {count:,} runs. Give from 1 to {MAX_TRIALS:,}.")
    for grid in lists:
        yield from (dict(zip(grid, x, strict=True)) for x in itertools.product(*grid.values()))


def _values(key: str, given: Any, fixed: Values) -> list[Any]:
    if key == "seed":
        raise UserError("Give the number of seeds with --seeds, and the first with --config.seed.")
    if key in fixed:
        raise UserError(f"{key} is both varied and fixed. Leave one of the two out.")
    is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    if not (values := list(itertools.islice(given, MAX_TRIALS + 1)) if is_list else []):
        raise UserError(f"{key} needs a list of values to try, not {given!r}.")
    return values


def _ignored(point: Values, variant: Variant) -> Unused:
    """The keys of the point that change none of the variant's metrics."""
    read = {"recipe", *variant.settings.values}
    absent = [key for key, x in point.items() if not passed_on({key: x}).keys() & read]
    return dict.fromkeys(absent, "it is not an option of the chosen parts") | variant.idle


def _names(experiment: Experiment, variant: Variant, point: Values) -> tuple[str, str]:
    """The names of a variant's run and of its result. They change with whatever decides each."""
    settings, usual = variant.settings, defaults()
    # Defaults are left out, so that the names survive a release that adds a setting. The data
    # counts by its content, wherever it lies. How a run is executed counts only where it is varied.
    values = {
        key: x
        for key, x in settings.values.items()
        if key not in {"seed", "data.path", *variant.idle}
        and (key in point if key.startswith(EXECUTION) else x != usual[key])
    }
    scoring = {key: values.pop(key) for key in list(values) if contents.is_for_scoring(key)}
    prepared, train = experiment.prepare(settings), settings.train
    models = [experiment.read_model(path) for path in (train.init_from, train.teacher) if path]
    weights = [checksum(jax.tree.leaves((x.params, x.schedule_table))) for x in models]
    others = contents.of_files_and_code(settings, scoring=False)
    run = digest([values, prepared.fingerprint, weights, others])
    return f"{re.sub(r'[^A-Za-z0-9_]', '_', settings.method_name)}-{run[:10]}", digest(scoring)[:10]
