"""Users' own methods, samplers, backbones and schedules, through the public API."""

import dataclasses
import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import REFERENCE, logged, reference

import sflm_jax
from sflm_jax import UserError, methods, nets, samplers, schedules, storage, tasks, vocab
from sflm_jax.commands.jobs import Job
from sflm_jax.commands.trained import Trained
from sflm_jax.evaluation.evaluator import Evaluator
from sflm_jax.options.parsing import Flag
from sflm_jax.tokens import FREE
from sflm_jax.training import finetune
from sflm_jax.training.settings import REGISTRIES

SFLM_FILE = REFERENCE / "sflm_dit.ckpt"
SMALL = {"model.width": 16, "model.depth": 1, "model.heads": 2, "train.batch_size": 4}
SMALL |= {"train.steps": 4, "train.log_every": 1, "train.report": False, "sample.steps": 2}
SMALL |= {"optimizer.decay_share": 0, "optimizer.warmup_steps": 0, "eval.validation": False}
SMALL |= {"data.sudoku.size": 4, "data.sudoku.clues": 8}
SMALL |= {"data.sudoku.train_puzzles": 20, "data.sudoku.validation_puzzles": 4}


@pytest.fixture(autouse=True)
def registries_as_before():
    before = [dict(kind) for kind in REGISTRIES]
    yield
    for kind, classes in zip(REGISTRIES, before, strict=True):
        kind.clear()
        kind.update(classes)


def settings(config, **flags):
    return Job(
        config=config, overrides={k.replace("__", "."): v for k, v in flags.items()}
    ).settings()


def naming(method, base="text"):
    config = sflm_jax.default_config(base)
    config.method.name = method
    return config


# Registering and inheriting


def test_a_subclass_starts_from_its_parents_settings():
    class Mine(methods.SFLM):
        strength: float = 1.0

    methods.register("mine", Mine)
    methods.register("yours", type("Yours", (Mine,), {}))
    parent = vars(settings("text").method)
    assert parent["stagger"] == 2 and parent["adapt_after"] == 200
    for config in ("text", naming("yours")):
        assert vars(settings(config, method__name="yours").method) == parent | {"strength": 1}
    assert settings(naming("yours"), recipe="paper").method.stagger == 0
    flagged = settings(naming("yours"), method__sflm__adapt_every=7, method__mine__strength=2)
    assert (flagged.method.adapt_every, flagged.method.strength) == (7, 2)

    config = naming("mine")
    config.method.mine.stagger = 0.0  # The class's default, which still counts as set.
    assert settings(config).method.stagger == 0
    assert settings(config, method__name="sflm").method.stagger == 2


def test_a_subclass_keeps_a_default_that_it_changes():
    class Mine(methods.SFLM):
        adapt_after: int = 5

    class Short(tasks.Text):
        length: int = 16

    methods.register("mine", Mine)
    tasks.register("short", Short)
    assert settings(naming("mine")).method.adapt_after == 5
    with pytest.raises(UserError, match="adapt_after would have no effect"):
        settings(naming("mine"), method__sflm__adapt_after=9)
    assert [settings("text", data__task=name).task.length for name in ("short", "text")] == [
        16,
        128,
    ]
    assert settings("text", data__task="short", data__short__length=20).task.length == 20


def test_declaring_a_field_again_keeps_even_the_parents_own_default():
    class Ablated(methods.SFLM):
        self_conditioning: float = 0.0

    class Half(samplers.Sphere):
        renoise: float = 0.5

    methods.register("ablated", Ablated)
    samplers.register("half", Half)
    found = settings(naming("ablated", "quickstart"), sample__name="half")
    assert found.method.self_conditioning == 0 and found.sample.sampler == Half(settle=0.99)


def test_a_backbones_subclass_inherits_its_options():
    class Wide(nets.BACKBONES["dit"]):
        ratio: int = 4

    nets.register("wide", Wide)
    nets.register("wider", type("Wider", (Wide,), {}))
    found = settings("text", model__backbone="wider", model__wide__ratio=2)
    assert found.values["model.wider.ratio"] == 2


def test_a_subclass_follows_a_parent_whose_file_ran_again(tmp_path):
    (tmp_path / "parent.py").write_text(
        "from __future__ import annotations\nimport sflm_jax\nfrom sflm_jax import methods\n"
        "from sflm_jax.options.ranges import Positive\n"
        "class Parent(methods.SFLM):\n    w: Positive = 1\n"
        "methods.register('parent', Parent)\n"
        "def get_config():\n    c = sflm_jax.default_config()\n"
        "    c.method.parent.w = 7\n    return c"
    )
    sflm_jax.default_config(tmp_path / "parent.py")
    methods.register("child", type("Child", (methods.METHODS["parent"],), {}))
    samplers.register("own", type("Own", (samplers.Sampler,), {"needs": methods.METHODS["parent"]}))
    assert settings(tmp_path / "parent.py", method__name="child").method.w == 7
    assert settings(tmp_path / "parent.py", method__name="parent", sample__name="own")


@pytest.mark.parametrize(
    ("name", "cls", "message"),
    [
        ("mine", samplers.Sampler, "must be a subclass of Method"),
        (
            "mine",
            type("Mine", (methods.SFLM,), {"__annotations__": {"draw": int}, "draw": 1}),
            "hides",
        ),
        ("my.own", methods.SFLM, "without dots"),
        ("name", methods.SFLM, "is a setting already"),
        ("mine", type("Mine", (methods.SFLM,), {"adaptive": False}), "annotate Mine.adaptive"),
        ("mine", type("Mine", (methods.SFLM,), {"__annotations__": {"x": int}}), "needs a default"),
    ],
)
def test_a_class_that_would_not_work_is_refused_when_registered(name, cls, message):
    with pytest.raises(UserError, match=message):
        methods.register(name, cls)
        sflm_jax.default_config()


@pytest.mark.parametrize("kind", REGISTRIES, ids=lambda kind: kind.kind)
def test_each_kind_of_part_turns_its_fields_into_checked_flags(kind):
    parent = kind[kind.default or next(iter(kind))]
    kind.register(
        "mine", type("Mine", (parent,), {"__annotations__": {"rate": float}, "rate": 1.0})
    )
    key = f"{kind.group}.mine.rate"
    found = settings("text", **{kind.key: "mine", key: "0.25"})
    assert found.values[key] == 0.25
    parts = [found.method, found.method.named_schedule, found.sample.sampler, found.task]
    parts.append(found.spec(found.task.codec()).network)
    assert [part.rate for part in parts if isinstance(part, kind["mine"])] == [0.25]
    with pytest.raises(UserError, match=f"{key}='fast' is not allowed"):
        settings("text", **{kind.key: "mine", key: "fast"})
    with pytest.raises(UserError, match=f"{key} would have no effect"):
        settings("text", **{key: 2})
    with pytest.raises(UserError, match=f"no {kind.kind} 'other'; choose from .*mine"):
        settings("text", **{kind.key: "other"})


# A config's parts on another model


class Sevens(methods.SFLM):
    def finish(self, net, noisy, step):
        return jnp.full_like(step.template, 7)


def test_a_configs_subclass_runs_on_its_parents_checkpoint(caplog):
    methods.register("sevens", Sevens)
    config = naming("sevens", "sudoku")
    config.method.sflm.alpha_max = 0.77
    lm = Trained(Job(config=config), SFLM_FILE).open()
    assert vars(lm.method) == vars(reference("sflm_dit")[0].method)
    assert "keeps its method.sflm.alpha_max" in caplog.text
    assert (lm.generate([[]], steps=2).tokens == 7).all()
    assert (
        type(Trained(Job(config="sudoku"), REFERENCE / "mdlm.ckpt").stored.spec.method)
        is methods.MDLM
    )
    with pytest.raises(UserError, match=r"method\.name=mdlm, which cannot change to sevens"):
        Trained(Job(config=config), REFERENCE / "mdlm.ckpt")


def test_a_subclasss_model_keeps_its_options_under_its_parent_or_a_sibling(tmp_path):
    class Inverted(methods.SFLM):
        condition_on: str = "noise"

    methods.register("inverted", Inverted)
    methods.register("sevens", Sevens)
    sflm_jax.export(SFLM_FILE, tmp_path, {"method.name": "inverted"})
    saved = vars(sflm_jax.load(tmp_path).method)
    assert saved["condition_on"] == "noise" and saved["alpha_max"]
    for name in ("sflm", "sevens"):
        assert (
            vars(Trained(Job(overrides={"method.name": name}), tmp_path).stored.spec.method)
            == saved
        )
        assert vars(settings(naming(name), train__init_from=tmp_path).method) == saved


def test_fine_tuning_adds_a_methods_new_weights_and_a_teacher_must_have_the_layout():
    class More(Student):
        def own_weights(self, key, network):
            return super().own_weights(key, network) | {"more": jnp.ones(3)}

    methods.register("more", More)
    methods.register("student", Student)
    stored = storage.read_model(SFLM_FILE)
    codec = stored.spec.codec
    for name in ("student", "more"):
        tuned = settings(naming(name), train__init_from=SFLM_FILE)
        stored = finetune.as_source(stored, tuned, codec)
        stored.params["method"]["log_weight"] += 1
    assert stored.params["method"]["log_weight"] == 2 and stored.params["method"]["more"].sum() == 3
    with pytest.raises(UserError, match="The teacher has in_place=False"):
        finetune.as_teacher(stored, tuned, tasks.Sudoku(in_place=True).codec())


def test_a_task_whose_examples_would_be_ignored_is_refused():
    with pytest.raises(UserError, match="examples would never be called"):
        tasks.register("mine", type("Mine", (tasks.Sudoku,), {"examples": lambda *_: None}))


def test_a_tasks_score_may_hold_arrays_and_its_sampling_changes_are_checked(monkeypatch):
    class Mine(tasks.Sudoku):
        def score(self, evaluation):
            monkeypatch.setattr(lm, "fill", lambda rows, options: options)
            assert evaluation.generate([[]], velocity="exact").sampler.renoise == 0
            assert evaluation.generate([[]], top_k=3).sampler.renoise == 1
            with pytest.raises(UserError, match="not allowed"):
                evaluation.generate([[]], temperature=-1)
            return tasks.Result({"share": jnp.float32(0.5)}, [{"ids": np.arange(2)}])

    trained = Trained(Job(overrides={"sample.renoise": 1}), SFLM_FILE)
    lm, own = trained.open(), trained.settings
    result = Evaluator(own.eval, Mine(), own.sample, lm.codec, lm.provenance, None)(lm)
    assert result == ({"share": 0.5}, [{"ids": [0, 1]}]) and type(result.metrics["share"]) is float


def test_fine_tuning_trains_the_method_that_a_config_names_and_else_the_sources():
    methods.register("sevens", Sevens)
    tuned = settings(naming("sevens"), train__init_from=SFLM_FILE)
    assert type(tuned.method) is Sevens and tuned.model.width == 32
    assert vars(tuned.method) == vars(reference("sflm_dit")[0].method)
    mdlm = REFERENCE / "mdlm.ckpt"
    assert settings("text", train__init_from=mdlm).method_name == "mdlm"
    assert settings(naming("sflm"), train__init_from=mdlm).method_name == "sflm"


# Schedules


@pytest.mark.parametrize("method", ["sflm", "mdlm", "duo", "flm", "candi"])
def test_a_named_schedule_composes_with_each_methods_own(method):
    codec, t = tasks.Sudoku().codec(), jnp.linspace(0, 1, 9)
    named, own = (
        settings("sudoku", method__name=method, schedule__name=x).spec(codec)
        for x in ("cosine", None)
    )
    expected = own.method.alpha(own.network, None, jnp.sin(jnp.pi / 2 * t) ** 2)
    np.testing.assert_allclose(named.method.alpha(named.network, None, t), expected, atol=1e-6)


def test_a_schedule_that_cannot_work_is_refused():
    class Deaf(methods.SFLM):
        def alpha(self, network, table, t):
            return t

    methods.register("deaf", Deaf)
    schedules.register(
        "falling", type("Falling", (schedules.Schedule,), {"__call__": lambda _, t: 1 - t})
    )
    for method, name, message in [
        ("ar", "cosine", "does not follow"),
        ("deaf", "cosine", "does not follow"),
        ("sflm", "falling", "must rise"),
    ]:
        with pytest.raises(UserError, match=message):
            settings("sudoku", method__name=method, schedule__name=name).spec(
                tasks.Sudoku().codec()
            )


def test_a_bound_refuses_a_schedule_with_jumps_but_not_a_steep_one():
    def slope(shape):
        schedule = type("Shape", (schedules.Schedule,), {"__call__": lambda _, t: shape(t)})()
        return jax.eval_shape(methods.MDLM(named_schedule=schedule).slope, net, jnp.ones(1))

    net = reference("mdlm")[0].net
    assert slope(lambda t: t**0.1).shape == (1,)
    with pytest.raises(UserError, match="without jumps"):
        slope(lambda t: 0.9 * t + 0.1 * (t > 0.5))


def test_a_loss_adds_to_an_array_by_position():
    loss = vocab.Loss(jnp.float32(6), jnp.ones((2, 3)))
    total = sum([loss, 0.5 * jnp.ones((2, 3)), jnp.ones((2, 3)) + loss])
    assert total.total == 21 and (total.by_position == 3.5).all()
    with pytest.raises(TypeError, match="shape"):
        loss + jnp.ones(())


# A method's own weights, its teacher and its extra losses


class Student(methods.SFLM):
    reads_teacher = True

    def own_weights(self, key, network):
        return {"log_weight": jnp.zeros(())}

    def training_losses(self, net, batch):
        noisy = self.corrupt(net, batch.keys, batch.tokens, batch.mask, batch.alpha)
        weights = batch.mask * jnp.exp(net.params["method"]["log_weight"])
        hidden = self.denoise(net, noisy, batch.alpha)
        loss = vocab.sum_losses(vocab.cross_entropy, net.head, hidden, weights, batch.tokens)
        read = {"teacher": batch.teacher.net.table, "ema": batch.ema.table, "raw": net.table}
        return {"loss": loss} | {name: batch.mask * table[0, 0] for name, table in read.items()}


@pytest.mark.slow
def test_a_method_trains_its_own_weights_beside_a_frozen_teacher_and_resumes_without_it(tmp_path):
    methods.register("student", Student)
    teacher_run = SMALL | {"model.width": 8, "data.seed": 5, "optimizer.name": "adamw"}
    teacher = sflm_jax.train("quickstart", tmp_path / "teacher", teacher_run)
    flags = SMALL | {
        "method.name": "student",
        "train.micro_batch_size": 2,
        "optimizer.name": "adamw",
    }
    with pytest.raises(UserError, match=r"needs --config\.train\.teacher"):
        sflm_jax.train("quickstart", tmp_path / "whole", flags)
    flags["train.teacher"] = tmp_path / "teacher"
    sflm_jax.train("quickstart", tmp_path / "whole", flags)
    sflm_jax.train("quickstart", tmp_path / "parts", flags | {"train.steps": 3})
    ema, raw = (sflm_jax.load(tmp_path / "parts", ema=x).net.table[0, 0] for x in (True, False))
    shutil.rmtree(tmp_path / "teacher")
    lm = sflm_jax.train("quickstart", tmp_path / "parts", flags)

    lines = logged(tmp_path / "parts")
    assert [line["loss"] for line in lines] == [line["loss"] for line in logged(tmp_path / "whole")]
    np.testing.assert_allclose([x["loss_teacher"] for x in lines], teacher.net.table[0, 0], 1e-5)
    np.testing.assert_allclose([lines[3]["loss_ema"], lines[3]["loss_raw"]], [ema, raw], 1e-5)
    assert lm.provenance.seen.keys() > teacher.provenance.seen.keys()
    # The loss is positive, so Adam lowers its weight by the learning rate at each step.
    sflm_jax.export(tmp_path / "parts", tmp_path / "export")
    weight = sflm_jax.load(tmp_path / "export", ema=False).net.params["method"]["log_weight"]
    assert weight == pytest.approx(-4 * 5e-3, rel=0.1)


# Samplers


@pytest.mark.slow
def test_a_sampler_is_chosen_when_sampling_and_its_passes_are_counted():
    class Twice(samplers.Sampler):
        share: float = 0.5

        def step(self, method, net, noisy, step):
            middle = step.alpha + self.share * (step.next_alpha - step.alpha)
            noisy = method.step(net, noisy, step._replace(next_alpha=middle))
            noisy = method.clamp(net, noisy, step.template)
            return method.step(net, noisy, step._replace(alpha=middle))

    samplers.register("twice", Twice)
    lm = reference("sflm_dit")[0]
    net, keys = dataclasses.replace(lm.net, schedule_table=None), jax.random.key(0)[None]
    run = functools.partial(
        samplers.integrate, method=lm.method, net=net, template=jnp.full((1, 24), FREE), keys=keys
    )
    halved, fine = run(Twice(), steps=2), run(samplers.Sampler(), steps=4)
    again = run(samplers.Sampler(), steps=2)
    assert halved.passes == 3 and np.abs(halved.state.z - again.state.z).max() > 1e-3
    # Two half steps are the first two of twice as many steps.
    step = methods.Step(
        fine.tokens * 0 + FREE,
        keys,
        vocab.Decoding(),
        *lm.method.alpha(net.network, None, lm.method.sampling_times(4, 24))[2:4, None],
        4,
    )
    third = jax.jit(lambda state: lm.method.step(lm.method.for_sampling(net), state, step))(
        halved.state
    )
    np.testing.assert_allclose(third.z, fine.state.z, atol=1e-4)
    assert lm.options("twice", share=0.25).sampler == Twice(share=0.25)
    with pytest.raises(UserError, match=r"no setting shares"):
        lm.options("twice", shares=1)


@pytest.mark.slow
def test_a_step_inside_a_branch_and_a_guess_for_display_change_no_sample():
    class Branching(methods.SFLM):
        def step(self, net, noisy, step):
            moved = functools.partial(super().step, net, noisy, step)
            return jax.lax.cond(step.alpha[0] >= 0, moved, lambda: noisy)

        def guess(self, net, noisy, step):
            return jnp.zeros_like(step.template), jnp.ones(step.template.shape)

    lm = reference("sflm_dit")[0]
    arguments = (lm.net, jnp.full((1, 24), FREE), jax.random.key(0)[None], 3)
    ours, usual = (
        samplers.integrate(samplers.Sphere(commit=0.9), method, *arguments)
        for method in (Branching(**vars(lm.method)), lm.method)
    )
    assert (ours.tokens == usual.tokens).all() and usual.passes == 3


@pytest.mark.slow
def test_passes_at_the_start_count_and_unwritten_positions_are_an_error():
    class Warm(samplers.Sampler):
        def start(self, method, net, step):
            return method.step(net, method.start(net, step), step)

        def times(self, method, steps, length):
            return jnp.linspace(0, 1, steps + 1)

    samplers.register("warm", Warm)
    assert reference("sflm_dit")[0].generate([[]], sampler="warm", steps=1).passes == 2
    with pytest.raises(UserError, match="before it had written every position"):
        reference("ar")[0].generate([[]], sampler="warm", steps=1)


@pytest.mark.parametrize("name", ["sflm_dit", "mdlm", "duo", "flm", "candi"])
def test_recording_a_trajectory_makes_no_second_pass(name, monkeypatch):
    lm, calls = reference(name)[0], []
    original = nets.Net.__call__
    monkeypatch.setattr(nets.Net, "__call__", lambda *x: calls.append(1) or original(*x))
    arguments = (lm.options().sampler, lm.method, lm.net, jnp.full((1, 23), FREE))
    jax.eval_shape(lambda: samplers.integrate(*arguments, jax.random.key(0)[None], 3, record=True))
    assert len(calls) == 2  # The scan's step, and the last one.


@pytest.mark.slow
def test_the_sampler_and_logits_work_under_jit_grad_jvp_and_vmap():
    lm, theirs = reference("sflm_dit")
    start, keys = jnp.asarray(theirs["noisy"][:1]), jax.random.key(0)[None]
    direction, template = jnp.roll(start, 1, -1), jnp.full((1, 24), FREE)

    def through(shift):
        initial = start + shift * direction
        state = samplers.integrate(
            samplers.Sampler(), lm.method, lm.net, template, keys, 3, initial=initial
        ).state
        return jnp.sin(lm.logits(state.z, jnp.full(1, 0.1) + shift)).sum()

    below, above = jax.jit(jax.vmap(through))(jnp.array([-1e-3, 1e-3]))
    slopes = jax.jit(lambda: (jax.grad(through)(0.0), jax.jvp(through, (0.0,), (1.0,))[1]))()
    np.testing.assert_allclose(slopes, (above - below) / 2e-3, rtol=0.02)
    assert abs(slopes[0]) > 0.1


@pytest.mark.parametrize(
    ("typed", "names"),
    [("mine", ("mine",)), ("a,b-2", ("a", "b-2")), ("(a,)", ("a",)), ("['a']", ("a",)), ("()", ())],
)
def test_names_in_a_flag_need_no_quotes(typed, names):
    assert settings("text", eval__metrics=Flag(typed)).eval.metrics == names
