"""Every use that sparsegate makes of torch's private API. A release may change any, and the tests then name it."""

from collections.abc import Callable
from datetime import timedelta
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._C import DispatchKey
from torch._compile import _disable_dynamo
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules import module as modules
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.hooks import RemovableHandle

LIBRARY_FILE = torch._C.__file__
"""The shared library through which torch's OpenMP runtime can be reached."""

without_dispatch_modes = torch._C._DisableTorchDispatch
make_wrapper_subclass = Tensor._make_wrapper_subclass
count_dispatch_modes = torch._C._len_torch_dispatch_stack
without_tracing_modes = _disable_current_modes
"""Take the dispatch modes off their stack for a while, with those of fake tensors and of tracing."""

eager = _disable_dynamo
"""`torch.compiler.disable`, in the form that torch's optimisers use: it does not import the compiler."""

assert_async = torch._assert_async
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
foreach_mul_, foreach_norm = torch._foreach_mul_, torch._foreach_norm

_ON_CPU = torch._C.DispatchKeySet(DispatchKey.CPU)
_FAKE = torch._C._TorchDispatchModeKey.FAKE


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
    """Whether TorchScript's tracer is at work. The public function takes five times as long to say."""
    return torch._C._is_tracing()


def is_faked() -> bool:
    """Whether a mode of fake tensors is at work. The one in C++ is on no stack, and makes plain `Tensor`s."""
    return torch._C._get_dispatch_mode(_FAKE) is not None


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


def stored_members(module: nn.Module) -> dict[str, Any]:
    """A module's own children and stored tensors. One that is shared is listed under each of its names."""
    members = {**module._modules, **module._parameters, **module._buffers}
    unstored = module._non_persistent_buffers_set
    return {name: member for name, member in members.items() if member is not None and name not in unstored}


def without_checkpoint_wrapper(module: nn.Module) -> nn.Module:
    return getattr(module, "_checkpoint_wrapped_module", module)


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor], *, recurse: bool) -> None:
    """What `Module.to` does, with any function, and optionally without the children."""
    module._apply(convert, recurse)


def initializer(module: nn.Module) -> Callable[[], None] | None:
    """The method that draws a module's weights, if any. torch's attention keeps its own under an underscore."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def is_data_parallel_replica(module: nn.Module) -> bool:
    return getattr(module, "_is_replica", False)


class Float32Buffers(nn.Module):
    """A module whose own floating-point buffers are never narrower than float32, however it is cast or loaded."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        self._widen_buffers(before)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._widen_buffers(self._buffers)  # assign=True adopts the dtype of the checkpoint

    def _widen_buffers(self, originals: dict[str, Any]) -> None:
        for name, buffer in self.named_buffers(recurse=False):
            if buffer.is_floating_point() and buffer.itemsize < 4:
                self._buffers[name] = originals[name].to(buffer.device, torch.float32)


def current_backward() -> int | None:
    """The number of the backward pass that this thread is running, if any."""
    return None if (number := torch._C._current_graph_task_id()) == -1 else number


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the backward pass that is running has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def current_node() -> tuple[object, int] | None:
    """The autograd node that this thread is running, if any, and its number."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node, node._sequence_nr())


def saved_by(node: object, name: str) -> Any:
    """What an autograd node keeps of its operator's argument of this name, or None."""
    return getattr(node, f"_saved_{name}", None)


def next_node_number() -> int:
    """Each thread numbers the autograd nodes that it makes, in order."""
    return torch._C._autograd._get_sequence_nr()


def unpack_hook() -> object | None:
    """The innermost hook that unpacks saved tensors, such as a checkpoint's. Each tensor saved under it holds it."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[1] if hooks else None


def set_timeout(group: Any, timeout: timedelta) -> None:
    """Change the timeout of a process group. None is the default group."""
    c10d = torch.distributed.distributed_c10d
    setter = getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout  # torch 2.11 has only the private name
    setter(timeout, group)


def flattened(mesh: DeviceMesh) -> DeviceMesh:
    """All the ranks of a mesh, in one dimension."""
    return mesh._flatten() if mesh.ndim > 1 else mesh


def count_flops(operator: Any, formula: Callable[..., int]) -> None:
    """Have an operator hand each `FlopCounterMode` its formula when they meet.

    A counter copies the table of `register_flop_formula` when it is made, which can be before the operator exists.
    """
    from torch.utils.flop_counter import _FlopCounterMode

    def count(mode: Any, *call: Any) -> Any:
        mode.counter.flop_registry.setdefault(operator, formula)
        return mode.__torch_dispatch__(*call)

    torch.library.register_torch_dispatch(operator.default, _FlopCounterMode, count)
