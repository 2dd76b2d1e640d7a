"""Rotary positions as a config.json of transformers states them, in the older way or the newer."""

import math
from collections.abc import Mapping
from typing import Any

from sparsegate.models.rotary import RotaryConfig

_FACTOR = {"factor": "factor"}
_ORIGINAL = {**_FACTOR, "original_length": "original_max_position_embeddings"}
# For each scaling, the parameter that states each of our settings.
_SCALINGS = {
    "linear": _FACTOR,
    "llama3": {**_ORIGINAL, "low_turns": "low_freq_factor", "high_turns": "high_freq_factor"},
    "yarn": {
        **_ORIGINAL,
        "low_turns": "beta_slow",
        "high_turns": "beta_fast",
        "truncate": "truncate",
        "magnitude": "attention_factor",
    },
}


def read_rotary(options: Mapping[str, Any], *, partial: bool) -> dict[str, Any]:
    """The fields of a `RotaryConfig`. With `partial`, the family's attention may turn a part of each head."""
    rope = _parameters(options)
    plain = {"theta": rope["rope_theta"], "fraction": rope["partial_rotary_factor"] if partial else 1}
    kind, is_nested = rope["rope_type"], any(isinstance(value, Mapping) for value in rope.values())
    if (
        kind not in ("default", *_SCALINGS)
        or is_nested
        or rope["partial_rotary_factor"] not in (None, plain["fraction"])
    ):
        raise ValueError(f"its rotary positions are {rope!r:.200}")
    if kind == "default":
        return plain
    if rope.get("attention_factor") is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        stretch = math.log(max(rope["factor"], 1)) / 10
        rope["attention_factor"] = (1 + rope["mscale"] * stretch) / (1 + rope["mscale_all_dim"] * stretch)
    scaling = {ours: rope[theirs] for ours, theirs in _SCALINGS[kind].items() if rope.get(theirs) is not None}
    return plain | {"scaling": {"kind": kind, **scaling}}


def write_rotary(rotary: RotaryConfig, max_length: int, *, partial: bool) -> dict[str, Any]:
    """The older way, which every reader knows."""
    options: dict[str, Any] = {"rope_theta": rotary.theta, "max_position_embeddings": max_length}
    if partial:
        options["partial_rotary_factor"] = rotary.fraction
    if scaling := rotary.scaling:
        stated = {
            _SCALINGS[scaling.kind][name]: value for name, value in scaling if name != "kind" and value is not None
        }
        options["rope_scaling"] = {"rope_type": scaling.kind, **stated}
        if scaling.kind == "linear":
            options["max_position_embeddings"] = math.ceil(max_length / scaling.factor)
    return options


def context_length(options: Mapping[str, Any]) -> int:
    """The tokens that a model reads. A scaling is often added with no change to `max_position_embeddings`."""
    rope, stated = _parameters(options), options["max_position_embeddings"]
    unscaled = {"linear": stated, "yarn": rope["original_max_position_embeddings"]}.get(rope["rope_type"])
    return max(stated, int(unscaled * float(rope["factor"]))) if unscaled else stated


def _parameters(options: Mapping[str, Any]) -> dict[str, Any]:
    """All that is said of them, in one table, by transformers' rules of precedence."""
    rope = {name: options.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    rope |= options.get("rope_scaling") or options.get("rope_parameters") or {}
    rope.setdefault("rope_type", rope.get("type", "default"))
    original, stated = "original_max_position_embeddings", options["max_position_embeddings"]
    rope[original] = options.get(original) or rope.get(original) or stated
    if rope["rope_type"] == "yarn" and rope.get("factor") is None:
        rope["factor"] = stated / rope[original]
    return rope
