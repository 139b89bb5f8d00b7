"""Tasks that users write: a subclass of a codec, and a task with its own codec and split."""

import re

import numpy as np
import pytest
from support import tiny

import sflm_jax
from sflm_jax import UserError, tasks
from sflm_jax.inputs.shards import cached
from sflm_jax.inputs.splits import Batch, Split
from sflm_jax.tasks.pairs.codec import PairsCodec
from sflm_jax.tokens import Vocabulary


@pytest.fixture(autouse=True)
def forget_registered_tasks():
    before = dict(tasks.TASKS)
    yield
    tasks.TASKS.clear()
    tasks.TASKS.update(before)


def test_a_subclass_of_a_codec_is_loaded_as_itself():
    class Shouting(PairsCodec):
        pass

    class Loud(tasks.Pairs):
        codec_class = Shouting

    class Quiet(tasks.Pairs):
        pass

    tasks.register("loud", Loud)
    tasks.register("quiet", Quiet)
    for task, name, codec_class in [(Loud, "loud", Shouting), (Quiet, "pairs", PairsCodec)]:
        saved = tasks.codec_to_dict(task().codec())
        assert saved["task"] == name and type(tasks.codec_from_dict(saved)) is codec_class


def test_a_task_must_name_the_class_of_its_codec():
    class Other(tasks.Sudoku):
        def codec(self):
            return tasks.Text().codec()

    with pytest.raises(UserError, match=r"Set Other\.codec_class to TextCodec"):
        Other().prepare()
    with pytest.raises(UserError, match="sets codec_class"):
        tasks.register("bare", tasks.Task)


class Digits(tasks.Codec):
    task, vocabulary = "digits", Vocabulary(size=10, bos=0)

    def __init__(self, length):
        self.length = length

    def encode(self, text):
        return list(map(int, text))

    def decode(self, ids, *, special=False):
        return "".join(map(str, ids))

    def to_dict(self):
        return {"length": self.length}


class Mirrored(Split):
    """Three digits as the prompt, then the same in reverse."""

    def __init__(self, numbers):
        self.numbers = numbers

    def __len__(self):
        return len(self.numbers)

    def take(self, indices):
        digits = self.numbers[indices, None] // [100, 10, 1] % 10
        tokens = np.hstack([digits, digits[:, ::-1]]).astype(np.int32)
        return Batch(tokens, np.broadcast_to(np.arange(6) >= 3, tokens.shape))

    def hashes(self):
        return self.numbers.astype(np.uint64)


class Mirror(tasks.Task):
    codec_class = Digits

    count: int = 40

    def codec(self):
        return Digits(6)

    def shard(self, codec, not_data):
        numbers = 100 + np.arange(self.count) % 38  # The last two repeat the first two.
        return cached(self.cache, codec.task, self.count, lambda x: x.append("numbers", numbers))

    def splits(self, codec, shard):
        return Mirrored(shard["numbers"][:-8]), Mirrored(shard["numbers"][-8:])

    def score(self, evaluation):
        exact = (evaluation.completions.tokens == evaluation.examples.tokens).all(1)
        return tasks.Result(tasks.accuracy(exact))


@pytest.mark.slow
def test_a_task_without_a_tokenizer_goes_from_training_to_a_page(tmp_path, capsys):
    tasks.register("mirror", Mirror)  # Its codec's `task` is another name.
    settings = tiny(tmp_path, data__task="mirror", method__name="mdlm", train__steps=2)
    settings |= {"model.depth": 1, "data.cache_dir": tmp_path / "cache"}
    trained = sflm_jax.train("text", tmp_path / "run", settings)
    assert "6 held-out example(s) of the validation split of Mirror, without 2" in (
        capsys.readouterr().out
    )
    sflm_jax.export(tmp_path / "run", tmp_path / "export")
    lm, prompts = sflm_jax.load(tmp_path / "export"), ["123", "907"] * 3
    samples = lm.generate(prompts, steps=3)
    assert [text[:3] for text in samples.text] == prompts and len(samples.text[0]) == 6
    assert samples.text == trained.generate(prompts, steps=3).text
    cells = re.findall(r'<span class="(given|free).*?>(.)</span>', samples.html())
    assert cells[:6] == [*zip(["given"] * 3 + ["free"] * 3, samples.text[0], strict=True)]
    again = sflm_jax.evaluate(tmp_path / "b", {"data.mirror.count": 44}, model=tmp_path / "export")
    assert (again["tried"], again["validation_left_out"]) == (2, 6)
