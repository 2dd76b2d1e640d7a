"""How much memory a model may take."""

from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")


def free_memory(device: torch.device) -> int:
    """The bytes that can be had without swapping. Cached files give way, so they count as free."""
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    available: int = psutil.virtual_memory().available
    try:  # psutil reports the host, not a container's limit
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(available, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    except (OSError, ValueError, KeyError):
        return available


def gibibytes(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB"
