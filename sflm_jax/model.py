"""`LanguageModel`: a trained model of any method, ready to sample."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int
from tqdm.auto import tqdm

from sflm_jax import randomness, sampling, storage
from sflm_jax.data import SudokuCodec
from sflm_jax.errors import UserError
from sflm_jax.methods import Method
from sflm_jax.methods.base import Moves
from sflm_jax.nets import Net
from sflm_jax.nets.settings import Precision
from sflm_jax.options import parsing
from sflm_jax.prompts import Prompt, Template, templates
from sflm_jax.recipes import spelled_out
from sflm_jax.runtime import devices, paths, platforms, sharding
from sflm_jax.runtime.sharding import MeshSettings
from sflm_jax.samples import SampleOptions, Samples

Rows = Sequence[Template] | np.ndarray  # Templates, or bare ids [batch, length] with FREE.


class LanguageModel:
    def __init__(
        self, stored: storage.StoredModel, mesh: Mesh | MeshSettings | None = None
    ) -> None:
        self.spec, self.step, self.weights = stored.spec, stored.step, stored.weights
        self.provenance = stored.provenance
        self.method, self.codec = stored.spec.method, stored.spec.codec
        if not isinstance(mesh, Mesh):
            share = 4 * stored.spec.network.size() / devices.memory()
            mesh = sharding.make_mesh(mesh or MeshSettings(), share)
        self.mesh = mesh
        params, self.learned = sharding.put_weights(
            (stored.params, stored.learned), self.mesh, stored.spec.network.splits
        )
        self.net = Net.bind(stored.spec.network, params)
        saved = stored.settings.get("sample", {})
        self.sampler = {key: saved[key] for key in Moves._fields if saved.get(key)}

    def __repr__(self) -> str:
        return (
            f"LanguageModel({self.spec.method_name}, {self.spec.model.backbone}, "
            f"{self.spec.network.size():,} parameters, "
            f"{self.weights} weights of step {self.step:,})"
        )

    def computing(self) -> contextlib.AbstractContextManager[None]:
        return devices.computing(self.mesh, self.spec.model.dtype)

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        initial: ArrayLike | None = None,
        trajectory: bool = False,
        **options: Any,
    ) -> Samples:
        """Completes each prompt. `SampleOptions` lists the other keywords.

        A prompt is text, or a sequence of token ids, pieces of text and None for each position
        to fill in; an empty one samples unconditionally. `initial` takes the place of the starting
        noise, in the form that `logits` takes. `trajectory` records the guess at each step.

        `self.sampler` has the model's own defaults, and naming a `velocity` asks for the ODE.
        """
        implied = spelled_out({"sample": options}).items()
        named = {key.removeprefix("sample."): value for key, value in implied}
        settings = parsing.build(SampleOptions, self.sampler | named)
        return self.fill(self.templates(prompts, settings), settings, initial, trajectory)

    def templates(
        self, prompts: Iterable[Prompt], options: SampleOptions, names: Sequence[str] | None = None
    ) -> Rows:
        """`names` are for error messages, such as "prompts.txt, line 5"."""
        length = options.length or self.codec.length
        if not 2 <= length <= self.codec.length:
            raise UserError(f"length={length} must be from 2 to {self.codec.length}, as trained.")
        return templates(self.codec, prompts, length, infills=self.method.infills, names=names)

    def solve(self, puzzles: Iterable[str], **options: Any) -> list[str]:
        """The model's solution to each Sudoku puzzle, as digits. Takes `generate`'s options."""
        if not isinstance(self.codec, SudokuCodec):
            raise UserError(f"solve needs a Sudoku model; this one's task is {self.codec.task}.")
        return self.generate(puzzles, **options).text

    def logits(self, noisy: ArrayLike, alpha: ArrayLike | None = None) -> Float[Array, "b l v"]:
        """The backbone's output for the method's own input, at signal levels of shape [batch].

        S-FLM takes points [batch, length, width]; FLM and CANDI take noisy one-hot vectors
        [batch, length, vocabulary]; the others take ids [batch, length]. AR needs no alpha.
        """
        noisy = self._checked(noisy, "noisy")
        if alpha is None and self.net.network.wiring.conditioned:
            raise UserError("This method needs alpha, the signal level of each sequence.")
        alpha = np.asarray(1 if alpha is None else alpha, np.float32)
        if alpha.shape not in ((), noisy.shape[:1]):
            raise UserError(f"alpha has shape {alpha.shape}; it should be ({len(noisy)},).")
        with self.computing():
            return _logits(self.method, self.net, noisy, np.broadcast_to(alpha, len(noisy)))

    def fill(
        self,
        rows: Rows,
        options: SampleOptions,
        initial: ArrayLike | None = None,
        trajectory: bool = False,
    ) -> Samples:
        """Generates the FREE positions of the rows."""
        used = [row if isinstance(row, Template) else Template(row) for row in rows]
        length = len(used[0].row) if used else options.length or self.codec.length
        given = np.array([template.row for template in used], np.int32).reshape(-1, length)
        if initial is not None:
            if self.net.network.wiring.causal:
                raise UserError("This method starts from no noise, so it takes no `initial`.")
            initial = self._checked(initial, "initial", given.shape)
        integrate = functools.partial(self._integrate, given, options, initial, trajectory)
        tokens, passes, frames = integrate(np.arange(len(used)))
        if again := [i for i, one in enumerate(used) if one.needs_fallback(self.codec, tokens[i])]:
            for i in again:
                used[i] = used[i].fallback or used[i]
                given[i] = used[i].row
            tokens[again], more_passes, new_frames = integrate(np.array(again))
            passes[again] += more_passes
            for old, new in zip(frames or (), new_frames or (), strict=True):
                old[again] = new
        text = [one.text(self.codec, row) for one, row in zip(used, tokens, strict=True)]
        return Samples(text, tokens, passes, frames, given, self.codec)

    def _integrate(
        self,
        rows: Int[np.ndarray, "b l"],
        options: SampleOptions,
        initial: np.ndarray | None,
        trajectory: bool,
        chosen: Int[np.ndarray, " n"],
    ) -> tuple[np.ndarray, np.ndarray, Any]:
        """The tokens, passes and frames of the chosen rows."""
        learned = self.learned if options.schedule == "learned" else None
        integrate = functools.partial(sampling.integrate, self.method, self.net, learned)
        decoding, moves, parts = options.decoding(), options.moves(), []
        for among_chosen, real in self.batches(len(chosen), rows.shape[1], options.batch_size):
            index = chosen[among_chosen].astype(np.int32)
            batch = (index, rows[index], None if initial is None else initial[index])
            with self.computing():
                places, template, first = sharding.put_batch(batch, self.mesh)
                keys = randomness.seeded_keys(np.uint32(options.seed), places)
                out = integrate(template, keys, decoding, options.steps, first, moves, trajectory)
            fetched = jax.tree.map(sharding.fetch, (out.tokens, out.passes, out.frames))
            parts.append(jax.tree.map(operator.itemgetter(real), fetched))
        empty = [(rows, np.zeros(0, int), None)]
        return jax.tree.map(lambda *x: np.concatenate(x), *parts or empty)

    def batches(
        self, count: int, length: int, most: int | None
    ) -> Iterator[tuple[Int[np.ndarray, " b"], Bool[np.ndarray, " b"]]]:
        """Equal batches of the indices below `count`, and which of them are not padding.

        Sizes are rounded up a little, so that few different ones are ever compiled.
        """
        shards = sharding.batch_shards(self.mesh)
        positions = platforms.current().sampling_positions
        limit = max(most // shards if most else positions // length, 1)
        each = max(math.ceil(count / shards), 1)
        even = math.ceil(each / math.ceil(each / limit))
        grain = 1 << max(even.bit_length() - 3, 0)
        size = min(math.ceil(even / grain) * grain, limit) * shards
        quiet = None if devices.is_leader() else True
        for start in tqdm(range(0, count, size), unit="batch", leave=False, delay=2, disable=quiet):
            index = np.arange(start, start + size, dtype=np.int32)
            yield np.minimum(index, count - 1), index < count

    def _checked(self, noisy: ArrayLike, name: str, leading: tuple[int, ...] = ()) -> np.ndarray:
        array, last = np.asarray(noisy), self.method.noisy_shape(self.net.network)
        if array.ndim < 2 or array.shape != (leading or array.shape[:2]) + last:
            wanted = ", ".join(map(str, (leading or ("batch", "length")) + last))
            raise UserError(f"{name} has shape {array.shape}; it should be ({wanted}).")
        if last:
            return array.astype(np.float32)
        rows = len(self.net.table)
        if array.dtype.kind not in "iu" or not ((array >= 0) & (array < rows)).all():
            raise UserError(f"{name} must hold whole token ids from 0 to {rows - 1}.")
        return array.astype(np.int32)


@devices.jit(static_argnames="method")
def _logits(method: Method, net: Net, noisy: Array, alpha: Array) -> Float[Array, "b l v"]:
    return method.logits(net, noisy, alpha)


def load(
    path: paths.PathLike,
    ema: bool = True,
    *,
    precision: Precision | None = None,
    method_options: Mapping[str, Any] | None = None,
) -> LanguageModel:
    """Opens a run, an export, an authors' .ckpt, or hf://owner/repo/file.

    `ema` chooses the averaged weights over the raw ones. `method_options` overrides what the file
    says of its method, such as FLM's caps.
    """
    devices.cache_compilations()
    stored = storage.read_model(path, ema=ema)
    spec = stored.spec
    model = dataclasses.asdict(spec.model) | ({"precision": precision} if precision else {})
    method = dataclasses.asdict(spec.method) | dict(method_options or {})
    spec = dataclasses.replace(
        spec,
        model=parsing.build(type(spec.model), model),
        method=parsing.build(type(spec.method), method),
    )
    return LanguageModel(dataclasses.replace(stored, spec=spec))
