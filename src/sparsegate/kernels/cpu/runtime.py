"""Compiling kernels, and running them on torch's own threads.

Numba's `parallel=True` is not used. Its OpenMP layer needs the system's libgomp and ends a forked process, and its
fallback starts a second pool that fights torch's and is not thread-safe. A kernel is instead a C function of one job,
which every thread of the OpenMP runtime inside torch runs until the job's tasks are gone.
"""

import ctypes
import hashlib
import inspect
import threading
import typing
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from types import FunctionType, GenericAlias
from typing import Any, TypeVar

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload_attribute, register_jitable, register_model

from sparsegate.kernels import activations, quantization
from sparsegate.kernels.activations import Activation
from sparsegate.kernels.cpu.emit import Code
from sparsegate.kernels.cpu.isa import Isa
from sparsegate.kernels.cpu.lanes import I64, Int
from sparsegate.machine.threads import parallel, share_cores

F = TypeVar("F", bound=Callable[..., Any])
_OPTIONS = {"error_model": "numpy", "_nrt": False}  # kernels neither raise nor allocate


def jit(function: F) -> F:
    """Compile a function that only kernels call."""
    return register_jitable(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


# Numba's cache watches only the file that defines a kernel, so the rest of its source goes into its type.
_SOURCES = [*sorted(Path(__file__).parent.rglob("*.py")), Path(activations.__file__), Path(quantization.__file__)]
_SOURCE_DIGEST = hashlib.sha256(b"".join(file.read_bytes() for file in _SOURCES)).hexdigest()[:16]


class Variant(types.Type):  # type: ignore[misc]
    """What a kernel is compiled for. It is a type with no value, so Numba specialises and caches on it."""

    def __init__(self, isa: Isa, activation: Activation | None) -> None:
        self.isa, self.activation = isa, activation
        super().__init__(f"Variant({isa}, {activation and activation.key}, {_SOURCE_DIGEST})")
        self.label = "Variant" + hashlib.sha256(self.name.encode()).hexdigest()[:16]

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return self.label, ()


register_model(Variant)(models.OpaqueModel)


@overload_attribute(Variant, "shape", inline="always", strict=False)  # type: ignore[untyped-decorator]
def _shape(variant: Any) -> Any:
    """In a kernel: the lanes of a vector, the rows and the columns of the tile, the floats in a word, the chunk."""
    isa = variant.isa
    lanes, rows, columns, per_word, chunk = isa.lanes, isa.rows, isa.lanes * isa.vectors, isa.per_word, isa.chunk
    return lambda variant: (lanes, rows, columns, per_word, chunk)


def emitted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function(code, *arguments)` callable from Numba as `function(variant, *arguments)`.

    Arguments are integers, named tuples of them, or a pointer to a job. The result is an integer if so annotated.
    """
    signature = inspect.signature(function)
    result = types.int64 if signature.return_annotation is Int else types.void

    def generate(context: Any, builder: ir.IRBuilder, typed: Any, values: Any) -> ir.Value:
        def wrap(kind: Any, value: ir.Value) -> Any:
            if isinstance(kind, types.CPointer):
                code.counter = builder.bitcast(value, I64.as_pointer())
                return wrap(kind.dtype, builder.load(value))
            if isinstance(kind, types.BaseNamedTuple):
                return kind.instance_class(*map(wrap, kind, cgutils.unpack_tuple(builder, value)))
            return kind if isinstance(kind, Variant) else Int(builder, context.cast(builder, value, kind, types.int64))

        variant, *kinds = typed.args
        code = Code(builder, variant.isa, variant.activation)
        returned = function(code, *map(wrap, kinds, values[1:]))
        return context.get_dummy_value() if returned is None else returned.ir

    def declare(context: Any, *kinds: Any) -> Any:
        return result(*map(types.unliteral, kinds)), generate

    leading = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    declare.__signature__ = signature.replace(parameters=[leading, *signature.parameters.values()])  # type: ignore[attr-defined]
    declare.__name__ = function.__name__
    return intrinsic(declare)


def _type_of(annotation: Any, variant: Variant) -> Any:
    if annotation is int or annotation is Variant:
        return types.int64 if annotation is int else variant
    fields = [_type_of(field, variant) for field in typing.get_type_hints(annotation).values()]
    return types.BaseTuple.from_types(fields, annotation)


def _count(annotation: Any) -> int:
    return 1 if annotation in (int, Variant) else sum(map(_count, typing.get_type_hints(annotation).values()))


class Kernel:
    """A C function of a pointer to a job, and of integers. A job is a named tuple of integers and of such tuples."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._compiled: dict[tuple[str, str | None], Any] = {}

    def signature(self, variant: Variant) -> Any:
        job, *integers, _ = typing.get_type_hints(self.function).values()
        return types.void(types.CPointer(_type_of(typing.get_args(job)[0], variant)), *[types.int64] * len(integers))

    def compiled(self, isa: Isa, activation: Activation | None = None) -> Any:
        key = isa.name, activation.key if activation else None
        if key not in self._compiled:
            self._compiled.setdefault(key, self._compile(Variant(isa, activation)))
        return self._compiled[key]

    def _compile(self, variant: Variant) -> Any:
        # Variants of one name would share an index in Numba's cache, where an interrupted write can swap their code.
        function = FunctionType(self.function.__code__, self.function.__globals__)
        function.__qualname__ = f"{self.function.__qualname__}_{variant.label}"
        try:
            return numba.cfunc(self.signature(variant), cache=True, **_OPTIONS)(function)
        except (RuntimeError, OSError):  # there is nowhere to write, or no room; any other fault comes back
            return numba.cfunc(self.signature(variant), **_OPTIONS)(function)

    @cached_property
    def length(self) -> int:
        """The integers in a job."""
        return _count(typing.get_args(next(iter(typing.get_type_hints(self.function).values())))[0])

    def run(self, isa: Isa, job: Iterable[int], threads: int) -> None:
        """Run the job, given as its integers in order, and release the GIL meanwhile."""
        memory, function = array("q", job), self.compiled(isa).address
        assert len(memory) == self.length, "the job does not have the fields of its named tuple"
        if tap.recorder:
            tap.recorder.launches.append((function, threads, len(memory), *memory))
            if tap.recorder.rehearsal:
                return
        share_cores()
        if threads > 1:
            parallel()(function, memory.buffer_info()[0], threads, 0)
        else:
            _SERIAL(function)(memory.buffer_info()[0])


def emitted_kernel(function: Callable[[Code, Any], None]) -> Kernel:
    """A kernel whose whole body is `function(code, job)`."""
    name, body = f"{function.__module__}.{function.__name__}".replace(".", "_"), emitted(function)

    def entry(pointer: Any) -> None:
        _body(pointer[0].cpu, pointer)  # type: ignore[name-defined]  # noqa: F821

    # Numba's cache cannot key a closure over an intrinsic, so each entry gets the body as a global of its own.
    made = FunctionType(entry.__code__, {"_body": body, "__name__": __name__})
    made.__qualname__ = name
    made.__annotations__ = {"pointer": GenericAlias(Sequence, function.__annotations__["job"]), "return": None}
    return Kernel(made)


_SERIAL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Recorder(typing.Protocol):
    """What a `recording.Recording` collects while it is made."""

    rehearsal: bool  # whether jobs are only noted, and not run
    launches: list[tuple[int, ...]]  # each job's kernel, threads, length and integers
    held: list[object]  # what they point to
    fault: "array[int]"

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor: ...


class _Tap(threading.local):
    recorder: Recorder | None = None


tap = _Tap()


def address_of(memory: "array[int]") -> int:
    """For a job to point to. A replay finds the array as the pass left it, so a kernel must not count in one."""
    if tap.recorder:
        tap.recorder.held.append(memory)
    return memory.buffer_info()[0]


def fault_flag() -> "array[int]":
    """An integer for a kernel to set when it meets a bad id. A replay stops there."""
    return tap.recorder.fault if tap.recorder else array("q", [0])


@intrinsic  # type: ignore[untyped-decorator]
def claim(context: Any, job: Any, field: Any) -> Any:
    """Take the next number from the counter in the job's `field`-th integer. No two threads get the same one."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        counter = builder.gep(builder.bitcast(values[0], I64.as_pointer()), [values[1]])
        return builder.atomic_rmw("add", counter, I64(1), "monotonic")

    return types.int64(job, types.int64), generate


@emitted
def read(code: Code, table: Int, index: Int) -> Int:
    return code.load_integer(table + index * 8)


@emitted
def write(code: Code, table: Int, index: Int, value: Int) -> None:
    code.store_integer(table + index * 8, value)


@jit
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size
