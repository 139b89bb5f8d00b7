"""`--mode=sample`: prompts from flags, a file or standard input, to text or JSON."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import PurePath

import jax

from sflm_jax import data
from sflm_jax.runtime import devices
from sflm_jax.runtime import paths
from sflm_jax import viewer
from sflm_jax.inputs import formats
from sflm_jax.data.prompt_files import read_prompts
from sflm_jax.data.puzzles import puzzles_in_lines
from sflm_jax.inputs.shards import digest
from sflm_jax.inputs.streams import COMPRESSIONS
from sflm_jax.errors import UserError
from sflm_jax.jobs import Job
from sflm_jax.runs import describe, example_rows, say
from sflm_jax.samples import Samples
from sflm_jax.tokens import FREE

_MARKUP = (".html", ".htm", ".xml", ".yaml", ".yml", ".toml")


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
    output_format = _output_format(output, request.format)
    _check_destinations([name for name in (output, page) if name is not None])
    traces = job.folder if request.profile else None
    lm, settings = job.open_model()
    say(str(lm), to_stderr=True)
    options, named = settings.sample.options(), _named_prompts(request, lm.codec)
    prompts = [prompt for _, prompt in named]
    if prompts or lm.codec.task == "text":
        prompts = prompts or [""] * settings.sample.count
        rows = lm.templates(prompts, options, names=[name for name, _ in named] or None)
    else:
        rows = example_rows(job.new_examples(lm, settings), settings.sample.count)

    # A sample does not depend on the others, so only those on the page need their steps recorded.
    paged = page is not None or not (job.model or request.html)
    few = len(rows) <= viewer.MOST_SHOWN
    samples = lm.fill(rows, options, trajectory=paged and few)
    if output_format == "text":
        result = "\n\n".join(samples.text if prompts else describe(samples, lm))
    else:
        lines = _json_lines(samples, prompts)
        result = "\n".join(lines) if output_format == "jsonl" else "[" + ",\n".join(lines) + "]"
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


def _named_prompts(request: Request, codec: data.Codec) -> list[tuple[str, str]]:
    """Each prompt after the name that an error about it uses."""
    named = [(f"--prompt={prompt!r:.40}", prompt) for prompt in request.prompt]
    size = codec.size if isinstance(codec, data.SudokuCodec) else None
    if size:
        for prompt in request.prompt:
            puzzles_in_lines(prompt.splitlines(), size, "--prompt")  # Refuses a full grid.
    if request.prompts == "-" and jax.process_count() > 1:
        raise UserError("Several hosts do not share a standard input. Give --prompts a file.")
    return named if request.prompts is None else named + read_prompts(request.prompts, size)


def _output_format(output: str | None, asked: str | None) -> str:
    """text, jsonl or json. A file is never written in another format than its name says."""
    path = PurePath((output or "").lower())
    named = formats.format_of(path) or "text"
    if named not in ("text", "jsonl", "json") or path.suffix in _MARKUP:
        raise UserError(
            f"--output={output} would not be what its name says: samples are written as text or "
            "JSON. End the name in .txt, .jsonl or .json."
        )
    if asked and named not in ("text", asked):
        raise UserError(f"--format={asked} does not fit --output={output}. Leave out --format.")
    return asked or named


def _check_destinations(names: list[str]) -> None:
    """Before sampling, so that no work is lost."""
    files = [paths.resolve(name) for name in names]
    if len(set(files)) < len(files):
        raise UserError("--output and --html name the same file. Give each its own.")
    for name, file in zip(names, files, strict=True):
        if file.exists():
            raise UserError(f"{name!r} exists already. Choose a new file's name.")
        if file.suffix.lower() in COMPRESSIONS:
            raise UserError(f"{name} would not be compressed. Leave out the {file.suffix}.")
    for file in files if devices.is_leader() else ():
        paths.write_atomically(trial := file.with_name(f".{file.name}.trial"), "")
        trial.unlink()


def _json_lines(samples: Samples, prompts: Sequence[str]) -> list[str]:
    if not prompts and isinstance(samples.codec, data.SudokuCodec):
        prompts = [samples.codec.puzzle(row) for row in samples.templates]
    prompts = prompts or [samples.codec.decode(row[row != FREE]) for row in samples.templates]
    rows = zip(prompts, samples.text, samples.tokens.tolist(), samples.passes.tolist(), strict=True)
    keys = ("prompt", "text", "tokens", "passes")
    return [json.dumps(dict(zip(keys, row, strict=True))) for row in rows]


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
