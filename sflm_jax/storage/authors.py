"""Imports the Lightning checkpoints of the paper's authors, for all six methods."""

import re
from typing import Any

import numpy as np
from etils import epath

from sflm_jax import schedules
from sflm_jax.errors import UserError
from sflm_jax.nets import Params
from sflm_jax.options import parsing
from sflm_jax.storage.spec import ModelSpec, StoredModel
from sflm_jax.storage.torch_zip import Record, Tensor, TorchZip
from sflm_jax.tasks.authors import training_data

_METHODS = {"sfm": "sflm", "duo_base": "duo"}
_METHODS |= {name: name for name in ("ar", "mdlm", "duo", "flm", "candi")}

# The authors' weight names, and ours. A layer's `weight` is its kernel, and a norm's is its scale.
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

# Options that each method reads and no released run changes. Another value would give wrong
# samples here. A file that lacks one is older than the option, and so has this value.
_TIMED = {"algo.T": 0, "algo.time_conditioning": True, "noise.eps": 1e-3}
_LINEAR = _TIMED | {"noise.type": "log-linear", "noise.alpha_min": None, "noise.alpha_max": None}
_DISCRETE = _LINEAR | {"algo.causal_attention": False, "model.softcap": 0}
_FIXED: dict[str, dict[str, Any]] = {
    "sflm": _TIMED | {"model.mlp_type": "gelu", "model.use_time_token": False},
    "ar": {"algo.causal_attention": True},
    "mdlm": _DISCRETE | {"algo.time_conditioning": False},
    "duo": _DISCRETE,
    "flm": {"algo.time_conditioning": True, "algo.t_min": 0, "algo.t_max": 1},
    "candi": {
        **_LINEAR,
        "algo.temp": 1,
        "algo.mixed_coeff": 0.5,
        "algo.step_size": 1,
        "algo.min_percentile": 0.01,
        "algo.max_percentile": 0.25,
        "algo.pure_continuous": False,
        "algo.use_percentile_scheduling": True,
        "algo.is_embed": False,
        "model.use_original_rope": True,
    },
}
_TRAINING_ONLY = ("learnable_loss_weighting.", "sigma_map_prime.")  # FLM's; no sampler uses them.


class _Config:
    """A pickled OmegaConf tree, by dotted key. Only the keys that are looked up are checked."""

    def __init__(self, root: Any) -> None:
        self._root = root

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise UserError(f"its config has no {key}")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        node, path = self._root, key.split(".")
        for name in path:
            if not isinstance(node := _content(node), dict) or name not in node:
                return default
            node = node[name]
        value = _content(node)
        if isinstance(value, str) and (link := re.fullmatch(r"\$\{(\.*)([\w.]+)\}", value)):
            # Each leading dot goes up one level; with none, the key starts at the root.
            return self[".".join([*path[: -len(link[1])], link[2]])]
        if not isinstance(value, str | int | float | None):
            raise UserError(f"its {key} is neither a number nor text")
        if "${" in str(value):
            raise UserError(f"its {key} is {value!r}, which only their code can compute")
        return value


def _content(node: Any) -> Any:
    if isinstance(node, Record) and isinstance(node.state, dict):
        return node.state.get("_content", node.state.get("_val", node))
    return node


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
    config = _Config(saved["hyper_parameters"]["config"])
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
    arrays = {k: archive.read(t) for k, t in tensors.items() if not k.startswith(_TRAINING_ONLY)}

    table: Any = None
    if "noise.has_schedule" in state and archive.read(state["noise.has_schedule"]):
        table = archive.read(state["noise.alpha_vals"])[::-1]  # Their time runs the other way.
        table = np.interp(schedules.GRID, np.linspace(0, 1, len(table)), table).astype(np.float32)
    codec, settings, provenance = training_data(config)
    spec = ModelSpec(_model_settings(config, "sarch" if "sz" in tensors else "dit"), codec)
    return StoredModel(
        spec=spec,
        params=convert_params(arrays, spec.model.heads),
        schedule_table=table,
        weights="ema" if ema else "raw",
        step=int(saved["global_step"]),
        settings=settings,
        provenance=provenance,
    )


def _model_settings(config: _Config, backbone: str) -> dict[str, Any]:
    if (name := _METHODS.get(config["algo.name"])) is None:
        raise UserError(f"its method {config['algo.name']!r} is not one of {', '.join(_METHODS)}")
    for key, value in _FIXED[name].items():
        found = config.get(key, value)
        # Older configs, inherited from Duo, say eps: 0 while their code hard-codes 1e-3.
        if found != value and (key, found) != ("noise.eps", 0):
            raise UserError(f"it has {key}={found!r}, and only {value!r} is implemented")

    options = {"sflm": _sflm_options, "flm": _flm_options}.get(name, lambda _: {})(config)
    model = {
        "backbone": backbone,
        "width": config["model.hidden_size"],
        "depth": config["model.n_blocks"],
        "heads": config["model.n_heads"],
        "condition_width": config["model.cond_dim"],
        "dropout": config.get("model.dropout", 0.0),
    }
    return parsing.flatten({"method": {"name": name, name: options}, "model": model})


def _sflm_options(config: _Config) -> dict[str, Any]:
    low, high = max(config.get("noise.alpha_min") or 0, 1e-3), config.get("noise.alpha_max") or 1.0
    adaptive = bool(config.get("noise.adaptive"))
    # With the inverted convention, their schedule gives the share of noise. Older files lack the
    # option: they are inverted unless they have the adaptive schedule.
    inverted = config.get("algo.invert_time_convention", not adaptive)
    shapes, kind = {"log-linear": "linear", "cosine-squared": "cosine"}, config.get("noise.type")
    return {
        "alpha_min": 1 - high if inverted else low,
        "alpha_max": 1 - low if inverted else high,
        "shape": shapes.get(kind or "log-linear", kind),
        "adaptive": adaptive,
        "condition_on": "noise" if inverted else "signal",
    }


def _flm_options(config: _Config) -> dict[str, Any]:
    # The FLM paper's own code (david3684/flm) calls its network ddit, and hard-codes both caps.
    attention, logits = (50, 30) if config.get("model.type") == "ddit" else (None, None)
    return {
        "attention_cap": config.get("model.softcap", attention) or None,
        "logit_cap": config.get("algo.cap_value", logits) or None,
    }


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
    return parsing.unflatten(flat)


def _rename(name: str, names: dict[str, str]) -> str:
    layer, _, leaf = name.rpartition(".")
    return names.get(name) or f"{names.get(layer, layer)}.{leaf.replace('weight', 'kernel')}"
