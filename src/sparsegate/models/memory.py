"""How much memory a model may take."""

import psutil
import torch

from sparsegate.machine.cgroups import memory_limits


def free_memory(device: torch.device) -> int:
    """The bytes that can be had without swapping. Cached files give way, so they count as free."""
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    return min([psutil.virtual_memory().available, *(max(limit - taken, 0) for limit, taken in memory_limits())])


def gibibytes(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB"
