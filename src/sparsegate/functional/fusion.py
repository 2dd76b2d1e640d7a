"""When a function may call a CPU kernel directly, out of sight of torch's dispatcher."""

from collections.abc import Callable
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from sparsegate.kernels.backends import has_cpu_kernels
from sparsegate.torch_internals import count_dispatch_modes, dispatch_modes, is_faked, is_traced, is_transformed


def is_capturing() -> bool:
    """Whether this thread is capturing a graph of launches."""
    return not torch.compiler.is_compiling() and count_dispatch_modes() > 0 and not _is_observed()


def _is_observed() -> bool:
    """Whether something traces or fakes torch's operations. It would miss a kernel, unless it captures launches."""
    if torch.compiler.is_compiling() or is_faked() or is_traced() or is_transformed():
        return True
    return count_dispatch_modes() > 0 and not all(hasattr(mode, "is_graph_capture") for mode in dispatch_modes())


def can_fuse(*tensors: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether the kernels can read these tensors, computing in their dtypes or in `dtype`.

    A subclass of Tensor may have no memory of its own.
    """
    return not _is_observed() and all(
        type(each) in (Tensor, torch.nn.Parameter)
        and each.numel()
        and each.layout == torch.strided
        and has_cpu_kernels(each.device, dtype or each.dtype)
        for each in tensors
    )


def untraced(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a kernel that has to run even under `torch.compile`, since only it knows the order of a state."""
    return torch.compiler.disable(kernel) if torch.compiler.is_compiling() else kernel


@cache
def kernels() -> ModuleType:
    """The row-wise kernels. Numba loads only where they are used."""
    from sparsegate.kernels.cpu import rowwise

    return rowwise
