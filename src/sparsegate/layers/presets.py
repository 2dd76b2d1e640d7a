"""The published methods, as settings of `MoEConfig`. docs/presets.md explains each."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

_SHAZEER = {
    "top_k": 4,
    "activation": "relu",
    "balance_loss": 0.0,
    "z_loss": 0.0,
    "importance_loss": 0.1,
    "load_loss": 0.1,
}
_SMALL_INIT = {"init_scale": 0.1, "init_cutoff": 2.0}
_CLARK = {"num_experts": 64, "top_k": 1, "activation": "relu", "capacity_factor": 2.0, "z_loss": 0.0}

_PRESETS: dict[str, dict[str, Any]] = {
    "jacobs": {"num_experts": 4, "top_k": None, "activation": "relu", "balance_loss": 0.0, "z_loss": 0.0},
    "shazeer": {**_SHAZEER, "router": "noisy", "num_experts": 256},
    "shazeer-hierarchical": {**_SHAZEER, "router": "hierarchical", "num_experts": 4096},
    "gshard": {
        "num_experts": 128,
        "top_k": 2,
        "activation": "relu",
        "capacity_factor": 1.0,
        "eval_capacity_factor": 1.0,
        "capacity_group": 1024,
        "drop_order": "rank",
        "skip_below": 0.5,
        "skipped_fill_slots": True,
        "balance_counts": "first",
        "z_loss": 0.0,
    },
    "switch": {
        **_SMALL_INIT,
        "num_experts": 128,
        "top_k": 1,
        "activation": "relu",
        "jitter": 0.01,
        "capacity_factor": 1.25,
        "eval_capacity_factor": 2.0,
        "balance_counts": "first",
        "z_loss": 0.0,
    },
    "st-moe": {
        **_SMALL_INIT,
        "num_experts": 64,
        "top_k": 2,
        "activation": "geglu",
        # The paper's 1.25 and 2.0 are slots per token; these are slots per choice.
        "capacity_factor": 0.625,
        "eval_capacity_factor": 1.0,
        "drop_order": "rank",
        "skip_below": 0.2,
        "balance_counts": "first",
    },
    "expert-choice": {"router": "expert-choice", "num_experts": 64, "top_k": 2, "activation": "gelu", "z_loss": 0.0},
    "sinkhorn": {**_CLARK, "router": "sinkhorn", "balance_counts": "top"},
    "hash": {**_CLARK, "router": "hash"},
    "mixtral": {"num_experts": 8, "top_k": 2, "z_loss": 0.0},
    "olmoe": {"num_experts": 64, "top_k": 8, "renormalize": False, "init_std": 0.02, "init_cutoff": 3.0},
    "deepseek-moe": {
        "num_experts": 64,
        "top_k": 6,
        "shared_experts": 2,
        "renormalize": False,
        "balance_scope": "sequence",
        "device_loss": 0.01,
        "num_devices": 4,
        "z_loss": 0.0,
        "init_std": 0.006,
    },
    "deepseek-v3": {
        "num_experts": 256,
        "top_k": 8,
        "shared_experts": 1,
        "score": "sigmoid",
        "routed_scale": 2.5,
        "num_groups": 8,
        "selection_bias": True,
        "bias_rate": 0.001,
        "balance_loss": 0.0001,
        "balance_scope": "sequence",
        "balance_counts": "top",
        "z_loss": 0.0,
        "init_std": 0.006,
    },
}

PRESETS: Mapping[str, Mapping[str, Any]] = MappingProxyType({k: MappingProxyType(v) for k, v in _PRESETS.items()})


def preset_settings(name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A preset's settings under the caller's, with its groups and devices fitted to the caller's expert count."""
    if name not in PRESETS:
        raise ValueError(f"There is no preset {name!r}; choose one of {', '.join(PRESETS)}.")
    settings = dict(PRESETS[name])
    if name == "st-moe" and overrides.get("causal") is False:
        settings["drop_order"] = "priority"
    if overrides.get("init_std") or overrides.get("init_scale"):
        settings |= {"init_std": None, "init_scale": None}

    experts, top_k = (overrides.get(key, settings[key]) for key in ("num_experts", "top_k"))
    if isinstance(experts, int) and isinstance(top_k, int):  # anything else is for the validator to report
        if "num_devices" in settings:
            settings["num_devices"] = math.gcd(settings["num_devices"], experts)
        if "num_groups" in settings and "top_groups" not in overrides:
            # Half the groups must hold a token's choices, and a group is scored by its best two experts.
            groups = math.gcd(settings["num_groups"], experts)
            groups = groups // 2 if groups == experts else groups
            settings["num_groups"] = groups if 2 * top_k <= experts else 1
    return {**settings, **overrides}
