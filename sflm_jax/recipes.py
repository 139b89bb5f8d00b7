"""Groups of settings that `--config.recipe=NAME` lays over any config."""

from typing import Any

RECIPES: dict[str, dict[str, Any]] = {
    "paper": {
        "optimizer.name": "adamw",
        "method.sflm.self_conditioning": 0.0,
        "sample.velocity": "exact",
        "sample.renoise": 0.0,
        "sample.commit": None,
    },
    # The winner of docs/ablation.md. It leaves the data, the model's size and the rate alone.
    "best": {
        "optimizer.name": "muon",
        "method.sflm.self_conditioning": 0.5,
        "sample.velocity": "stochastic",
        "sample.renoise": 1.0,
        "sample.commit": 0.999,
    },
}
