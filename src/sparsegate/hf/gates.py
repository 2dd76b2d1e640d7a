"""Recognising an experts module's gate, so that it can be fused.

Attribute names do not identify a gate: `limit` clamps before the function in one family and after it in the next.
So each known form is filled in with the module's numbers, and kept only if it computes what the module's code does.
That code runs on a stand-in, which holds the module's settings and nothing else. The answer is therefore a function of
the settings alone: it can be cached, it follows any change to them, and `torch.compile` guards on them.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import product
from math import inf
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from sparsegate.functional import Activation
from sparsegate.torch_internals import without_tracing_modes

_FUNCTIONS = ("silu", "gelu_tanh", "gelu", "relu2", "relu")
_PLAIN = frozenset({bool, int, float, str, NoneType, FunctionType, BuiltinFunctionType, partial})

# A module's plain attributes as (name, value), and the modules inside it as (name, class, settings).
_Settings = tuple[tuple[tuple[str, Any], ...], tuple[tuple[str, Any, Any], ...]]


def activation_of(experts: Any) -> Activation | Callable[[Tensor], Tensor]:
    """The fused form of the module's gate, or else the module's own function."""
    fused = None
    if "_apply_gate" not in experts.__dict__:
        fused = _constant(type(experts)._apply_gate, _settings(experts, torch.compiler.is_dynamo_compiling()))
    return fused or (experts._apply_gate if experts.has_gate else experts.act_fn)


def _settings(module: Any, tracing: bool) -> _Settings:
    values = [item for item in module.__dict__.items() if type(item[1]) in _PLAIN]
    if tracing:
        values = [(name, guard_scalar(value) if isinstance(value, float) else value) for name, value in values]
    # PEFT's own adapters reparametrise the weights during each call.
    parts = [(name, part) for name, part in module.named_children() if name != "parametrizations"]
    return tuple(values), tuple([(name, type(part), _settings(part, tracing)) for name, part in parts])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant(apply_gate: Callable[..., Tensor], settings: _Settings) -> Activation | None:
    return _recognise(apply_gate, settings)


@lru_cache(maxsize=1024)
def _recognise(apply_gate: Callable[..., Tensor], settings: _Settings) -> Activation | None:
    experts = _stand_in(nn.Module, settings)
    layout = {"gated": experts.has_gate, "interleaved": experts.has_gate and not experts.is_concatenated}
    values = (value for part in experts.modules() for value in vars(part).values())
    numbers = sorted({float(value) for value in values if type(value) in (int, float) and 0 < value < inf})
    # A tracer or selective checkpointing must not see the probe, and a gate with dropout must not move the generator.
    with without_tracing_modes(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        sizes = torch.logspace(-2, 6, 25, dtype=torch.float64)
        pairs = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2).view(-1, 2, 2)
        probe = (pairs if layout["interleaved"] else pairs.mT).flatten(1)
        try:
            wanted = apply_gate(experts, probe.clone()) if experts.has_gate else experts.act_fn(probe.clone())
        except (AttributeError, RuntimeError):
            return None  # it reads more than its settings, such as a learned slope, or needs rows of the real width
        for form in _forms(numbers):
            candidate = Activation(**form, **layout)
            got = candidate(probe)
            if got.shape == wanted.shape and torch.allclose(got, wanted.double(), rtol=1e-5, atol=1e-8):
                return candidate
    return None


def _stand_in(module_class: type[nn.Module], settings: _Settings) -> Any:
    module = module_class.__new__(module_class)
    nn.Module.__init__(module)
    values, parts = settings
    vars(module).update(values)
    for name, part_class, part in parts:
        module.add_module(name, _stand_in(part_class, part))
    return module


def _forms(numbers: list[float]) -> Iterator[dict[str, Any]]:
    """The published gates, simplest first."""
    for function in _FUNCTIONS:
        yield {"function": function}
    for function, limit, where in product(_FUNCTIONS, numbers, ("gate_limit", "function_limit")):
        yield {"function": function, where: limit, "up_limit": limit}
    for limit, sharpness in product(numbers, repeat=2):
        yield {"sharpness": sharpness, "gate_limit": limit, "up_limit": limit, "up_offset": 1.0}
    for gate, up in product([*numbers, None], repeat=2):
        yield {"gate_soft_limit": gate, "up_soft_limit": up}
