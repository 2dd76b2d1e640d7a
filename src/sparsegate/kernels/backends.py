"""Which backend runs a call. The rules are fixed, never timed, so that runs repeat."""

import torch

from sparsegate.kernels.groups import Groups
from sparsegate.kernels.torch import TorchGroups

BACKENDS = ("auto", "cpu", "torch")


def choose_backend(backend: str, device: torch.device | str, dtype: torch.dtype, rows: float = 0) -> str:
    return "torch"


def has_fast_bfloat16(device: torch.device | str) -> bool:
    return False


def groups_class(backend: str, device: torch.device, dtype: torch.dtype, rows: float) -> type[Groups]:
    return TorchGroups
