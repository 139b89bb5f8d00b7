"""Samples as self-contained HTML: text or a Sudoku grid, with a slider over the steps.

Generated text reaches the page only through `html.escape` and the DOM's `textContent`.
"""

import html
import json
from importlib import resources
from typing import TYPE_CHECKING

import numpy as np

from sflm_jax.data import Codec, SudokuCodec
from sflm_jax.inputs.shards import digest
from sflm_jax.data.sudoku import BOX_SHAPES
from sflm_jax.inputs.tokenizer import Ids
from sflm_jax.tokens import FREE

if TYPE_CHECKING:
    from sflm_jax.samples import Samples

MOST_SHOWN, MOST_FRAMES = 8, 64
_UNWRITTEN = "\N{MIDDLE DOT}"
_FILES = resources.files("sflm_jax")


def page(title: str, body: str) -> str:
    title = html.escape(title)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width"><title>{title}</title>'
        '<body style="font-family:system-ui,sans-serif;max-width:62em;margin:2em auto;'
        f'padding:0 1em"><h1>{title}</h1>{body}</body></html>'
    )


def fragment(samples: "Samples") -> str:
    """The first samples. The last step is plain markup, so it shows where scripts may not run."""
    if not samples.text:
        return "<p>No samples.</p>"
    codec, templates = samples.codec, samples.templates[:MOST_SHOWN]
    recorded = samples.trajectory or (
        samples.tokens[:, None],
        np.ones_like(samples.tokens[:, None]),
    )
    # Once every sample is decided, the frames only repeat.
    count = min(samples.passes[:MOST_SHOWN].max() + 1, recorded[0].shape[1])
    steps = np.linspace(0, count - 1, min(count, MOST_FRAMES)).round().astype(int)
    tokens, confidence = (np.asarray(x)[:MOST_SHOWN, steps] for x in recorded)
    given, style = (templates != FREE).tolist(), 'class="text"'
    if isinstance(codec, SudokuCodec):
        given = [[digit != "0" for digit in codec.puzzle(row)] for row in templates]
        confidence, style = (
            confidence.take(codec.places, -1, mode="clip"),
            f'class="grid" style="--size:{codec.size}"',
        )
    words = [
        [pieces(codec, frame, template) for frame in sample]
        for sample, template in zip(tokens, templates, strict=True)
    ]
    percent = np.round(100 * np.nan_to_num(confidence)).astype(int).tolist()

    def cells(sample: int) -> str:
        final = zip(words[sample][-1], percent[sample][-1], given[sample], strict=True)
        return "".join(
            f'<span class="{"given" if fixed else "free"}{_edges(codec, place)}" '
            f'style="--sure:{sure}">{html.escape(word)}</span>'
            for place, (word, sure, fixed) in enumerate(final)
        )

    frames = json.dumps([words, percent, (steps + 1).tolist()], separators=(",", ":"))
    name = "sflm-" + digest(frames)[:12]
    parts = [f"<style>{_FILES.joinpath('viewer.css').read_text()}</style>"]
    if len(steps) > 1:
        parts.append(
            f'<p class="controls"><button type="button">Play</button> <input type="range" min="1" '
            f'max="{len(steps)}" value="{len(steps)}" aria-label="Step"> <output></output> '
            '<span class="key">unsure to sure</span></p>'
        )
    parts += [f"<div {style}>{cells(sample)}</div>" for sample in range(len(words))]
    if len(samples.text) > MOST_SHOWN:
        parts.append(f"<p>The first {MOST_SHOWN} of {len(samples.text):,} samples.</p>")
    if len(steps) > 1:
        script, data = _FILES.joinpath("viewer.js").read_text(), frames.replace("<", "\\u003c")
        parts.append(f'<script>({script})("{name}", {data})</script>')
    # The last two classes keep a notebook from reading dollar signs as formulas.
    classes = f"sflm {name}" + " recorded" * (samples.trajectory is not None)
    return f'<div class="{classes} tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def pieces(codec: Codec, ids: np.ndarray, template: Ids = ()) -> list[str]:
    """What each position adds to the text, or the digit in each cell."""
    if isinstance(codec, SudokuCodec):
        return list(codec.solution(ids).replace("0", _UNWRITTEN))
    tokenizer = codec.tokenizer
    marks = {FREE: _UNWRITTEN, tokenizer.boundary: "\N{PILCROW SIGN}", tokenizer.pad: ""}
    found, shown = [""] * len(ids), 0
    for place, token in enumerate(ids[: codec.end(ids, template)].tolist()):
        word = marks[token] if token in marks else tokenizer.spell(ids[shown : place + 1])
        if word.endswith("\N{REPLACEMENT CHARACTER}") and place - shown < 3:
            continue  # A character can span four tokens.
        starts_document = not shown or ids[shown - 1] == tokenizer.boundary
        found[place], shown = word.removeprefix(tokenizer.lead * bool(starts_document)), place + 1
    return found


def _edges(codec: Codec, cell: int) -> str:
    """The classes of a cell that starts a Sudoku box."""
    if not isinstance(codec, SudokuCodec):
        return ""
    (row, column), (height, width) = divmod(cell, codec.size), BOX_SHAPES[codec.size]
    return " top" * (row % height == 0) + " left" * (column % width == 0)
