"""The training stream is a function of the seed and the position alone."""

import itertools

import numpy as np
import pytest

from sflm_jax import data, tasks
from sflm_jax.tasks.sudoku.rules import is_valid

COUNT = 20


@pytest.fixture
def letters(tmp_path):
    """Twenty training examples, each one letter repeated."""
    path = tmp_path / "letters.txt"
    path.write_text("".join(chr(65 + i) * 8 for i in range(COUNT + 1))[:-1])
    options = {"length": 10, "validation_share": 0, "prompt_rate": 0.3, "cache_dir": str(tmp_path)}
    return data.prepare(data.DataSettings(path=str(path), **options))


def stream(prepared, steps, **options):
    """Tokens and masks with shape [2, steps, batch, length]."""
    batches = data.train_batches(prepared, **{"batch_size": 6, "seed": 0, "start": 0} | options)
    return np.stack(list(itertools.islice(batches, steps)), 1)


@pytest.mark.parametrize("batch_size", [6, 60])
def test_each_epoch_holds_every_example_once_in_a_new_order(letters, batch_size):
    epochs = [
        epoch
        for seed in (0, 1)
        for epoch in stream(letters, 60 // batch_size, batch_size=batch_size, seed=seed)[0, ..., 1]
        .reshape(3, COUNT)
        .tolist()
    ]
    assert all(sorted(epoch) == list(range(65, 65 + COUNT)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 6


@pytest.mark.parametrize("start", [0, 7, COUNT, 2 * COUNT - 1])
@pytest.mark.parametrize("processes", [1, 2, 4])
def test_resuming_with_any_batch_size_and_processes_continues_the_stream(letters, start, processes):
    unbroken = stream(letters, 14).reshape(2, -1, 10)
    shares = np.split(np.arange(8), processes)
    slices = [stream(letters, 5, batch_size=8, start=start, rows=rows) for rows in shares]
    resumed = np.concatenate(slices, 2).reshape(2, -1, 10)
    np.testing.assert_array_equal(resumed, unbroken[:, start : start + 40])


def test_prompts_leave_one_span_to_generate_at_the_chosen_rate(letters):
    masks = stream(letters, 1, batch_size=8000)[1, 0].astype(bool)
    prompted = masks[~masks.all(1)]
    assert len(prompted) / len(masks) == pytest.approx(0.3, abs=0.02)
    assert prompted[:, -1].mean() == pytest.approx(0.5 + 0.5 / 9, abs=0.04)
    spans = {tuple(np.flatnonzero(mask).tolist()) for mask in prompted}
    every_span = {tuple(range(a, b)) for a in range(1, 10) for b in range(a + 1, 11)}
    assert spans == every_span
    assert letters.validation.take([0]).mask.all()


@pytest.mark.parametrize("size", [6, 9])
def test_augmented_puzzles_are_new_valid_and_follow_from_their_position(size):
    sudoku = tasks.Sudoku(
        size=size, clues=30, train_puzzles=1, validation_puzzles=1, in_place=True, augment=True
    )
    prepared = data.prepare(sudoku)
    tokens, mask = next(data.train_batches(prepared, batch_size=200, seed=3, start=0))
    for row, blanks in zip(tokens, mask, strict=True):
        puzzle, solution = ("".join(map(str, grid)) for grid in (row * ~blanks, row))
        assert is_valid(puzzle, solution) and (~blanks).sum() == 30
    assert len(np.unique(tokens, axis=0)) == 200 and mask.any(0).all() and not mask.all(0).any()
    later = next(
        data.train_batches(prepared, batch_size=7, seed=3, start=50, rows=np.array([2, 5]))
    )
    np.testing.assert_array_equal(later.tokens, tokens[[52, 55]])
