"""A file's tensors as the decoder's weights. Rows are joined and put in order, and their bytes stay as they are."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import cache, reduce
from itertools import chain, groupby
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from sparsegate.checkpoints.families import UnsupportedError
from sparsegate.checkpoints.gguf.container import StoredTensor
from sparsegate.checkpoints.precision import is_matrix
from sparsegate.kernels.quantization import FORMATS
from sparsegate.models import Decoder, DecoderConfig
from sparsegate.models.attention import AttentionConfig
from sparsegate.models.tensors import Extent, LazyTensor, TensorSpec, WeightsFile
from sparsegate.models.weights import without_weights

log = logging.getLogger(__name__)

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_CHUNK_ROWS = 1024  # converted at a time

# For each weight of ours, the ways to store it: the tensors whose rows it has, in order.
_LAYOUTS = {
    "embedding": ["token_embd.weight"],
    "head": ["output.weight"],
    "norm.weight": ["output_norm.weight"],
    # The rest are within a layer.
    "attention_norm.weight": ["attn_norm.weight"],
    "attention.qkv": ["attn_q.weight attn_k.weight attn_v.weight", "attn_qkv.weight"],
    "attention.qkv_bias": ["attn_q.bias attn_k.bias attn_v.bias", "attn_qkv.bias"],
    "attention.query_norm.weight": ["attn_q_norm.weight"],
    "attention.key_norm.weight": ["attn_k_norm.weight"],
    "attention.out": ["attn_output.weight"],
    "feed_forward_norm.weight": ["ffn_norm.weight"],
    "feed_forward.up": ["ffn_gate.weight ffn_up.weight"],
    "feed_forward.down": ["ffn_down.weight"],
    "feed_forward.router.weight": ["ffn_gate_inp.weight"],
    "feed_forward.experts.up": ["ffn_gate_exps.weight ffn_up_exps.weight"],
    "feed_forward.experts.down": ["ffn_down_exps.weight"],
    "feed_forward.shared.up": ["ffn_gate_shexp.weight ffn_up_shexp.weight"],
    "feed_forward.shared.down": ["ffn_down_shexp.weight"],
    "feed_forward.shared_gate": ["ffn_gate_inp_shexp.weight"],
}


class Part(NamedTuple):
    """Some rows of one of our weights: a stored tensor, what it is held as, and any new order of its rows."""

    stored: StoredTensor
    spec: TensorSpec
    order: Tensor | None


def arrange(tensors: Mapping[str, StoredTensor], config: DecoderConfig, *, permuted: bool) -> dict[str, list[Part]]:
    """The parts of each weight of the decoder, where one that cannot be joined is named as a `RowParts`."""
    with without_weights():
        shapes = {name: tuple(weight.shape) for name, weight in Decoder(config).state_dict().items()}
    left, arranged = dict(tensors), dict[str, list[Part]]()
    for name, shape in shapes.items():
        names, axis = _their_names(name, left), _row_axis(shape)
        mixer = config.layers[int(name.split(".")[1])].mixer if ".attention.qkv" in name else None
        assert isinstance(mixer, AttentionConfig | None)
        rows = _qkv_rows(mixer) if mixer and len(names) > 1 else [shape[axis] // len(names)] * len(names)
        orders = _unpermuted(mixer).split(rows) if mixer and permuted else [None] * len(names)
        parts = [
            _take(left, theirs, (*shape[:axis], count, *shape[axis + 1 :]), order, may_quantize=is_matrix(name))
            for theirs, count, order in zip(names, rows, orders, strict=True)
        ]
        runs = [list(run) for _, run in groupby(parts, lambda part: part.spec.format)]
        if axis and parts[0].spec.format:  # joining gates to their experts would copy most of the file
            runs = [[part] for part in parts]
        arranged |= {name: runs[0]} if len(runs) == 1 else {f"{name}_{i}": run for i, run in enumerate(runs)}
    if left:
        raise UnsupportedError(f"it has a tensor, {min(left)!r:.80}, that the decoder has no place for")
    return arranged


def joined_spec(parts: Sequence[Part]) -> TensorSpec:
    (shape, _, format), axis = parts[0].spec, _row_axis(parts[0].spec.shape)
    rows, dtypes = sum(part.spec.shape[axis] for part in parts), {part.spec.dtype for part in parts}
    return TensorSpec((*shape[:axis], rows, *shape[axis + 1 :]), reduce(torch.promote_types, dtypes), format)


def lazy_weights(arranged: Mapping[str, Sequence[Part]]) -> dict[str, LazyTensor]:
    open_file = cache(WeightsFile)

    def as_stored(tensor: StoredTensor, spec: TensorSpec) -> LazyTensor:
        return LazyTensor.stored(spec, Extent(open_file(tensor.path), tensor.offset, tensor.nbytes))

    def converted(rows: StoredTensor, spec: TensorSpec) -> LazyTensor:
        blocks = as_stored(rows, TensorSpec((rows.shape[0], rows.nbytes // rows.shape[0]), torch.uint8))
        return blocks.convert(spec, lambda piece: _convert(piece, rows.type, spec._replace(shape=rows.shape)))

    def lazy(part: Part) -> LazyTensor:
        stored, spec, order = part
        if _is_converted(part):
            whole = LazyTensor.cat([converted(rows, spec) for rows in stored.split(_CHUNK_ROWS)], spec)
        else:
            whole = as_stored(stored, spec)
        return whole if order is None else whole.select(0, order)

    if types := [part.stored.type.name for part in chain(*arranged.values()) if _is_converted(part)]:
        note = "%d tensors are in %s, for which there is no kernel. They are converted to Q8_0, and take more memory."
        log.warning(note, len(types), ", ".join(sorted(set(types))))
    return {
        name: LazyTensor.cat(list(map(lazy, _in_order(parts))), joined_spec(parts)) for name, parts in arranged.items()
    }


def _row_axis(shape: Sequence[int]) -> int:
    return max(len(shape) - 2, 0)


def _their_names(name: str, tensors: Mapping[str, StoredTensor]) -> list[str]:
    in_layer = re.fullmatch(r"blocks\.(\d+)\.(.+)", name)
    prefix, key = (f"blk.{in_layer[1]}.", in_layer[2]) if in_layer else ("", name)
    layouts = [[prefix + each for each in layout.split()] for layout in _LAYOUTS[key]]
    return next((names for names in layouts if names[0] in tensors), layouts[0])


def _qkv_rows(mixer: AttentionConfig) -> list[int]:
    return [heads * mixer.head_dim for heads in (mixer.num_heads, mixer.num_kv_heads, mixer.num_kv_heads)]


def _unpermuted(mixer: AttentionConfig) -> Tensor:
    """The rows of `qkv` in our order. llama.cpp turns channel 2i of a head with 2i + 1, and we turn its two halves."""
    heads = torch.arange(sum(_qkv_rows(mixer))).view(-1, mixer.head_dim)
    turned, values = heads.tensor_split([-mixer.num_kv_heads])
    return torch.cat([torch.cat([turned[:, 0::2], turned[:, 1::2]], 1), values]).flatten()


def _take(
    tensors: dict[str, StoredTensor], name: str, shape: tuple[int, ...], order: Tensor | None, *, may_quantize: bool
) -> Part:
    """Remove a tensor. It is held as it is stored if the kernels read it so, and otherwise in Q8_0 or fp32."""
    if (tensor := tensors.pop(name, None)) is None:
        raise UnsupportedError(f"it has no tensor {name}")
    # We hold a dense block or a shared expert as a stack of one.
    if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but its metadata implies {list(shape)}")
    if (kind := tensor.type.name) in _FLOATS:
        spec = TensorSpec(shape, _FLOATS[kind])
    elif hasattr(gguf.quants, kind):
        spec = TensorSpec(shape, torch.float32, FORMATS.get(kind.lower(), FORMATS["q8_0"]) if may_quantize else None)
    else:
        raise UnsupportedError(f"its {name} is in {kind}, which the gguf package does not decode")
    return Part(tensor._replace(shape=shape), spec, None if order is None else order - order.min())


def _is_converted(part: Part) -> bool:
    return part.stored.type.name not in (*_FLOATS, part.spec.kind.upper())


def _convert(blocks: Tensor, kind: gguf.GGMLQuantizationType, spec: TensorSpec) -> Tensor:
    numbers = gguf.dequantize(blocks.numpy(), kind)
    data = gguf.quantize(numbers, gguf.GGMLQuantizationType.Q8_0) if spec.format else numbers
    return spec.over(torch.from_numpy(data))


def _in_order(parts: Sequence[Part]) -> Sequence[Part]:
    """As they are laid end to end. In a stack, each expert has its own rows of each in turn."""
    if len(parts) == 1 or not _row_axis(parts[0].spec.shape):
        return parts
    by_expert = (
        [Part(each, spec._replace(shape=each.shape), None) for each in stored.split(spec.shape[1])]
        for stored, spec, _ in parts
    )
    return list(chain(*zip(*by_expert, strict=True)))
