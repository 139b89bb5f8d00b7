"""Comparisons of a user's variants: what runs, what is reused, and what the tables say."""

import csv
import dataclasses
import io
import json
import re
import shlex
import types

import pytest
import scipy.stats
from etils import epath
from support import ROOT, flags, logged, prose

from sflm_jax import UserError, compare
from sflm_jax.commands import config, contents, train, trials
from sflm_jax.commands.comparison import Comparison
from sflm_jax.errors import TransientError
from sflm_jax.evaluation.scored import Scored

MODEL = {"model.width": 16, "model.depth": 1, "model.heads": 1, "train.batch_size": 4}
MODEL |= {"train.steps": 2, "train.report": False, "eval.examples": 4}
SUDOKU = MODEL | {"data.sudoku.train_puzzles": 8, "data.sudoku.validation_puzzles": 4}
TEXT = MODEL | {"data.path": "corpus.txt", "data.length": 16}

OWN_PART = """
import sflm_jax
from sflm_jax import schedules

OFFSET = 0

def bend(t, power):
    return t ** (power + OFFSET)

class Bent(schedules.Schedule):
    power: float = 2.0
    notes: str = "notes.txt"

    def __call__(self, t):
        return bend(t, self.power)

schedules.register("bent", Bent)

def get_config():
    return sflm_jax.default_config("quickstart")
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, forget_registered_parts):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_text(prose(2000))
    return tmp_path


@pytest.fixture
def scripted(monkeypatch):
    """Replaces training with a log and a score of seed / 10. Lists the settings of each call."""
    calls = []

    @dataclasses.dataclass
    class Finished:
        metrics: dict
        had_steps_left: bool = False
        evaluator = types.SimpleNamespace(scored=[Scored("my_file.txt", "", 4, 1000, 0, True)])

    def fit(job):
        calls.append(settings := job.settings())
        if settings.optimizer.learning_rate > 1:
            raise UserError("The loss was not finite.")
        score = settings.seed / 10
        metrics = {"accuracy": score, "accuracy_low": score - 0.05, "accuracy_high": score + 0.01}
        metrics |= {"tried": 4, "passes": 2.0}
        if not (job.folder / "run.json").exists():
            job.folder.mkdir(parents=True)
            (job.folder / "run.json").write_text(json.dumps({"settings": settings.to_dict()}))
            lines = [{"step": 1, "loss": 3.0, "accuracy": 0.0}]
            lines += [{"step": settings.train.steps, "loss": 2.0, **metrics}]
            (job.folder / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
        return Finished(metrics)

    monkeypatch.setattr(train, "fit", fit)
    monkeypatch.setattr(trials, "Run", lambda *_, **__: None)
    monkeypatch.setattr("sflm_jax.plots.figure.Picture.png", lambda _: b"")
    return calls


def listed(capsys, *words, config="quickstart", fixed=SUDOKU):
    """Each variant's values, steps and folders."""
    assert compare.main([f"--config={config}", *words, *flags(fixed), "--list"]) == 0
    lines = capsys.readouterr().out.splitlines()
    return [re.fullmatch(r"(.*?) ?(\d+) steps in (.*)", line).groups() for line in lines]


def test_an_unused_key_is_left_out_and_sampling_keys_share_weights(capsys):
    grid = "--vary method.name sflm mdlm ar --vary sample.renoise 0 1 --vary sample.steps 2 4"
    rows = listed(capsys, *grid.split())
    assert [values.replace("sample.", "") for values, _, _ in rows] == [
        *(f"method.name=sflm renoise={r} steps={n}" for r in (0, 1) for n in (2, 4)),
        *(f"method.name=mdlm steps={n}" for n in (2, 4)),
        "method.name=ar",
    ]
    assert len({folder for _, _, folder in rows}) == 3


def test_equal_flops_gives_a_costlier_step_fewer_steps(capsys):
    fixed = SUDOKU | {"recipe": "paper", "train.steps": 400}
    grid = "--equal=flops --vary method.sflm.self_conditioning 0.5 0"
    # A forward pass is 4,368 products a token; carrying adds 512, a fourth pass and a mean of 144.
    expected = [round(400 * 3 * 4368 / (4 * 4880 + 144)), 400]
    assert [int(steps) for _, steps, _ in listed(capsys, *grid.split(), fixed=fixed)] == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--vary method.name ar mdlm --vary method.sflm.adapt_after 1 2", "would have no effect"),
        ("--vary method.name ar mdlm --config.sample.renoise=1", "would have no effect"),
        ("--vary sample.temperature 0.5 1", "no metric draws samples"),
        ("--vary train.checkpoint_every 1 2", "changes no result"),
        ("--vary model.dropuot 0 0.1", "Did you mean model.dropout"),
        ("--vary model.dropout 0 much", "is not allowed"),
        ("--vary model.width 16 32", "both varied and fixed"),
        ("--vary recipe=paper,best", "with spaces"),
        ("--vary seed 1 2", "--seeds"),
        ("--seeds=0", "how many seeds"),
        ("--seeds=20000", "Give from 1 to 10,000"),
        ("--vary data.validation_path missing.txt", "no file at missing.txt"),
        ("--vary eval.metrics () ['mine']", "no metric 'mine'"),
        ("--vary mesh.tensor 1 7", "mesh.tensor"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_trains(here, capsys, words, message):
    assert compare.main(["--config=text", *words.split(), *flags(TEXT)]) == 1
    assert message in capsys.readouterr().err and not (here / "runs").exists()


def test_equal_flops_is_refused_for_a_backbone_of_unknown_cost(capsys):
    config = ROOT / "examples" / "gated_mixer.py"
    assert compare.main([f"--config={config}", "--equal=flops", *flags(SUDOKU)]) == 1
    assert "are not known" in capsys.readouterr().err


def test_a_run_is_new_exactly_when_its_own_code_or_files_change(here, capsys):
    def folders(source=OWN_PART):
        (here / "mine.py").write_text(source)
        grid = "--vary schedule.name None bent --vary schedule.bent.power 2 3"
        return [folder for _, _, folder in listed(capsys, *grid.split(), config="mine.py")]

    def kept(after):
        return [a == b for a, b in zip(first, after, strict=True)]

    (here / "notes.txt").write_text("one")
    first = folders()
    assert kept(folders("# A remark.\nOTHER = 1\n" + OWN_PART)) == [True] * 3
    for edit in [("OFFSET = 0", "OFFSET = 1"), ("power + OFFSET", "power - OFFSET")]:
        assert kept(folders(OWN_PART.replace(*edit))) == [True, False, False]
    (here / "notes.txt").write_text("other")
    assert kept(folders()) == [True, False, False]


def test_data_counts_by_its_content(here, capsys):
    (here / "a, b.txt").write_text(prose(2000, 1))
    fixed = {key: x for key, x in TEXT.items() if key != "data.path"}
    words = ["--vary", "data.path", "corpus.txt", "./corpus.txt", "a, b.txt"]
    before = listed(capsys, *words, config="text", fixed=fixed)
    (here / "a, b.txt").write_text(prose(2000, 2))
    after = listed(capsys, *words, config="text", fixed=fixed)
    assert [a == b for a, b in zip(before, after, strict=True)] == [True, False]


def test_only_new_seeds_and_values_run_and_the_interval_is_students(here, scripted):
    one = compare.compare("quickstart", {"recipe": ["best"]}, "out", SUDOKU)
    assert "| 10.0% (5.0% to 11.0%) |" in one.markdown() and "evaluation's own" in one.latex()
    result = compare.compare("quickstart", {"recipe": ["paper", "best"]}, "out", SUDOKU, seeds=3)
    ran = [(x.optimizer.name, x.seed) for x in scripted]
    assert ran == [("muon", 1), ("adamw", 1), ("adamw", 2), ("adamw", 3), ("muon", 2), ("muon", 3)]

    low, high = scipy.stats.ttest_1samp([0.1, 0.2, 0.3], 0).confidence_interval()
    row = next(csv.DictReader(io.StringIO((here / "out" / "table.csv").read_text())))
    found = [float(row[f"accuracy{end}"]) for end in ("", "_low", "_high")]
    assert found == pytest.approx([0.2, low, high]) and result.columns == ["accuracy"]
    assert (row["recipe"], row["interval"], row["tokens"]) == ("paper", "seeds", str(2 * 4 * 36))
    axes = result.curves("tokens").axes[0]
    assert axes.lines[0].get_xydata().ravel() == pytest.approx([4 * 36, 0, 8 * 36, 0.2])
    heights = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == pytest.approx((low, high))


def test_a_shared_runs_evaluations_are_drawn_only_for_the_variant_that_made_them(scripted):
    result = compare.compare("quickstart", {"sample.steps": [2, 4]}, "out", SUDOKU)
    accuracy, loss = result.curves().axes
    assert [line.get_xdata().tolist() for line in accuracy.lines] == [[1, 2], [2]]
    assert [line.get_xdata().tolist() for line in loss.lines] == [[1, 2], [1, 2]]


def test_the_curves_drop_the_evaluations_of_a_file_that_was_edited(scripted):
    (row,) = compare.compare("quickstart", {}, "out", SUDOKU).rows
    rescored = dataclasses.replace(row, metrics=[{"accuracy": 0.7}])
    assert Comparison([rescored]).curves().axes[0].lines[0].get_xydata().tolist() == [[2, 0.7]]


def test_a_failed_run_does_not_stop_the_others(here, scripted, capsys):
    words = ["--config=quickstart", "--vary", "optimizer.learning_rate", "9", "0.1"]
    assert compare.main([*words, *flags(SUDOKU)]) == 1
    assert "was not finite" in capsys.readouterr().err
    lines = (here / "runs" / "quickstart-compare" / "table.md").read_text().splitlines()
    assert lines[2].endswith("| failed |") and "10.0%" in lines[3]


@pytest.mark.parametrize(
    "error", [KeyError("bug"), RuntimeError("RESOURCE_EXHAUSTED: Out of memory"), TransientError()]
)
def test_a_crash_fails_one_row_and_an_outage_stops_all(scripted, monkeypatch, capsys, error):
    def fit(job, whole=train.fit):
        if job.settings().optimizer.name == "adamw":
            raise error
        return whole(job)

    monkeypatch.setattr(train, "fit", fit)
    arguments = ("quickstart", {"recipe": ["paper", "best"]}, "out", SUDOKU)
    if isinstance(error, TransientError):
        with pytest.raises(TransientError):
            compare.compare(*arguments)
    else:
        assert [row.failed for row in compare.compare(*arguments).rows] == [True, False]
        assert "Traceback" in capsys.readouterr().err


def test_how_a_run_is_executed_makes_a_new_run_only_where_it_is_varied(scripted):
    other = {"train.log_every": 7, "train.remat": True, "train.micro_batch_size": 2, "mesh.fsdp": 1}
    for fixed in (SUDOKU, SUDOKU | other):
        compare.compare("quickstart", {}, "out", fixed)
    assert len(scripted) == 1
    compare.compare("quickstart", {"train.micro_batch_size": [None, 2]}, "out", SUDOKU)
    assert [x.train.micro_batch_size for x in scripted[1:]] == [None, 2]


def test_a_varied_value_may_start_with_a_dash(here, capsys):
    (here / "p.csv").write_text("question,answer\n" + "".join(f"q{n},a{n}\n" for n in range(99)))
    words = ["--vary", "data.separator", "->", "=", "-->", "--config.data.path", "p.csv"]
    rows = listed(capsys, *words, config="pairs", fixed=MODEL | {"data.cache_dir": "a b"})
    assert [values.removeprefix("data.separator=") for values, _, _ in rows] == words[2:5]


def test_the_caption_says_how_many_examples_were_scored(scripted):
    for _ in ("measured", "saved"):
        result = compare.compare("quickstart", {"sample.steps": [2, 4]}, "out", SUDOKU)
        for table in (result.markdown(), result.latex()):
            assert table.count(r"Scored 4 of the 1,000 held-out example(s) of my\_file.txt") == 1


def test_users_text_stays_text_in_each_format(scripted):
    (row,) = compare.compare("quickstart", {}, "out", SUDOKU).rows
    texts = ["=1+1", "-0.5", "a|<b>_\n", r"[x] 5% \y $^$"]
    result = Comparison([dataclasses.replace(row, values={"key": text}) for text in texts])
    found = [line["key"] for line in csv.DictReader(io.StringIO(result.csv()))]
    assert found == ["'=1+1", *texts[1:]]
    assert result.markdown().splitlines()[4].startswith(r"| a\|\<b\>\_\\n | 2 |")
    latex = r"{[}x{]} 5\% \textbackslash{}y \$\textasciicircum{}\$ & 2 &"
    assert result.latex().splitlines()[7].startswith(latex)
    result.curves(keys=["loss"]).draw_without_rendering()  # It would refuse $^$ as a formula.


def test_the_manuals_examples_run(scripted, monkeypatch, capsys):
    page = (ROOT / "docs" / "comparing.md").read_text().replace("\\\n", "")
    commands = re.findall(r"^python -m sflm_jax.compare (.*)", page, re.MULTILINE)
    sizes = zip(commands, (SUDOKU, TEXT), strict=True)
    assert [len(listed(capsys, *shlex.split(c), fixed=small)) for c, small in sizes] == [4, 6]
    whole = compare.compare
    monkeypatch.setattr(compare, "compare", lambda *a, **k: whole(*a, SUDOKU, **k))
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert names["mean"] == pytest.approx(0.2) and epath.Path("accuracy.pdf").exists()


@pytest.mark.slow
def test_a_stopped_comparison_resumes_and_scores_an_edited_file_again(here, monkeypatch, capsys):
    monkeypatch.setattr("sflm_jax.plots.figure.Picture.png", lambda _: b"")
    for seed, name in enumerate(["a.txt", "b.txt"], 1):
        (here / name).write_text(prose(40, seed))
    grid, fixed = {"data.validation_path": ["a.txt", "b.txt"]}, TEXT | {"method.name": "ar"}
    fixed |= {"optimizer.name": "adamw"}

    def stop(run):
        raise KeyboardInterrupt

    def scores():
        result = compare.compare("text", grid, "out", fixed)
        assert result.columns[0] == "bits_per_byte"
        return [row.estimate("bits_per_byte")[0] for row in result.rows]

    monkeypatch.setattr(train, "conclude", stop)
    with pytest.raises(KeyboardInterrupt):
        scores()
    (run,) = (here / "out").iterdir()
    log, (a, b) = logged(run), scores()
    assert a == log[-1]["bits_per_byte"] != b
    (here / "b.txt").write_text((here / "a.txt").read_text())
    capsys.readouterr()
    assert scores() == [a, a] and capsys.readouterr().out.count("Resuming") == 1
    assert logged(run) == log


def test_a_judge_is_hashed_even_if_its_folder_is_named_by_one_word(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    settings, hashes = config.resolve({"eval.judge": "mine"}), set()
    for weights in ("a", "bc"):
        (tmp_path / "mine" / "model.safetensors").write_text(weights)
        hashes.add(contents.of_files_and_code(settings))
    assert len(hashes) == 2
