"""Which weights take how many bits, and whether the result fits in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from sparsegate import functional
from sparsegate.kernels.quantization import BITS, DTYPES, STEP
from sparsegate.models import DecoderConfig
from sparsegate.models.memory import free_memory, gibibytes
from sparsegate.models.tensors import TensorSpec

_FLOATS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}
_MATRICES = ("embedding", "head", "qkv", "out", "up", "down")


def kind_for(name: str, config: DecoderConfig, asked: str) -> str:
    """The quantisation of the matrix `name`, in a model that is asked to be "int8" or "int4".

    Routed experts are most of a model's bytes, and each sees few tokens. Every token passes through the other matrices.
    """
    bulk = ".feed_forward.experts." if config.moe else ".feed_forward."
    return asked if bulk in name else "int8"


def is_matrix(name: str) -> bool:
    """Whether a weight is one of the large ones: not a router, a norm, a bias or an adapter."""
    return name.rpartition(".")[2] in _MATRICES and ".router." not in name


def float_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if dtype is not None and found not in _FLOATS.values():
        raise ValueError(f"dtype={dtype!r} is not one that a model runs in; choose {', '.join(_FLOATS)}.")
    return found


def stated_dtype(stated: Mapping[str, Any]) -> torch.dtype:
    """A dtype as wide as the weights that a config.json of transformers describes."""
    return torch.float32 if stated.get("dtype", stated.get("torch_dtype")) == "float32" else torch.bfloat16


@dataclass(frozen=True)
class Precision:
    """How a model is to be held. With neither `dtype` nor `quantize`, its matrices stay as they are stored."""

    dtype: torch.dtype | None = None
    quantize: str | None = None
    device: torch.device = torch.device("cpu")  # noqa: RUF009  (immutable)

    def __post_init__(self) -> None:
        if self.quantize not in (None, *DTYPES):
            raise ValueError(f"quantize={self.quantize!r} is not known; choose {' or '.join(DTYPES)}.")

    def specs(self, config: DecoderConfig, stored: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        """What each stored weight becomes."""
        specs = {name: self._spec(name, spec, config) for name, spec in stored.items()}
        dtypes = {spec.dtype for spec in specs.values()}
        if self.quantize and not dtypes & BITS.keys():
            raise ValueError(f"No matrix of this model is a multiple of {STEP} wide, so none can be quantised.")
        if torch.float64 in dtypes and dtypes & BITS.keys():
            raise ValueError("Quantised weights do not run in float64; choose dtype float32.")
        return specs

    def check_fits(self, model: str, config: DecoderConfig, stored: Mapping[str, TensorSpec]) -> None:
        """Refuse a model whose weights exceed the free memory, and name a precision in which they would not."""

        def size(precision: Precision) -> int:
            return sum(precision._spec(name, spec, config).nbytes for name, spec in stored.items())

        needed, free = size(self), free_memory(self.device)
        if needed <= free:
            return
        way_out = "free some memory, or choose a smaller model"
        if not any(spec.dtype in BITS for spec in stored.values()):
            smaller = {"dtype bfloat16": replace(self, dtype=torch.bfloat16)}
            smaller |= {f"quantize {kind}": replace(self, quantize=kind) for kind in DTYPES}
            for option, precision in smaller.items():
                if size(precision) <= free:
                    key, value = option.split()
                    way_out = f'it takes {gibibytes(size(precision))} with --{option}, or {key}="{value}" in Python'
                    break
        raise MemoryError(
            f"{model} needs {gibibytes(needed)}, and {self.device} has {gibibytes(free)} free; {way_out}."
        )

    def _spec(self, name: str, stored: TensorSpec, config: DecoderConfig) -> TensorSpec:
        kind = kind_for(name, config, self.quantize) if self.quantize and is_matrix(name) else None
        if not stored.dtype.is_floating_point:
            if kind and stored.dtype != DTYPES[kind]:
                raise ValueError(
                    f"The model is quantised already, with {name} in {BITS[stored.dtype]} bits; "
                    f"use it as it is, or make {self.quantize} from its original."
                )
            return stored
        if kind and stored.shape[-1] % STEP == 0:
            return TensorSpec(functional.quantized_shape(stored.shape, kind), DTYPES[kind])
        dtype = self.dtype or stored.dtype
        # A CPU keeps its activations in fp32, and routers are in fp32 everywhere.
        if not is_matrix(name) and (self.device.type == "cpu" or ".router." in name):
            dtype = torch.promote_types(dtype, torch.float32)
        return TensorSpec(stored.shape, dtype)
