"""Imports the Lightning checkpoints of the paper's authors, for all six methods."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath
from flax import traverse_util

from sflm_jax import data, parsing, schedules
from sflm_jax.errors import UserError
from sflm_jax.methods import method_class
from sflm_jax.nets import ModelSettings, Params
from sflm_jax.storage.spec import ModelSpec, StoredModel
from sflm_jax.storage.torch_zip import Record, Tensor, TorchZip

_METHODS = {"sfm": "sflm", "duo_base": "duo"} | {
    n: n for n in ("ar", "mdlm", "duo", "flm", "candi")
}

# Their names to ours. A layer's `weight` is its kernel, and a norm's is its scale.
_TOP = {
    "sphere_embed.weight": "table",
    "vocab_embed.embedding": "table",
    "sigma_map.mlp.0": "noise.up",
    "sigma_map.mlp.2": "noise.down",
    "output_layer.norm_final.weight": "norm.scale",
    "output_layer.adaLN_modulation": "modulation",
    "output_layer.linear.weight": "head_kernel",
    "output_layer.linear.bias": "head_bias",
    "lm_head.weight": "head_kernel",
    "sz": "head_gain",
}
_BLOCK = {
    "norm1.weight": "norm1.scale",
    "norm2.weight": "norm2.scale",
    "attn_qkv": "qkv",
    "attn_out": "attention_out",
    "att_out": "attention_out",
    "mlp.0": "mlp_in",
    "c_fc": "mlp_in",
    "mlp.2": "mlp_out",
    "adaLN_modulation": "modulation",
    "alpha_modulation": "modulation",
    "s_fc": "mlp_gain",
    "sqk": "qk_gain",
    "attn_alpha": "attention_rate",
    "mlp_alpha": "mlp_rate",
}

# Options of theirs that no released run changes. Another value would give wrong samples here.
_FIXED = {
    "algo.T": 0,
    "algo.temp": 1.0,
    "algo.mixed_coeff": 0.5,
    "algo.step_size": 1.0,
    "algo.min_percentile": 0.01,
    "algo.max_percentile": 0.25,
    "algo.pure_continuous": False,
    "algo.use_percentile_scheduling": True,
    "algo.is_embed": False,
    "algo.t_min": 0.0,
    "algo.t_max": 1.0,
    "model.mlp_type": "gelu",
    "model.use_time_token": False,
    "model.use_original_rope": True,
    "noise.eps": 1e-3,
}
_BASELINE_FIXED = {"noise.type": "log-linear", "noise.alpha_min": None, "noise.alpha_max": None}


def read(path: epath.Path, *, ema: bool) -> StoredModel:
    try:
        with path.open("rb") as file:
            return _import(TorchZip(file), ema)
    except UserError as error:
        raise UserError(f"Cannot load {path}: {str(error).rstrip('.')}.") from error
    except Exception as error:  # A pickle can fail in any way.
        raise UserError(
            f"Cannot load {path}: it is cut short, damaged, or not a Lightning checkpoint of the "
            f"S-FLM authors ({type(error).__name__}: {str(error)[:200]})."
        ) from error


def _import(archive: TorchZip, ema: bool) -> StoredModel:
    saved = archive.content
    config = parsing.flatten(_plain(saved["hyper_parameters"]["config"]))
    state = {name.replace("_orig_mod.", ""): value for name, value in saved["state_dict"].items()}
    tensors: dict[str, Tensor] = {
        name.removeprefix("backbone."): tensor
        for name, tensor in state.items()
        if name.startswith("backbone.") and not name.endswith("inv_freq")
    }
    if ema:
        if not saved.get("ema"):
            raise UserError("it has no EMA weights; load it with ema=False")
        tensors = dict(zip(tensors, saved["ema"]["shadow_params"], strict=True))

    learned = None
    if "noise.has_schedule" in state and archive.read(state["noise.has_schedule"]):
        table = archive.read(state["noise.alpha_vals"])[::-1]  # Their time runs the other way.
        learned = np.interp(schedules.GRID, np.linspace(0, 1, len(table)), table).astype(np.float32)
    spec = _spec(config, "sarch" if "sz" in tensors else "dit")
    return StoredModel(
        spec=spec,
        params=convert_params(
            {name: archive.read(t) for name, t in tensors.items()}, spec.model.heads
        ),
        learned=learned,
        weights="ema" if ema else "raw",
        step=int(saved["global_step"]),
    )


def _plain(node: Any) -> Any:
    """An OmegaConf tree as dictionaries. Lists are left alone: nothing here reads one."""
    if isinstance(node, Record) and node.state:
        node = node.state.get("_content", node.state.get("_val"))
    return {key: _plain(value) for key, value in node.items()} if isinstance(node, dict) else node


def _spec(config: Mapping[str, Any], backbone: str) -> ModelSpec:
    if (name := _METHODS.get(config["algo.name"])) is None:
        raise UserError(f"its method {config['algo.name']!r} is not one of {', '.join(_METHODS)}")
    fixed = _FIXED | ({} if name in ("sflm", "flm") else _BASELINE_FIXED)
    fixed |= {"algo.time_conditioning": name not in ("ar", "mdlm")}
    for key, value in fixed.items():
        if config.get(key, value) != value:
            raise UserError(f"it has {key}={config[key]!r}, and only {value!r} is implemented")

    options = {"sflm": _sflm_options, "flm": _flm_options}.get(name, lambda _: {})(config)
    model = {
        "backbone": backbone,
        "width": config["model.hidden_size"],
        "depth": config["model.n_blocks"],
        "heads": config["model.n_heads"],
        "condition_width": config["model.cond_dim"],
        "dropout": config["model.dropout"],
    }
    return ModelSpec(
        method_name=name,
        method=parsing.build(method_class(name), options, f"method.{name}."),
        model=parsing.build(ModelSettings, model, "model."),
        codec=_codec(config),
    )


def _sflm_options(config: Mapping[str, Any]) -> dict[str, Any]:
    low, high = max(config["noise.alpha_min"] or 0, 1e-3), config["noise.alpha_max"] or 1.0
    inverted = config["algo.invert_time_convention"]  # Their schedule is then the share of noise.
    return {
        "alpha_min": 1 - high if inverted else low,
        "alpha_max": 1 - low if inverted else high,
        "shape": {"log-linear": "linear", "cosine-squared": "cosine"}[config["noise.type"]],
        "adaptive": bool(config.get("noise.adaptive")),
        "condition_on": "noise" if inverted else "signal",
    }


def _flm_options(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "attention_cap": config.get("model.softcap") or None,
        "logit_cap": config.get("algo.cap_value") or None,
    }


def _codec(config: Mapping[str, Any]) -> data.Codec:
    tokenizer = config["data.tokenizer_name_or_path"]
    if tokenizer == "sudoku":
        return data.SudokuCodec(size=9, in_place=False, length=config["model.length"])
    is_pairs = "gsm" in str(config["data.train"]).lower()
    settings = data.DataSettings(
        task="pairs" if is_pairs else "text",
        tokenizer="openai-community/gpt2" if tokenizer == "gpt2" else tokenizer,
        length=config["model.length"],
        separator=config.get("data.separator", "\\n"),  # A backslash and an n, not a newline.
    )
    return data.make_codec(settings)


def convert_params(arrays: dict[str, np.ndarray], heads: int) -> Params:
    flat: dict[str, np.ndarray] = {}
    layers: dict[str, dict[int, np.ndarray]] = {}
    for name, array in arrays.items():
        block = re.fullmatch(r"blocks\.(\d+)\.(.+)", name)
        ours = _rename(block[2], _BLOCK) if block else _rename(name, _TOP)
        array = np.ascontiguousarray(array.T if ours.endswith("kernel") else array, np.float32)
        if block:
            layers.setdefault(f"blocks.{ours}", {})[int(block[1])] = array
        else:
            flat[ours] = array
    flat |= {name: np.stack([each[i] for i in sorted(each)]) for name, each in layers.items()}
    if "blocks.query.kernel" in flat:
        parts = [flat.pop(f"blocks.{name}.kernel") for name in ("query", "key", "value")]
        flat["blocks.qkv.kernel"] = np.concatenate(parts, -1)
    qkv = flat["blocks.qkv.kernel"]  # Their columns go (q/k/v, head); ours go (head, q/k/v).
    by_head = qkv.reshape(*qkv.shape[:2], 3, heads, -1).swapaxes(2, 3)
    flat["blocks.qkv.kernel"] = by_head.reshape(qkv.shape)
    return traverse_util.unflatten_dict(flat, ".")


def _rename(name: str, names: dict[str, str]) -> str:
    layer, _, leaf = name.rpartition(".")
    return names.get(name) or f"{names.get(layer, layer)}.{leaf.replace('weight', 'kernel')}"
