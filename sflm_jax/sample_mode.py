"""`--mode=sample`: prompts from flags, a file or standard input, to text or JSON Lines."""

import dataclasses
import json
import sys
from collections.abc import Sequence

from sflm_jax import data, devices, paths, viewer
from sflm_jax.data import formats
from sflm_jax.data.shards import digest
from sflm_jax.errors import UserError
from sflm_jax.jobs import Job, held_out
from sflm_jax.runs import describe, example_rows, say
from sflm_jax.samples import Samples
from sflm_jax.tokens import FREE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The flags of the same names."""

    prompt: Sequence[str] = ()
    prompts: str | None = None  # A file; "-" is standard input.
    output: str | None = None  # None is standard output.
    format: str | None = None  # None follows the output's name.
    html: str | None = None  # None is a file in the run's folder, if a run is sampled.
    profile: bool = False


def sample(job: Job, request: Request) -> None:
    for name in filter(None, (request.output, request.html)):
        if paths.resolve(name).exists():
            raise UserError(f"{name} exists already. Remove it, or choose another name.")
    lm, settings = job.open_model()
    say(str(lm), to_stderr=True)
    options, prompts = settings.sample.options(), list(request.prompt)
    if request.prompts:
        prompts += read_prompts(request.prompts, lm.codec)
    if prompts or lm.codec.task == "text":
        prompts = prompts or [""] * settings.sample.count
        rows = lm.templates(prompts, options)
    else:
        rows = example_rows(held_out(lm, settings), settings.sample.count)

    # A sample does not depend on the others, so only those on the page need their steps recorded.
    paged, few = bool(request.html or not job.model), len(rows) <= viewer.MOST_SHOWN
    samples = lm.fill(rows, options, trajectory=paged and few)
    if request.profile:  # Again, now that it is compiled.
        with devices.profiling(job.folder):
            lm.fill(rows, options, trajectory=paged and few)
    as_json = request.format == "jsonl" if request.format else _is_json(request.output or "")
    if as_json:
        result = _json_lines(samples, prompts)
    else:
        result = "\n\n".join(samples.text if prompts else describe(samples))
    if request.output is None:
        say(result)
    elif devices.is_leader():
        paths.write_atomically(paths.resolve(request.output), result + "\n")
    if paged:
        shown = samples if few else lm.fill(rows[: viewer.MOST_SHOWN], options, trajectory=True)
        _save_page(viewer.page(repr(lm), viewer.fragment(shown)), job, request.html, lm.step)


def read_prompts(name: str, codec: data.Codec) -> list[str]:
    """One for each line that is not blank, or for each object's `prompt`; or a file of puzzles."""
    if _is_json(name):
        prompts = [prompt for (prompt,) in formats.read_file(name, ["prompt"])]
    else:
        where = "Standard input" if name == "-" else name
        text = formats.as_text(sys.stdin.buffer, where) if name == "-" else formats.open_text(name)
        with text as file:
            lines = [line.removesuffix("\n") for line in file]
        if isinstance(codec, data.SudokuCodec):
            prompts = [puzzle for puzzle, _ in data.scan_puzzles(lines, codec.size, where)]
        else:
            prompts = [line for line in lines if line.strip()]
    if not prompts:
        raise UserError(f"--prompts={name} holds no prompts.")
    return prompts


def _is_json(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json"))


def _json_lines(samples: Samples, prompts: Sequence[str]) -> str:
    if not prompts and isinstance(samples.codec, data.SudokuCodec):
        prompts = [samples.codec.puzzle(row) for row in samples.templates]
    prompts = prompts or [samples.codec.decode(row[row != FREE]) for row in samples.templates]
    rows = zip(prompts, samples.text, samples.tokens.tolist(), samples.passes.tolist(), strict=True)
    keys = ("prompt", "text", "tokens", "passes")
    return "\n".join(json.dumps(dict(zip(keys, row, strict=True))) for row in rows)


def _save_page(page: str, job: Job, name: str | None, step: int) -> None:
    if not devices.is_leader():
        return
    path = paths.resolve(name or job.folder / "samples" / f"step-{step}-{digest(page)[:8]}.html")
    try:
        paths.write_atomically(path, page)
        say(f"Each step is shown in {path}", to_stderr=True)
    except OSError as error:
        if name:
            raise
        # Someone else's run may be read-only, and its samples are still wanted.
        say(f"The page of steps was not saved ({error}). --html names a place.", to_stderr=True)
