"""Trajectories, and the page that shows them."""

import dataclasses
import html
import json
import re
from html.parser import HTMLParser

import jax
import numpy as np
import pytest
from support import reference

from sflm_jax import data
from sflm_jax.samplers.scan import Frames
from sflm_jax.tasks.samples import Samples
from sflm_jax.tasks.sudoku.codec import SudokuCodec
from sflm_jax.tokens import FREE

PROMPTS = [[11, 3, 4], []]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sflm_dit", "ar", "mdlm", "duo", "flm", "candi"])
def test_recording_changes_no_sample_and_ends_at_it(name):
    lm, _ = reference(name)
    plain, out = (lm.generate(PROMPTS, steps=4, trajectory=flag) for flag in (False, True))
    tokens, confidence = out.trajectory
    assert plain.trajectory is None and tokens.shape == (2, 23 if name == "ar" else 4, 24)
    np.testing.assert_array_equal([out.tokens, tokens[:, -1]], [plain.tokens] * 2)
    assert (tokens[0, :, :3] == PROMPTS[0]).all() and (confidence[0, :, :3] == 1).all()
    assert (tokens[:, 0] != tokens[:, -1]).any()


def test_the_first_frame_is_the_posterior_of_the_starting_noise():
    lm, theirs = reference("sflm_dit")
    start = theirs["sample/start"]
    out = lm.generate([[]] * len(start), steps=2, initial=start, schedule="base", trajectory=True)
    p = jax.nn.softmax(lm.logits(start, 1e-3))
    np.testing.assert_array_equal(out.trajectory.tokens[:, 0], p.argmax(-1))
    np.testing.assert_allclose(out.trajectory.confidence[:, 0], p.max(-1), atol=1e-5)


def samples_of(codec, *frames):
    tokens = np.array([frames])
    trajectory = Frames(tokens, np.full(tokens.shape, 0.5))
    free = np.full_like(tokens[:, -1], FREE)
    return Samples([""], tokens[:, -1], np.array([len(frames)]), trajectory, free, codec)


def test_generated_markup_stays_text():
    codec = data.DataSettings(tokenizer="openai-community/gpt2").codec()
    text = '</script><!-- <img src=x onerror="alert(1)"> &amp; 日本語 🙂\u2028'
    ids = codec.encode(text)
    page, tags, parser = samples_of(codec, ids, ids).html(), [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(page)
    assert "img" not in tags and tags.count("script") == page.count("</script>") == 1
    assert html.unescape("".join(re.findall(r'<span class="free".*?>(.*?)</span>', page))) == text
    words, *_ = json.loads(re.search(r'"sflm-\w+", (.*)\)</script>', page)[1])
    assert "".join(words[0][0]) == text and "http" not in page


def test_a_character_of_several_bytes_is_shown_whole():
    codec = data.DataSettings().codec()
    ids = np.array([codec.vocabulary.bos, *"é!".encode(), FREE, *"語".encode()])
    assert codec.spell_each(ids) == ["¶", "", "é", "!", "·", "", "", "語"]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_sudoku_is_a_grid_with_its_clues_marked(in_place):
    codec, solution = SudokuCodec(size=4, in_place=in_place), "1234341221434321"
    grids = (np.array([list(map(int, grid))]) for grid in ("1000000000000020", solution))
    tokens, mask = codec.examples(*grids)
    shown = dataclasses.replace(samples_of(codec, *tokens), templates=np.where(mask, FREE, tokens))
    cells = re.findall(r'<span class="(given|free).*?>(.)</span>', shown._repr_html_())
    assert "".join(digit for _, digit in cells) == solution
    assert [i for i, (kind, _) in enumerate(cells) if kind == "given"] == [0, 14]
