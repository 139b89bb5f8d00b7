"""GPT-2's forward pass in float32, to compute next-token losses from the hub's files."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import safetensors
from jaxtyping import Array, ArrayLike, Float, Int

from sflm_jax.errors import UserError
from sflm_jax.inputs.tokenizer_versions import Encoder, to_format_1
from sflm_jax.runtime import devices, hub

FILES = ("config.json", "tokenizer.json", "model.safetensors")
HEAD_TILE = 256  # Positions whose logits exist at once: 51 MB for GPT-2's vocabulary.

# What the forward pass implements. These are also the defaults of a config that omits them.
_ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}

Weights = dict[str, Array]  # Under the names that the hub's files use.


class GPT2:
    """A model of the GPT-2 family, from a local folder or else from the Hugging Face hub."""

    def __init__(self, name: str) -> None:
        try:
            config = json.loads(_find(name, "config.json").read_text())
            for key, supported in _ARCHITECTURE.items():
                if config.get(key, supported) != supported:
                    raise UserError(f"its {key} is {config[key]!r}, not {supported!r}")
            saved = to_format_1(_find(name, "tokenizer.json").read_text("utf-8"))
            self.tokenizer = Encoder(json.loads(saved), match_special=True)
            if self.tokenizer.library.get_vocab_size() > config["vocab_size"]:
                raise UserError("its tokenizer has more tokens than its embedding table")
            # `outer` holds the embeddings and the last norm.
            self.outer, self.blocks = _read_weights(_find(name, "model.safetensors"), config)
            self.eos, self.heads = config["eos_token_id"], config["n_head"]
            self.context = config["n_positions"]
        except (ValueError, KeyError, safetensors.SafetensorError) as error:
            cause = f"its config.json lacks {error}" if isinstance(error, KeyError) else str(error)
            raise UserError(
                f"Cannot load the judge {name!r}: {cause.rstrip('.')}.\nName a GPT-2 model on the "
                f"Hugging Face hub, or a folder that holds its {', '.join(FILES)}. On a machine "
                "with a network, this makes one: hf download openai-community/gpt2-large "
                f"{' '.join(FILES)} --local-dir gpt2-large"
            ) from error

    def next_token_nll(self, tokens: Int[ArrayLike, "b l"]) -> Float[Array, "b l-1"]:
        """-ln p(token | those before it). Attention is causal, so right padding is harmless."""
        # Accelerators otherwise round the inputs of a float32 matmul to fewer bits.
        with jax.default_matmul_precision("highest"):
            hidden = _embed(self.outer, tokens)
            # One compiled block serves all; a scan would need a stacked copy of the weights.
            for block in self.blocks:
                hidden = _block(block, hidden, self.heads)
            return _head_nll(self.outer, hidden, jnp.roll(tokens, -1, axis=1))[:, :-1]


def _find(name: str, file: str) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        if not (folder / file).is_file():
            raise UserError(f"the folder has no {file}")
        return folder / file
    with hub.explained(f"{name}/{file}", f"eval.judge to a folder with its {', '.join(FILES)}"):
        return hub.download(name, file)


def _read_weights(path: Path, config: dict) -> tuple[Weights, list[Weights]]:
    width = config["n_embd"]
    inner = config.get("n_inner") or 4 * width
    outer_shapes = {
        "wte.weight": (config["vocab_size"], width),
        "wpe.weight": (config["n_positions"], width),
        "ln_f.weight": (width,),
        "ln_f.bias": (width,),
    }
    block_shapes: dict[str, tuple[int, ...]] = {}
    for layer, shape in {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, inner),
        "mlp.c_proj": (inner, width),
    }.items():
        block_shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[-1:]}

    with safetensors.safe_open(path, "flax") as file:
        stored = {key.removeprefix("transformer."): key for key in file.keys()}  # noqa: SIM118

        def read(prefix: str, shapes: dict[str, Any]) -> Weights:
            weights = {}
            for key, shape in shapes.items():
                name = prefix + key
                if name not in stored or (weight := file.get_tensor(stored[name])).shape != shape:
                    raise UserError(f"its weights have no {name} of shape {shape}")
                weights[key] = weight.astype(jnp.float32)
            return weights

        outer = read("", outer_shapes)
        return outer, [read(f"h.{index}.", block_shapes) for index in range(config["n_layer"])]


def _norm(weights: Weights, name: str, x: Float[Array, "b l d"]) -> Float[Array, "b l d"]:
    x = jax.nn.standardize(x - x.mean(-1, keepdims=True), epsilon=1e-5)
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _dense(weights: Weights, name: str, x: Float[Array, "b l i"]) -> Float[Array, "b l o"]:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


@jax.jit
def _embed(weights: Weights, tokens: Int[Array, "b l"]) -> Float[Array, "b l d"]:
    return weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]


@devices.jit(static_argnames="heads")
def _block(weights: Weights, x: Float[Array, "b l d"], heads: int) -> Float[Array, "b l d"]:
    qkv = _dense(weights, "attn.c_attn", _norm(weights, "ln_1", x))
    query, key, value = jnp.unstack(qkv.reshape(*x.shape[:2], 3, heads, -1), axis=2)
    attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
    x += _dense(weights, "attn.c_proj", attended.reshape(x.shape))
    inner = jax.nn.gelu(_dense(weights, "mlp.c_fc", _norm(weights, "ln_2", x)), approximate=True)
    return x + _dense(weights, "mlp.c_proj", inner)


@devices.jit
def _head_nll(
    weights: Weights, hidden: Float[Array, "b l d"], targets: Int[Array, "b l"]
) -> Float[Array, "b l"]:
    def nll(position: tuple[Float[Array, " d"], Int[Array, ""]]) -> Float[Array, ""]:
        state, target = position
        logits = weights["wte.weight"] @ state
        return jax.nn.logsumexp(logits) - logits[target]

    states = _norm(weights, "ln_f", hidden).reshape(targets.size, -1)
    return jax.lax.map(nll, (states, targets.ravel()), batch_size=HEAD_TILE).reshape(targets.shape)
