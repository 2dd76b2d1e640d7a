"""Graph capture, as on a GPU: a dry run collects a function's launches, and a native loop replays them without Python.

The launches are the whole computation only if nothing else touches a number, so torch is watched during the dry run.
Any operation of its own that computes is a graph break.
"""

import math
import threading
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import c_void_p, cast
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from sparsegate import torch_internals
from sparsegate.kernels.cpu import isa, memory, workspace
from sparsegate.kernels.cpu.emit import Code, Variable
from sparsegate.kernels.cpu.lanes import I32, I64
from sparsegate.kernels.cpu.runtime import Pointer, Variant, capturing, emitted_kernel
from sparsegate.kernels.storage import address
from sparsegate.machine.threads import parallel, share_cores

_aten = torch.ops.aten
_CONSTANTS = {_aten.zeros, _aten.ones, _aten.new_zeros, _aten.new_ones, _aten.zeros_like, _aten.ones_like}
"""These read no numbers. No kernel of a forward pass writes to their results."""

_WORTH_CAPTURING = 16  # calls. A capture takes about as long as so many replays save.
_MOST_LAYOUTS = 64
_MOST_SCRATCH = 1 << 20  # bytes. A call that fills more spends its time in the kernels.


class GraphBreak(Exception):
    """The function did something that no launch stands for. The message names it."""


class Replay(NamedTuple):
    next_task: int
    cpu: Variant
    launches: Pointer  # each as its kernel, its threads, its length and its arguments
    first: int  # the word at which this run of them begins
    length: int
    slots: Pointer  # each as a word of `launches`, an input, and the offset in that input to which the word points
    slot_count: int
    inputs: Pointer  # the address of each
    current: Pointer  # space for the longest launch: a kernel uses up its counters, so it gets a copy
    parallel: int
    fault: Pointer


@emitted_kernel
def _replay(code: Code, args: Replay) -> None:
    for slot in code.range(args.slot_count):
        word, number, offset = (code.load_integer(args.slots + slot * 24 + 8 * i) for i in range(3))
        code.store_integer(args.launches + word * 8, code.load_integer(args.inputs + number * 8) + offset)
    place = Variable(args.launches + args.first * 8)
    serial, threaded = (ir.FunctionType(ir.VoidType(), kinds) for kinds in ([I64], [I64, I64, I32, I32]))
    for _ in code.range(args.length):
        with code.when(code.load_integer(args.fault) < 1):
            kernel, threads, length = (code.load_integer(place.value + 8 * i) for i in range(3))
            code.copy(args.current, place.value + 24, length * 8)
            place.value += length * 8 + 24
            with code.when(threads > 1):
                arguments = kernel.ir, args.current.ir, code.builder.trunc(threads.ir, I32), I32(0)
                code.builder.call(code.integer(args.parallel).pointer(threaded), arguments)
            with code.when(threads < 2):
                code.builder.call(kernel.pointer(serial), [args.current.ir])


class _Capture(torch_internals.ThreadDispatchMode):
    """Collects the launches of a dry run, lends it memory, and sees each operation of torch."""

    is_graph_capture = True  # so functions need not step around their kernels, as they do for other modes

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.inputs = {each.data_ptr(): number for number, each in enumerate(inputs) if each.numel()}
        self.launches, self.slots, self.fault = array("q"), array("q"), array("q", [0])
        self.starts: list[int] = []
        self.constants: list[object] = []
        self.blocks: list[Any] = []
        self.leases: list[object] = []
        self.idle: dict[int, list[Any]] = defaultdict(list)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "sparsegate" or torch_internals.is_composite(func):
            with self:  # torch lifts a mode while it handles an operation
                return torch_internals.call_on_cpu(func, *args, **kwargs)
        if torch_internals.is_view(func) and func is not _aten.lift_fresh.default:  # which brings in Python's numbers
            return func(*args, **kwargs)
        if func.overloadpacket not in _CONSTANTS:
            raise GraphBreak(str(func))
        self.constants.append(func(*args, **kwargs))
        return self.constants[-1]

    def add(self, kernel: int, threads: int, words: array[int], pointers: dict[int, Any]) -> None:
        self.starts.append(len(self.launches))
        self.launches.extend((kernel, threads, len(words)))
        for place, target in pointers.items():
            if type(target) is array:
                self.constants.append(target)
            elif (base := target.untyped_storage().data_ptr()) in self.inputs:
                self.slots.extend((len(self.launches) + place, self.inputs[base], words[place] - base))
        self.launches.extend(words)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory that lives as long as the graph. Layers pass it on to each other, so it stays in cache."""
        with torch_internals.without_dispatch_modes():
            if not (size := math.prod(shape) * dtype.itemsize):
                return torch.empty(shape, dtype=dtype, device="cpu")
            if not (idle := self.idle[size]):
                self.blocks.append(memory.recycled((size,), torch.uint8).numpy())
                idle.append(self.blocks[-1])
            block = idle.pop()
            lease = memoryview(block)  # dies with the last view of the tensor
            self.leases.append(weakref.ref(lease, lambda _: idle.append(block)))
            return torch.frombuffer(lease, dtype=dtype).view(shape)


class Graph[Result]:
    """The launches of `function(*inputs)`, which can be replayed on any inputs of the same layouts.

    The dry run gets blank inputs and computes nothing, so a graph knows nothing of their numbers. Whatever else the
    function reads, the caller keeps alive and in place. One thread at a time may replay it.

    Args:
        run_length: Python can be interrupted after each run of so many launches.

    Attributes:
        scratch: the bytes that it keeps for the tensors between its launches.
    """

    def __init__(self, function: Callable[..., Result], inputs: Sequence[Tensor], run_length: int = 1 << 30) -> None:
        if torch_internals.are_dispatch_modes_hidden():
            raise GraphBreak("operations that no dispatch mode can see")
        self._threads, modes = torch.get_num_threads(), torch_internals.count_dispatch_modes()
        # The caller's own tensors may share memory, which would hide to which of them a pointer belongs.
        blanks = [torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="cpu") for each in inputs]
        capture = _Capture([*blanks, workspace.reserve(self._threads)])
        try:
            capturing.graph = capture
            with torch.no_grad(), capture:
                self._result = function(*blanks)
        finally:
            capturing.graph = None
            torch_internals.pop_dispatch_modes(keep=modes)  # Ctrl-C can fall between a push and its pop
        capture.leases.clear()
        self.scratch = sum(block.nbytes for block in capture.blocks)
        self._capture, self._inputs = capture, array("q", [0] * (len(inputs) + 1))
        self._current = array("q", [0] * max((capture.launches[start + 2] for start in capture.starts), default=0))
        self._runs = [self._run(first, run_length) for first in range(0, len(capture.starts), run_length)]

    def replay(self, inputs: Sequence[Tensor]) -> Result | None:
        """The function's result, which the next replay overwrites, or None if a kernel met a bad id."""
        self._inputs[:] = array("q", [*map(address, inputs), workspace.reserve(self._threads).data_ptr()])
        self._capture.fault[0] = 0
        share_cores()
        for run in self._runs:
            run()
        return None if self._capture.fault[0] else self._result

    def _run(self, first: int, length: int) -> Callable[[], None]:
        capture = self._capture
        return _replay.bind(
            isa.widest(),
            launches=capture.launches,
            first=capture.starts[first],
            length=min(length, len(capture.starts) - first),
            slots=capture.slots,
            slot_count=0 if first else len(capture.slots) // 3,
            inputs=self._inputs,
            current=self._current,
            parallel=cast(parallel(), c_void_p).value or 0,
            fault=capture.fault,
        )


class _Recurring(threading.local):
    def __init__(self) -> None:
        self.graphs: dict[
            object, int | Graph[Tensor] | None
        ] = {}  # the count of calls, and then the graph if there can be one


_recurring = _Recurring()


def graphed(function: Callable[..., Tensor], arguments: Sequence[Any]) -> Tensor:
    """`function(*arguments)`, through a graph once calls with these layouts keep coming, as they do in decoding.

    Whatever a replay cannot serve goes to the function itself, which names the fault if there is one.
    """
    if capturing.graph:
        return function(*arguments)
    try:
        layouts = [(a.shape, a.stride(), a.dtype, a.is_cpu) if isinstance(a, Tensor) else a for a in arguments]
    except RuntimeError:  # a sparse tensor has no strides
        return function(*arguments)
    key, graphs = (function, torch.get_num_threads(), *layouts), _recurring.graphs
    graph, tensors = graphs.get(key, 0), [each for each in arguments if isinstance(each, Tensor)]
    if isinstance(graph, Graph) and (result := graph.replay(tensors)) is not None:
        return result.clone()
    result = function(*arguments)
    if isinstance(graph, int):
        if len(graphs) >= _MOST_LAYOUTS and not graph:
            del graphs[next(iter(graphs))]
        graphs[key] = graph + 1 if graph < _WORTH_CAPTURING else _small_graph(function, arguments, tensors)
    return result


def _small_graph(
    function: Callable[..., Tensor], arguments: Sequence[Any], tensors: list[Tensor]
) -> Graph[Tensor] | None:
    def on(*blanks: Tensor) -> Tensor:
        rest = iter(blanks)
        return function(*(next(rest) if isinstance(each, Tensor) else each for each in arguments))

    try:
        graph = Graph(on, tensors)
    except (GraphBreak, RuntimeError):  # blanks of large weights can exceed a limit on the address space
        return None
    return graph if graph.scratch <= _MOST_SCRATCH else None
