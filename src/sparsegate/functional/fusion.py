"""When a function may call a CPU kernel directly, out of sight of torch's dispatcher."""

from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from sparsegate.kernels.backends import choose_backend


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def _is_observed() -> bool:
    """Whether something traces or fakes torch's operations. It would miss a kernel, unless it records our jobs."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or is_transformed():
        return True
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return not all(getattr(mode, "records_jobs", False) for mode in modes)


def can_fuse(*tensors: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether the kernels can read these tensors, computing in their dtypes or in `dtype`.

    A subclass of Tensor may have no memory of its own.
    """
    return not _is_observed() and all(
        type(each) in (Tensor, torch.nn.Parameter)
        and each.numel()
        and each.layout == torch.strided
        and choose_backend("auto", each.device, dtype or each.dtype) == "cpu"
        for each in tensors
    )


@cache
def kernels() -> ModuleType:
    """The row-wise kernels. Numba loads only where they are used."""
    from sparsegate.kernels.cpu import rowwise

    return rowwise
