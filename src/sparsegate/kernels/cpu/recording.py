"""Recording the jobs of a pass, and running them again with no Python between them, as a CUDA graph does.

A job holds addresses, so a replay computes on whatever the pass's inputs hold by then, and leaves its result where the
pass did. That is the whole computation only if nothing else touched a number, so torch is watched meanwhile.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from ctypes import c_void_p, cast
from functools import cache, partial
from itertools import accumulate, chain
from typing import Any, NamedTuple, Self

import torch
from llvmlite import ir
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from sparsegate.kernels.cpu import isa, memory, workspace
from sparsegate.kernels.cpu.emit import Code, Variable
from sparsegate.kernels.cpu.lanes import I32, I64
from sparsegate.kernels.cpu.runtime import Variant, address_of, emitted_kernel, tap
from sparsegate.kernels.cpu.stand_ins import STAND_INS
from sparsegate.machine.threads import parallel

_aten = torch.ops.aten
_ON_CPU = torch._C.DispatchKeySet(DispatchKey.CPU)
_CONSTANTS = {_aten.zeros, _aten.ones, _aten.new_zeros, _aten.new_ones, _aten.zeros_like, _aten.ones_like}
"""These read no numbers. No kernel of a forward pass writes to their results."""


class Replay(NamedTuple):
    next_task: int
    cpu: Variant
    launches: int
    # Addresses:
    jobs: int  # each as its kernel, its threads, its length and its integers
    current: int  # room for the longest job: a kernel uses up its counters, so it gets a copy
    parallel: int
    fault: int


@emitted_kernel
def _replay(code: Code, job: Replay) -> None:
    place, current = Variable(code.integer(job.jobs)), code.integer(job.current)
    serial, threaded = (ir.FunctionType(ir.VoidType(), kinds) for kinds in ([I64], [I64, I64, I32, I32]))
    for _ in code.range(job.launches):
        with code.when(code.load_integer(code.integer(job.fault)) < 1):
            kernel, threads, length = (code.load_integer(place.value + 8 * i) for i in range(3))
            code.copy(current, place.value + 24, length * 8)
            place.value += length * 8 + 24
            with code.when(threads > 1):
                arguments = kernel.ir, current.ir, code.builder.trunc(threads.ir, I32), I32(0)
                code.builder.call(code.integer(job.parallel).pointer(threaded), arguments)
            with code.when(threads < 2):
                code.builder.call(kernel.pointer(serial), [current.ir])


@cache
def _is_composite(func: Any) -> bool:
    """Whether on a CPU the operator only calls others."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    own = DispatchKey.CPU, DispatchKey.CompositeExplicitAutograd
    return has(DispatchKey.CompositeImplicitAutograd) and not any(map(has, own))


class _NothingToRead(Exception):
    """A rehearsal has computed nothing, so it cannot go on past an operation that needs numbers."""


class _Recorder(TorchDispatchMode):
    """Sees each operation of torch: runs it as jobs if it can, and otherwise notes that the recording is not whole."""

    records_jobs = True  # so functions need not step around their kernels, as they do for other modes

    def __init__(self, rehearsal: bool) -> None:
        super().__init__()
        self.rehearsal = rehearsal
        self.launches: list[tuple[int, ...]] = []
        self.pool: dict[object, list[tuple[Tensor, int, int]]] = defaultdict(list)
        self.held: list[object] = [self.pool]
        self.fault = array("q", [0])
        hidden = torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python)
        self.obstacle = "operations that no dispatch mode can see" if hidden else ""

    # The inherited pair also saves and restores flags of the whole process, which `torch.compile` reads. Threads that
    # overlap would leave them set.

    def __enter__(self) -> Self:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *exception: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.obstacle or func is _aten._unsafe_view.default:
            return func(*args, **kwargs)
        result = None
        if func in STAND_INS:
            result = self._within(STAND_INS[func], *args, **kwargs)
        elif func.namespace == "sparsegate" or _is_composite(func):  # inference mode hands the latter over whole
            return self._within(func.redispatch, _ON_CPU, *args, **kwargs)
        elif func.is_view and func is not _aten.lift_fresh.default:  # which brings in numbers from Python
            return func(*args, **kwargs)
        elif func.overloadpacket in _CONSTANTS:
            self.held.append(result := func(*args, **kwargs))
        if result is None:
            self.obstacle = str(func)
            if self.rehearsal:
                raise _NothingToRead
            return func(*args, **kwargs)
        return result

    def _within(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:  # torch lifts a mode while it handles an operation
            return function(*args, **kwargs)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory that lives as long as the recording. Layers pass it on to each other, so it stays in cache."""
        buffers, users = self.pool[tuple(shape), dtype], torch._C._storage_Use_Count
        with torch._C._DisableTorchDispatch():
            buffer = next((each for each, storage, idle in buffers if users(storage) == idle), None)
            if buffer is None:
                buffer = memory.recycled(shape, dtype)
                self.held.append(storage := buffer.untyped_storage())
                buffers.append((buffer, storage._cdata, users(storage._cdata)))
            return buffer.detach()


class Recording:
    """One pass of `function`, with no gradients. Its caller keeps alive, and in place, every tensor that it reads.

    A `rehearsal` notes the jobs without running them, so it has no result until it is replayed. It ends at the first
    obstacle. It borrows the calling thread's workspace, so only that thread may replay it.

    Attributes:
        result: what the function returned. Each replay overwrites it.
        obstacle: the first operation that could not be recorded, or "". With one, only this first result is of use.
        jobs: the integers of all its jobs, end to end.
        scratch: the bytes that it keeps for the tensors between them.
    """

    def __init__(self, function: Callable[[], Tensor], rehearsal: bool = False) -> None:
        recorder, modes = _Recorder(rehearsal), torch._C._len_torch_dispatch_stack()
        with torch.no_grad(), nullcontext() if rehearsal else workspace.private():
            space = workspace.owner(torch.get_num_threads())
            try:
                tap.recorder = recorder
                with recorder, suppress(_NothingToRead):
                    if not (rehearsal and recorder.obstacle):
                        self.result = function()
            finally:
                tap.recorder = None
                while torch._C._len_torch_dispatch_stack() > modes:  # Ctrl-C can fall between a push and its pop
                    torch._C._pop_torch_dispatch_stack(None)
        self.obstacle: str = recorder.obstacle
        self.scratch = sum(buffer.nbytes for buffer, *_ in chain.from_iterable(recorder.pool.values()))
        launches = recorder.launches
        self.jobs, self._fault = array("q", chain.from_iterable(launches)), recorder.fault
        current = array("q", max(launches, key=len, default=()))
        self._held = recorder.held, space, current
        self._starts = list(accumulate((8 * len(each) for each in launches), initial=address_of(self.jobs)))[:-1]
        self._addresses = address_of(current), cast(parallel(), c_void_p).value or 0, address_of(self._fault)

    def replay(self, at_a_time: int = 1 << 30) -> Tensor | None:
        """The result, or None if a kernel met a bad id. Python can be interrupted after each `at_a_time` jobs."""
        if self.obstacle:
            raise RuntimeError(f"The pass ran {self.obstacle}, which cannot be replayed; run it again instead.")
        self._fault[0], count = 0, len(self._starts)
        for first in range(0, count, at_a_time):
            job = 0, 0, min(at_a_time, count - first), self._starts[first], *self._addresses
            _replay.run(isa.widest(), job, threads=1)
        return None if self._fault[0] else self.result
