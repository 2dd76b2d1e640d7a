"""Which weights take how many bits, and whether the result fits in memory."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from sparsegate.functional.row_parts import whole_name
from sparsegate.kernels.quantization import FORMATS, WIDTH_STEP, Format, format_named, writable_formats
from sparsegate.models import DecoderConfig
from sparsegate.models.memory import free_memory, gibibytes
from sparsegate.models.tensors import TensorSpec

log = logging.getLogger(__name__)

_FLOATS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}
_MATRICES = ("embedding", "head", "qkv", "out", "up", "down")


def choose_format(asked: str, width: int, *, is_bulk: bool) -> Format | None:
    """The one policy: the format of a large matrix in a model that is asked to be, say, "int4".

    Args:
        is_bulk: whether it is of the routed experts or, in a model with none, of the feed-forward blocks. Those are
            most of a model's bytes, and an expert sees few tokens. Every token passes through the other matrices.
    """
    bulk = format_named(asked)
    return None if not width or width % WIDTH_STEP else bulk if is_bulk else FORMATS["int8"]


def check_formats(formats: Iterable[Format | None]) -> None:
    if not any(formats):
        raise ValueError(f"No matrix of this model is a multiple of {WIDTH_STEP} wide, so none can be quantised.")


def note_unquantized(formats: Mapping[str, Format | None]) -> None:
    if left := [name for name, format in formats.items() if not format]:
        note = "%d matrices, such as %s, are not a multiple of %d wide and stay unquantised."
        log.warning(note, len(left), left[0], WIDTH_STEP)


def is_matrix(name: str) -> bool:
    """Whether a weight is one of the large ones: not a router, a norm, a bias or an adapter."""
    return whole_name(name).rpartition(".")[2] in _MATRICES and ".router." not in name


def float_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if dtype is not None and found not in _FLOATS.values():
        raise ValueError(f"dtype={dtype!r} is not one that a model runs in; choose {', '.join(_FLOATS)}.")
    return found


def stated_dtype(stated: Mapping[str, Any]) -> torch.dtype:
    """A dtype as wide as the weights that a config.json of transformers describes."""
    return torch.float32 if stated.get("dtype", stated.get("torch_dtype")) == "float32" else torch.bfloat16


def with_dtype(stated: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """A config.json for the same model with plain weights of `dtype`, which it states under the keys that it had."""
    config = {key: value for key, value in stated.items() if key != "quantization_config"}
    config |= dict.fromkeys(config.keys() & {"dtype", "torch_dtype"} or ["dtype"], str(dtype).removeprefix("torch."))
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = with_dtype(config["text_config"], dtype)
    return config


@dataclass(frozen=True)
class Precision:
    """How a model is to be held. With neither `dtype` nor `quantize`, its matrices stay as they are stored."""

    dtype: torch.dtype | None = None
    quantize: str | None = None
    device: torch.device = torch.device("cpu")  # noqa: RUF009  (immutable)

    def __post_init__(self) -> None:
        if self.quantize not in (None, *writable_formats()):
            raise ValueError(f"quantize={self.quantize!r} is not known; choose {' or '.join(writable_formats())}.")

    def specs(self, config: DecoderConfig, stored: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        """What each stored weight becomes."""
        specs = {name: self._spec(name, spec, config) for name, spec in stored.items()}
        formats = [spec.format for spec in specs.values()]
        if self.quantize:
            check_formats(formats)
        if any(formats) and any(spec.dtype == torch.float64 for spec in specs.values()):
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
        if not any(spec.format for spec in stored.values()):
            smaller = {"dtype bfloat16": replace(self, dtype=torch.bfloat16)}
            smaller |= {f"quantize {kind}": replace(self, quantize=kind) for kind in writable_formats()}
            for option, precision in smaller.items():
                if size(precision) <= free:
                    key, value = option.split()
                    way_out = f'it takes {gibibytes(size(precision))} with --{option}, or {key}="{value}" in Python'
                    break
        raise MemoryError(
            f"{model} needs {gibibytes(needed)}, and {self.device} has {gibibytes(free)} free; {way_out}."
        )

    def _spec(self, name: str, stored: TensorSpec, config: DecoderConfig) -> TensorSpec:
        format, is_bulk = None, (".feed_forward.experts." if config.moe else ".feed_forward.") in name
        if self.quantize and is_matrix(name):
            format = choose_format(self.quantize, stored.shape[-1], is_bulk=is_bulk)
        if format and stored.format not in (None, format):
            raise ValueError(
                f"The model is quantised already, with {name} in {stored.kind}; "
                f"use it as it is, or make {self.quantize} from its original."
            )
        if stored.format or not stored.dtype.is_floating_point:
            return stored
        if format:
            return TensorSpec(stored.shape, torch.float32, format)
        dtype = self.dtype or stored.dtype
        # A CPU keeps its activations in fp32, and routers are in fp32 everywhere.
        if not is_matrix(name) and (self.device.type == "cpu" or ".router." in name):
            dtype = torch.promote_types(dtype, torch.float32)
        return TensorSpec(stored.shape, dtype)
