"""Compiling kernels, and running them on torch's own threads.

Numba's `parallel=True` is not used. Its OpenMP layer needs the system's libgomp and ends a forked process, and its
fallback starts a second pool that fights torch's and is not thread-safe. A kernel is instead a C function of a pointer
to its arguments, which every thread of the OpenMP runtime inside torch runs until the launch's tasks are gone.
"""

import ctypes
import hashlib
import inspect
import struct
import threading
import typing
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import FunctionType, GenericAlias
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.extending import intrinsic, models, overload_attribute, register_jitable, register_model

from sparsegate.kernels import activations
from sparsegate.kernels.activations import Activation
from sparsegate.kernels.cpu import workspace
from sparsegate.kernels.cpu.emit import Code
from sparsegate.kernels.cpu.isa import Isa
from sparsegate.kernels.cpu.lanes import I64, Int
from sparsegate.kernels.quantization import formats
from sparsegate.machine.threads import parallel, share_cores

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # kernels neither raise nor allocate

# Every argument of a kernel is one 64-bit word. Beside `int`, a field can be declared as one of these.
type Pointer = Any
"""A launch gives a tensor, an `array` or None. The kernel gets its address, or 0."""
type Float = Any
"""A launch gives a number. The kernel gets its bits in fp32, for `Code.from_bits`."""


def jit[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only kernels call."""
    return register_jitable(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


# Numba's cache watches only the file that defines a kernel, so the rest of its source goes into its type.
_SOURCES = [*sorted(Path(__file__).parent.rglob("*.py")), Path(activations.__file__), Path(formats.__file__)]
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

    Arguments are integers, named tuples of them, or a pointer to a kernel's. The result is an integer if so annotated.
    """
    signature = inspect.signature(function)
    result = types.int64 if signature.return_annotation is Int else types.void

    def generate(context: Any, builder: ir.IRBuilder, typed: Any, values: Any) -> ir.Value:
        def wrap(kind: Any, value: ir.Value) -> Any:
            if isinstance(kind, types.CPointer):
                code.arguments = builder.bitcast(value, I64.as_pointer())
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
    if annotation in (int, Pointer, Float, Variant):
        return variant if annotation is Variant else types.int64
    fields = typing.get_type_hints(annotation).values()
    return types.BaseTuple.from_types([_type_of(each, variant) for each in fields], annotation)


def _words(annotation: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted name and the type of each word of a named tuple."""
    if annotation in (int, Pointer, Float, Variant):
        yield path[1:], annotation
    else:
        for name, field in typing.get_type_hints(annotation).items():
            yield from _words(field, f"{path}.{name}")


class Kernel:
    """A C function of a pointer to a named tuple of arguments, and perhaps of integers.

    A launch gives the arguments by keyword, but for these, which are filled in: `cpu`, the counters `next_task` and
    `next_thread`, and `workspaces`, which points to the scratch space of all the launch's threads.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._compiled: dict[tuple[str, str | None], Any] = {}
        pointer, *self._integers, _ = typing.get_type_hints(function).values()
        self._arguments = typing.get_args(pointer)[0]
        names, kinds = zip(*_words(self._arguments), strict=True)
        self._flatten = attrgetter(*names)
        self._pointers = [place for place, kind in enumerate(kinds) if kind is Pointer]
        self._layout = struct.Struct("<" + "".join("f4x" if kind is Float else "q" for kind in kinds))
        self._zeros = {name: 0 for name in ("cpu", "next_task", "next_thread") if name in names}
        self._has_workspaces = "workspaces" in names

    def signature(self, variant: Variant) -> Any:
        return types.void(types.CPointer(_type_of(self._arguments, variant)), *[types.int64] * len(self._integers))

    def compiled(self, isa: Isa, activation: Activation | None = None) -> Any:
        key = isa.name, activation.key if activation else None
        if key not in self._compiled:
            self._compiled.setdefault(key, self._compile(Variant(isa, activation)))
        return self._compiled[key]

    def launch(self, isa: Isa, threads: int, /, **arguments: Any) -> None:
        """Run the kernel, with the GIL released, or add it to the graph that this thread is capturing."""
        if self._has_workspaces:
            arguments["workspaces"] = workspace.reserve(threads)
        arguments.update(self._zeros)
        given, function = self._flatten(self._arguments(**arguments)), self.compiled(isa).address
        words = array("q", self._pack(given))
        if capturing.graph:
            pointers = {place: given[place] for place in self._pointers if given[place] is not None}
            capturing.graph.add(function, threads, words, pointers)
            return
        share_cores()
        if threads > 1:
            parallel()(function, words.buffer_info()[0], threads, 0)
        else:
            _SERIAL(function)(words.buffer_info()[0])

    def bind(self, isa: Isa, /, **arguments: Any) -> Callable[[], None]:
        """A launch on one thread, to run many times. The kernel must use no counter, and its pointers must last."""
        words = self._pack(self._flatten(self._arguments(**self._zeros, **arguments)))
        return partial(_SERIAL(self.compiled(isa).address), words)

    def _pack(self, given: tuple[Any, ...]) -> bytes:
        words = list(given)
        for place in self._pointers:
            target = words[place]
            words[place] = (
                0 if target is None else target.buffer_info()[0] if type(target) is array else target.data_ptr()
            )
        return self._layout.pack(*words)

    def _compile(self, variant: Variant) -> Any:
        # Variants of one name would share an index in Numba's cache, where an interrupted write can swap their code.
        function = FunctionType(self.function.__code__, self.function.__globals__)
        function.__qualname__ = f"{self.function.__qualname__}_{variant.label}"
        try:
            return _compile_cached(function, self.signature(variant))
        except (RuntimeError, OSError):  # there is nowhere to write, or no space; any other fault comes back
            return numba.cfunc(self.signature(variant), **_OPTIONS)(function)


def _compile_cached(function: Callable[..., None], signature: Any) -> Any:
    """Numba would run whatever its cache holds, so files that no longer have their digest are made again."""
    seal = Path(FunctionCache(function).cache_path, f"{function.__qualname__}.sha256")

    def files() -> list[Path]:
        return sorted(seal.parent.glob(f"*.{function.__qualname__}-*.nb[ic]"))

    def digest() -> bytes:
        return hashlib.sha256(b"".join(file.read_bytes() for file in files())).digest()

    if not (seal.exists() and seal.read_bytes() == digest()):
        for file in files():
            file.unlink(missing_ok=True)
    compiled = numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    if not compiled.cache_hits:
        seal.write_bytes(digest())
    return compiled


def emitted_kernel(function: Callable[[Code, Any], None]) -> Kernel:
    """A kernel whose whole body is `function(code, args)`."""
    name, body = f"{function.__module__}.{function.__name__}".replace(".", "_"), emitted(function)

    def entry(pointer: Any) -> None:
        _body(pointer[0].cpu, pointer)  # type: ignore[name-defined]  # noqa: F821

    # Numba's cache cannot key a closure over an intrinsic, so each entry gets the body as a global of its own.
    made = FunctionType(entry.__code__, {"_body": body, "__name__": __name__})
    made.__qualname__ = name
    made.__annotations__ = {"pointer": GenericAlias(Sequence, function.__annotations__["args"]), "return": None}
    return Kernel(made)


_SERIAL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Capture(typing.Protocol):
    """A `graph.Graph` in the making."""

    fault: array[int]

    def add(self, kernel: int, threads: int, words: array[int], pointers: dict[int, Any]) -> None: ...

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor: ...


class _Capturing(threading.local):
    graph: Capture | None = None


capturing = _Capturing()


def fault_flag() -> array[int]:
    """An integer for a kernel to set when it meets a bad id. A replay stops there."""
    return capturing.graph.fault if capturing.graph else array("q", [0])


@intrinsic  # type: ignore[untyped-decorator]
def claim(context: Any, arguments: Any, field: Any) -> Any:
    """Take the next number from the counter that is the `field`-th argument. No two threads get the same one."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        counter = builder.gep(builder.bitcast(values[0], I64.as_pointer()), [values[1]])
        return builder.atomic_rmw("add", counter, I64(1), "monotonic")

    return types.int64(arguments, types.int64), generate


@emitted
def read(code: Code, table: Int, index: Int) -> Int:
    return code.load_integer(table + index * 8)


@emitted
def write(code: Code, table: Int, index: Int, value: Int) -> None:
    code.store_integer(table + index * 8, value)


@jit
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size
