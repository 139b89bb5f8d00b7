"""`--mode=sample`: prompts from flags, a file or standard input, to text or JSON."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import jax

from sflm_jax.commands import columns
from sflm_jax.commands.jobs import Job
from sflm_jax.commands.output import describe, say
from sflm_jax.commands.trained import Trained
from sflm_jax.errors import UserError
from sflm_jax.inputs import formats
from sflm_jax.inputs.shards import digest
from sflm_jax.inputs.streams import COMPRESSIONS
from sflm_jax.model import Rows
from sflm_jax.runtime import devices, paths
from sflm_jax.tasks import Codec, viewer
from sflm_jax.tasks.samples import Samples

_MARKUP = (".html", ".htm", ".xml", ".yaml", ".yml", ".toml")
_KEYS = ("prompt", "text", "completion", "tokens", "passes")
_PROMPT_COLUMN = "data.prompt_column"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The flags of the same names. For a file, "-" is standard input or output."""

    model: str | None = None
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
    trained = Trained(job, request.model)
    options, codec = trained.settings.sample, trained.stored.spec.codec
    table = request.prompts if request.prompts and not formats.is_plain(request.prompts) else None
    column = getattr(trained.settings.task, "prompt_column", None) if table else None
    if table and _PROMPT_COLUMN not in job.flags:
        column = columns.prompt_column(table, column)
    typed, listed = _typed_prompts(request, codec), _listed_prompts(request.prompts, codec, column)
    others: list[dict[str, Any]] = []
    if table and output_format != "text":
        others = [{}] * len(typed) + columns.other_columns(table, listed, _KEYS)
    named = typed + listed
    prompts = [prompt for _, prompt in named]
    held_out = codec.needs_prompt and not prompts
    read = ["sample.", "mesh.", *["data."] * held_out, *[_PROMPT_COLUMN] * bool(column)]
    trained.refuse_unread(read, ["sample.count"] * bool(prompts))
    say(str(lm := trained.open()), to_stderr=True)
    trained.refuse_idle_changes(lm, samples=True, loss=False)
    if held_out:
        examples = trained.held_out(lm).nonempty().spread(options.count).all()
        rows: Rows = examples.prompts[:, : codec.sample_length(options.length)]
    else:
        prompts = prompts or [""] * options.count
        rows = lm.templates(prompts, options, names=[name for name, _ in named] or None)

    # A sample does not depend on the others, so only those on the page need their steps recorded.
    paged = page is not None or not (request.model or request.html)
    few = len(rows) <= viewer.MOST_SHOWN
    samples = lm.fill(rows, options, trajectory=paged and few)
    if output_format == "text":
        result = describe(samples, lm) if held_out else "\n\n".join(samples.text)
    else:
        lines = _json_lines(samples, prompts, others)
        result = "\n".join(lines) if output_format == "jsonl" else "[" + ",\n".join(lines) + "]"
    if output is None:
        say(result)
    elif devices.is_leader():
        paths.write_atomically(paths.resolve(output), result + "\n")
    if paged:
        shown = samples if few else lm.fill(rows[: viewer.MOST_SHOWN], options, trajectory=True)
        _save_page(viewer.page(repr(lm), shown.fragment(len(rows))), job, page, lm.step)
    if traces:
        lm.fill(rows, options)  # Compiles.
        with devices.profiling(traces):
            lm.fill(rows, options)


def _typed_prompts(request: Request, codec: Codec) -> list[tuple[str, str]]:
    """Each prompt after the name that an error about it uses."""
    for prompt in request.prompt:
        codec.check_prompt(prompt, "--prompt")
    return [(f"--prompt={prompt!r:.40}", prompt) for prompt in request.prompt]


def _listed_prompts(path: str | None, codec: Codec, column: str | None) -> list[tuple[str, str]]:
    """Each prompt of a file, after its place there."""
    if path is None:
        return []
    if path == "-" and jax.process_count() > 1:
        raise UserError("Several hosts do not share a standard input. Give --prompts a file.")
    if not (listed := codec.read_prompts(path, column)):
        raise UserError(f"{'Standard input' if path == '-' else path} holds no prompts.")
    return listed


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


def _json_lines(
    samples: Samples, prompts: Sequence[str], others: Sequence[dict[str, Any]]
) -> list[str]:
    prompts = prompts or list(map(samples.codec.prompt_text, samples.templates))
    tokens, passes = samples.tokens.tolist(), samples.passes.tolist()
    rows = zip(prompts, samples.text, samples.completion, tokens, passes, strict=True)
    return [
        json.dumps(dict(zip(_KEYS, row, strict=True)) | other)
        for row, other in zip(rows, others or [{}] * len(prompts), strict=True)
    ]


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
