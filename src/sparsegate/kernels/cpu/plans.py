"""Small calls that recur, as in decoding, where Python would cost more than the products.

All that Python works out for a call follows from its arguments' layouts. So a call that keeps coming is rehearsed once,
on blank tensors, and from then on its jobs are pointed at the caller's. Nothing about a tensor's contents is kept.
"""

import mmap
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegate.kernels.cpu.recording import Recording
from sparsegate.kernels.cpu.runtime import tap
from sparsegate.kernels.storage import address, span

_WORTH_RECORDING = 16  # calls. Recording takes about as long as so many save.
_MOST_LAYOUTS = 64
_MOST_SCRATCH = 1 << 20  # bytes that a plan may keep. A call that fills more spends its time in the kernels.


def _blank(like: Tensor) -> Tensor:
    """A tensor of that layout, in pages that stay untouched.

    The caller's own would not do: they may overlap, or lie so low in memory that a stride looks like an address.
    """
    pages = mmap.mmap(-1, max(span(like), 1) * like.itemsize, mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=like.dtype).as_strided(like.shape, like.stride())


class _Plan:
    def __init__(self, function: Callable[..., Tensor], arguments: Sequence[Any]) -> None:
        blanks = [_blank(each) if isinstance(each, Tensor) else each for each in arguments]
        self.recording = Recording(lambda: function(*blanks), rehearsal=True)
        extents = {
            i: (each.data_ptr(), span(each) * each.itemsize)
            for i, each in enumerate(blanks)
            if isinstance(each, Tensor)
        }
        self.pointers = [
            (place, i, value - start)
            for i, (start, size) in extents.items()
            for place, value in enumerate(self.recording.jobs)
            if start <= value < start + size
        ]

    def run(self, arguments: Sequence[Any]) -> Tensor | None:
        for place, i, offset in self.pointers:
            self.recording.jobs[place] = address(arguments[i]) + offset
        result = self.recording.replay()
        return None if result is None else result.clone()


def _plan(function: Callable[..., Tensor], arguments: Sequence[Any]) -> _Plan | None:
    try:
        plan = _Plan(function, arguments)
    except (OSError, MemoryError):  # blanks of large weights can exceed a limit on the address space
        return None
    return None if plan.recording.obstacle or plan.recording.scratch > _MOST_SCRATCH else plan


class _Known(threading.local):
    """A plan owns its scratch memory, so no two threads share one."""

    def __init__(self) -> None:
        self.plans: dict[object, int | _Plan | None] = {}  # the count of calls, and then the plan if there can be one


_known = _Known()


def planned(function: Callable[..., Tensor], arguments: Sequence[Any]) -> Tensor:
    """`function(*arguments)`, for a function of strided CPU tensors that reads their numbers through kernels only.

    Whatever a replay cannot serve goes to the function itself, which names the fault if there is one.
    """
    if tap.recorder:
        return function(*arguments)
    try:
        layouts = [(a.shape, a.stride(), a.dtype, a.is_cpu) if isinstance(a, Tensor) else a for a in arguments]
    except RuntimeError:  # a sparse tensor has no strides
        return function(*arguments)
    key, plans = (function, torch.get_num_threads(), *layouts), _known.plans
    plan = plans.get(key, 0)
    if isinstance(plan, _Plan) and (result := plan.run(arguments)) is not None:
        return result
    result = function(*arguments)
    if isinstance(plan, int):
        if len(plans) >= _MOST_LAYOUTS and not plan:
            del plans[next(iter(plans))]
        plans[key] = plan + 1 if plan < _WORTH_RECORDING else _plan(function, arguments)
    return result
