"""`--mode=sample`: prompts from flags, a file or standard input, to text or JSON Lines."""

import dataclasses
import json
import sys
from collections.abc import Sequence

import jax

from sflm_jax import data, devices, paths, viewer
from sflm_jax.data import formats
from sflm_jax.data.shards import digest
from sflm_jax.errors import UserError
from sflm_jax.jobs import Job
from sflm_jax.runs import describe, example_rows, say
from sflm_jax.samples import Samples
from sflm_jax.tokens import FREE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The flags of the same names. For a file, "-" is standard input or output."""

    prompt: Sequence[str] = ()
    prompts: str | None = None
    output: str | None = None
    format: str | None = None  # None follows the output's name.
    html: str | None = None  # None is a file in the run's folder, if a run is sampled.
    profile: bool = False


def sample(job: Job, request: Request) -> None:
    output = None if request.output == "-" else request.output
    page = None if request.html == "none" else request.html
    _check_destinations([name for name in (output, page) if name is not None])
    traces = job.folder if request.profile else None
    lm, settings = job.open_model()
    say(str(lm), to_stderr=True)
    options, prompts = settings.sample.options(), list(request.prompt)
    if request.prompts is not None:
        prompts += read_prompts(request.prompts, lm.codec)
    if prompts or lm.codec.task == "text":
        prompts = prompts or [""] * settings.sample.count
        rows = lm.templates(prompts, options)
    else:
        rows = example_rows(job.new_examples(lm, settings), settings.sample.count)

    # A sample does not depend on the others, so only those on the page need their steps recorded.
    paged = page is not None or not (job.model or request.html)
    few = len(rows) <= viewer.MOST_SHOWN
    samples = lm.fill(rows, options, trajectory=paged and few)
    if request.format == "jsonl" or (not request.format and formats.is_json(output or "")):
        result = _json_lines(samples, prompts)
    else:
        result = "\n\n".join(samples.text if prompts else describe(samples, lm))
    if output is None:
        say(result)
    elif devices.is_leader():
        paths.write_atomically(paths.resolve(output), result + "\n")
    if paged:
        shown = samples if few else lm.fill(rows[: viewer.MOST_SHOWN], options, trajectory=True)
        shown = dataclasses.replace(shown, text=samples.text)  # So the page says how many it omits.
        _save_page(viewer.page(repr(lm), viewer.fragment(shown)), job, page, lm.step)
    if traces:
        lm.fill(rows, options)  # Compiles.
        with devices.profiling(traces):
            lm.fill(rows, options)


def read_prompts(name: str, codec: data.Codec) -> list[str]:
    """One for each line that is not blank, or for each record's `prompt`; or a file of puzzles."""
    if name == "-" and jax.process_count() > 1:
        raise UserError("Several hosts do not share a standard input. Give --prompts a file.")
    sudoku, where = isinstance(codec, data.SudokuCodec), "Standard input" if name == "-" else name
    if formats.is_json(name) or not (sudoku or formats.is_plain(name)):
        prompts = [prompt for (prompt,) in formats.read_file(name, ["prompt"])]
    else:
        text = formats.as_text(sys.stdin.buffer, where) if name == "-" else formats.open_text(name)
        with text as file:
            lines = [line.removesuffix("\n") for line in file]
        if isinstance(codec, data.SudokuCodec):
            prompts = [puzzle for puzzle, _ in data.scan_puzzles(lines, codec.size, where)]
        else:
            prompts = [line for line in lines if line.strip()]
    if not prompts:
        raise UserError(f"{where} holds no prompts.")
    return prompts


def _check_destinations(names: list[str]) -> None:
    """Before sampling, so that no work is lost."""
    files = [paths.resolve(name) for name in names]
    if len(set(files)) < len(files):
        raise UserError("--output and --html name the same file. Give each its own.")
    for name, file in zip(names, files, strict=True):
        if file.exists():
            raise UserError(f"{name!r} exists already. Choose a new file's name.")
        if file.suffix == ".gz":
            raise UserError(f"{name} would not be compressed. Leave out the .gz, or pipe to gzip.")
    for file in files if devices.is_leader() else ():
        paths.write_atomically(trial := file.with_name(f".{file.name}.trial"), "")
        trial.unlink()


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
        say(f"The steps are shown in {path}", to_stderr=True)
    except OSError as error:
        if name:
            raise
        # Someone else's run may be read-only, and its samples are still wanted.
        say(f"The page of steps was not saved ({error}). --html names a place.", to_stderr=True)
