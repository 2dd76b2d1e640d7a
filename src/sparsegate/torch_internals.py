"""Every use that sparsegate makes of torch's private API. A release may change any, and the tests then name it."""

from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._C import DispatchKey
from torch.nn.modules import module as modules
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import RemovableHandle

LIBRARY_FILE = torch._C.__file__
"""The shared library through which torch's OpenMP runtime can be reached."""

without_dispatch_modes = torch._C._DisableTorchDispatch
count_dispatch_modes = torch._C._len_torch_dispatch_stack

_ON_CPU = torch._C.DispatchKeySet(DispatchKey.CPU)


class ThreadDispatchMode(TorchDispatchMode):
    """A dispatch mode that changes nothing outside its thread.

    Torch's own also saves and restores flags of the whole process, which `torch.compile` reads. Threads that overlap
    would leave them set.
    """

    def __enter__(self) -> Self:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *exception: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds


def dispatch_modes() -> list[Any]:
    return list(map(torch._C._get_dispatch_stack_at, range(count_dispatch_modes())))


def pop_dispatch_modes(keep: int) -> None:
    while count_dispatch_modes() > keep:
        torch._C._pop_torch_dispatch_stack(None)


def are_dispatch_modes_hidden() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python)


@cache
def is_composite(operator: Any) -> bool:
    """Whether on a CPU the operator only calls others."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    own = DispatchKey.CPU, DispatchKey.CompositeExplicitAutograd
    return has(DispatchKey.CompositeImplicitAutograd) and not any(map(has, own))


def call_on_cpu(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operator's implementation, past any dispatch mode."""
    return operator.redispatch(_ON_CPU, *args, **kwargs)


def is_view(operator: Any) -> bool:
    return operator.is_view or operator is torch.ops.aten._unsafe_view.default


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether `torch.jit.trace` is at work. The public function takes five times as long to say."""
    return torch._C._is_tracing()


def is_lazy(tensor: Tensor) -> bool:
    """Whether the tensor's memory does not hold its values."""
    return tensor._is_zerotensor() or tensor.is_neg()


def versions(tensors: list[Tensor]) -> list[int]:
    """How often each tensor has been changed in place. A tensor made in inference mode has no such count."""
    return [tensor._version for tensor in tensors]


def hooks_registered() -> int:
    """A number that grows with every hook that anyone adds to anything."""
    return RemovableHandle.next_id


def has_forward_hooks(module: nn.Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks
    return bool(own or modules._global_forward_hooks or modules._global_forward_pre_hooks)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def member_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The live tables of a module's children, its parameters and, if its state dict holds them all, its buffers."""
    return module._modules, module._parameters, {} if module._non_persistent_buffers_set else module._buffers
