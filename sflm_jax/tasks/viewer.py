"""Samples as self-contained HTML: text or a grid, with a slider over the steps.

Generated text reaches the page only through `html.escape` and the DOM's `textContent`.
"""

import html
import itertools
import json
from collections.abc import Sequence
from importlib import resources

import numpy as np

from sflm_jax.inputs.shards import digest
from sflm_jax.tasks.codec import Cells

MOST_SHOWN, MOST_FRAMES = 8, 64
_FILES = resources.files("sflm_jax.tasks")


def page(title: str, body: str) -> str:
    title = html.escape(title)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width"><title>{title}</title>'
        '<body style="font-family:system-ui,sans-serif;max-width:62em;margin:2em auto;'
        f'padding:0 1em"><h1>{title}</h1>{body}</body></html>'
    )


def fragment(samples: Sequence[Cells], steps: list[int], total: int, recorded: bool) -> str:
    """The last frame is plain markup, so it shows where scripts may not run."""
    percent = [np.round(100 * np.nan_to_num(x.confidence)).astype(int).tolist() for x in samples]
    frames = json.dumps([[x.text for x in samples], percent, steps], separators=(",", ":"))
    name = "sflm-" + digest(frames)[:12]
    parts = [f"<style>{_FILES.joinpath('viewer.css').read_text()}</style>"]
    if len(steps) > 1:
        parts.append(
            f'<p class="controls"><button type="button">Play</button> <input type="range" min="1" '
            f'max="{len(steps)}" value="{len(steps)}" aria-label="Step"> <output></output> '
            '<span class="key">unsure to sure</span></p>'
        )
    parts += map(_last_frame, samples, percent)
    if total > len(samples):
        parts.append(f"<p>The first {len(samples)} of {total:,} samples.</p>")
    if len(steps) > 1:
        script, data = _FILES.joinpath("viewer.js").read_text(), frames.replace("<", "\\u003c")
        parts.append(f'<script>({script})("{name}", {data})</script>')
    # The last two classes keep a notebook from reading dollar signs as formulas.
    classes = f"sflm {name}" + " recorded" * recorded
    return f'<div class="{classes} tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _last_frame(cells: Cells, percent: list[list[int]]) -> str:
    classes = cells.classes or itertools.repeat("")
    each_cell = zip(cells.text[-1], percent[-1], cells.given, classes, strict=False)
    spans = "".join(
        f'<span class="{"given" if given else "free"}{extra}" style="--sure:{sure}">'
        f"{html.escape(word)}</span>"
        for word, sure, given, extra in each_cell
    )
    style = f'class="grid" style="--size:{cells.columns}"' if cells.columns else 'class="text"'
    return f"<div {style}>{spans}</div>"
