"""Values that belong to a forward pass, and that activation checkpointing must find again when it repeats the pass."""

import inspect
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.autograd.function import FunctionCtx

from sparsegate.torch_internals import current_backward, current_node, next_node_number, unpack_hook


class _Read(NamedTuple):
    position: int
    """The number of the next autograd node at the time."""
    value: Any
    owner: weakref.ref[Any]


class PassLocal[Value]:
    """A variable that a repeated pass reads as the original pass did, whatever was set and run in between.

    A read under checkpointing is kept for as long as that checkpoint lives in the autograd graph. Autograd numbers its
    nodes as it makes them, so the node that asks for a repetition tells which read was its own.
    """

    def __init__(self, default: Value) -> None:
        self.current = self._default = default
        self._set_during: object = None
        self._reads: dict[int, _Read] = {}  # by the id of their owner

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._default,)  # a copy has no passes of its own

    @property
    def is_in_use(self) -> bool:
        """Whether a pass, new or repeated, could read anything but the default."""
        return self.current is not self._default or bool(self._reads)

    def set(self, value: Value) -> None:
        self.current = value
        self._set_during = None if torch.compiler.is_compiling() else _backward_position()

    def get(self) -> Value:
        if torch.compiler.is_compiling():  # a compiled graph repeats itself without Python
            return self.current
        node = current_node()
        value = self.current if node is None or _backward_position() == self._set_during else self._original(*node)
        for owner in _checkpoints():
            self._keep(owner, value)
        return value

    def _keep(self, owner: object, value: Value) -> None:
        key, reads = id(owner), self._reads
        reads[key] = _Read(next_node_number(), value, weakref.ref(owner, lambda _: reads.pop(key, None)))

    def _original(self, node: object, number: int) -> Value:
        if own := self._reads.get(id(node)):  # reentrant checkpointing has one node, made before its pass
            return own.value
        earlier = [read for read in list(self._reads.values()) if read.position <= number]
        return max(earlier, key=lambda read: read.position).value if earlier else self._default


def _backward_position() -> tuple[int | None, int] | None:
    return None if (node := current_node()) is None else (current_backward(), node[1])


def _checkpoints() -> Iterator[object]:
    """For each checkpoint around the caller, an object that the autograd graph holds until it is done with it."""
    if hook := unpack_hook():
        yield hook
    # A reentrant checkpoint is an autograd Function, and only the stack shows that one is running.
    frame = None if torch.is_grad_enabled() else inspect.currentframe()
    while frame is not None:
        is_forward = frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",)
        if is_forward and isinstance(ctx := frame.f_locals["ctx"], FunctionCtx):
            yield ctx
        frame = frame.f_back
