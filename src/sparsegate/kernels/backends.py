"""Which backend runs a call. The rules are fixed, never timed, so that runs repeat."""

import importlib.util
import sys
from collections.abc import Callable
from functools import cache

import torch
from torch.torch_version import TorchVersion

from sparsegate.kernels.groups import Groups
from sparsegate.kernels.torch import GroupedMmGroups, TorchGroups
from sparsegate.machine import threads

BACKENDS = ("auto", "cpu", "torch", "triton")

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_MATRIX_UNIT_ROWS = 64
"""From this many rows per expert, a matrix unit that only torch's libraries reach outruns vector code."""

_NARROWEST = 8 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 128
"""The least side of a dense fp32 weight on which the kernels beat torch."""


def choose_backend(
    backend: str, device: torch.device | str, dtype: torch.dtype, rows: float = 0, quantized: bool = False
) -> str:
    """The backend that runs a call with `rows` rows per expert on average. A named one that cannot, raises."""
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; choose one of {', '.join(BACKENDS)}.")
    if backend == "torch":
        return backend
    if backend == "auto":
        if has_cpu_kernels(device, dtype, rows):
            return "cpu"
        return "triton" if _prefers_triton(device, dtype, rows, quantized) else "torch"
    if reason := (_why_not_triton if backend == "triton" else _why_not_cpu)(device, dtype):
        raise ValueError(f"the {backend} backend {reason}; use backend='auto' or 'torch'.")
    return backend


def has_cpu_kernels(device: torch.device | str, dtype: torch.dtype = torch.float32, rows: float = 0) -> bool:
    """Whether `auto` takes the cpu backend. Unlike `choose_backend`, this never tries a GPU."""
    return not _why_not_cpu(device, dtype) and not (rows >= _MATRIX_UNIT_ROWS and _has_matrix_unit(dtype))


def groups_class(
    backend: str, device: torch.device, dtype: torch.dtype, rows: float, quantized: bool = False
) -> type[Groups]:
    name = choose_backend(backend, device, dtype, rows, quantized)
    if name == "torch":
        return GroupedMmGroups if _has_grouped_mm(device, dtype) else TorchGroups
    return _cpu_groups() if name == "cpu" else _triton_groups()


def suits_torch_linear(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether a dense matmul is better left to torch: off the CPU, or in fp32 and too small to repay a call."""
    if x.device.type != "cpu":
        return True
    if (
        not x.dtype == weight.dtype == torch.float32
        or torch.is_autocast_enabled("cpu")
        or torch.compiler.is_compiling()
    ):
        return False
    # Reading a weight costs about eight multiply-adds, and reading an input 32.
    work = max(x.numel(), 8 * weight.shape[1]) * max(len(weight), 32)
    return min(weight.shape) < _NARROWEST or work < 1 << 25


def has_fast_bfloat16(device: torch.device | str) -> bool:
    """Whether the device multiplies bf16 in hardware, so that it is the faster precision to train in."""
    if torch.device(device).type != "cpu":
        return torch.device(device).type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    from sparsegate.kernels.cpu import isa

    return any(each.pairs for each in isa.supported())


@cache
def graph_runner(backend: str, device: torch.device, dtype: torch.dtype) -> Callable[..., torch.Tensor] | None:
    """`cpu.graph.graphed`, where the cpu backend runs a call of a few rows."""
    if device.type != "cpu" or choose_backend(backend, device, dtype) != "cpu":
        return None
    from sparsegate.kernels.cpu.graph import graphed

    return graphed


@cache
def _cpu_groups() -> type[Groups]:
    from sparsegate.kernels.cpu.groups import CpuGroups  # Numba loads only where it is used

    return CpuGroups


@cache
def _why_not_cpu(device: torch.device | str, dtype: torch.dtype) -> str | None:
    if torch.device(device).type != "cpu":
        return f"cannot read tensors on {device}"
    if dtype not in _KERNEL_DTYPES:
        return f"does not compute in {dtype}"
    from sparsegate.kernels.cpu import isa

    threads.fit_to_quota()
    if not isa.supported():
        return "needs AVX2, AVX-512 or NEON, which this processor lacks or Numba has switched off"
    if threads.parallel() is None:
        return "needs a build of torch whose threads are OpenMP's, as on Linux and macOS"
    return None


@cache
def _triton_groups() -> type[Groups]:
    from sparsegate.kernels.triton.groups import TritonGroups

    return TritonGroups


@cache
def _why_not_triton(device: torch.device | str, dtype: torch.dtype) -> str | None:
    if dtype not in _KERNEL_DTYPES:
        return f"does not compute in {dtype}"
    if importlib.util.find_spec("triton") is None:
        return "needs Triton, which `pip install 'sparsegate[triton]'` adds on Linux"
    import triton

    if TorchVersion(triton.__version__) < "3.6":
        return f"needs Triton 3.6 or later, not {triton.__version__}"
    if torch.device(device).type == "cpu" and triton.knobs.runtime.interpret:
        return None
    if _generation(device) < 8:
        return f"needs an NVIDIA GPU from Ampere on, but the tensors are on {device}"
    return None


def _prefers_triton(device: torch.device | str, dtype: torch.dtype, rows: float, quantized: bool) -> bool:
    """It replaces a loop over experts, and `grouped_mm` on weights that would be decoded whole for it."""
    if not _generation(device) or _why_not_triton(device, dtype) or (_has_grouped_mm(device, dtype) and not quantized):
        return False
    from sparsegate.kernels.triton import trial

    return trial.passes(device, dtype, rows, quantized)


@cache
def _has_grouped_mm(device: torch.device | str, dtype: torch.dtype) -> bool:
    """Whether torch's `grouped_mm` is one kernel. Elsewhere it is a loop that waits for the device each call."""
    return dtype == torch.bfloat16 and sys.platform == "linux" and _generation(device) in (9, 10)


@cache
def _generation(device: torch.device | str) -> int:
    """An NVIDIA GPU's major compute capability, and 0 for any other device."""
    if torch.device(device).type != "cuda" or torch.version.cuda is None:
        return 0
    return torch.cuda.get_device_capability(device)[0]


@cache
def _has_matrix_unit(dtype: torch.dtype) -> bool:
    """Intel's AMX and Arm's BFMMLA through oneDNN, and Apple's unit through Accelerate."""
    from sparsegate.kernels.cpu import isa

    if sys.platform == "darwin":
        return dtype == torch.float32 and "neon" in isa.features()
    units = {torch.bfloat16: {"amx-bf16", "bf16"}, torch.float16: {"amx-fp16"}}
    return not isa.features().isdisjoint(units.get(dtype, ()))
