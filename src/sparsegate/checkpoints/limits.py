"""The largest sizes that a config.json may state. Far past them, merely outlining a model hangs or overflows."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparsegate.models.config import MAX_LAYERS
from sparsegate.models.storage import read_json

MAX_CONFIG_BYTES = 16 << 20
# By the end of an option's name, ours or any family's. The first that matches holds.
_LIMITS = {
    re.compile(r"(layers|n_layer|sinkhorn_iters|loops)$"): MAX_LAYERS,
    re.compile(r"(groups|n_group|topk_group|expert_group)$"): 1 << 16,
    re.compile(r"(heads|^head_dim)$"): 1 << 16,
    re.compile(r"(^hidden_size|intermediate_size|^d_(model|ff|expert|shared))$"): 1 << 18,
    re.compile(r"experts$"): 1 << 20,
    re.compile(r"^vocab_size$"): 1 << 24,
    re.compile(r"(size|dim|rank|^d_\w+)$"): 1 << 28,
}


def read_config_file(file: Path) -> dict[str, Any]:
    """Read a config.json that is within the limits."""
    if file.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{file} is over {MAX_CONFIG_BYTES >> 20} MiB, so it is no config; give a config.json.")
    check_sizes(stated := read_json(file), str(file))
    return stated


def check_sizes(stated: Mapping[str, Any], origin: str) -> None:
    """Refuse a config, of any family, in which a size at any depth is past its limit. `origin` names it then."""
    for name, value in stated.items():
        for part in value if isinstance(value, list | tuple) else [value]:
            if isinstance(part, Mapping):
                check_sizes(part, origin)
        if isinstance(value, int | float):
            limit = next((limit for pattern, limit in _LIMITS.items() if pattern.search(str(name))), value)
            if value > limit:
                raise ValueError(f"{origin} has {name}={value}, but the limit is {limit:,}; correct it.")
