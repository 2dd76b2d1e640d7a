"""From a dense model to an MoE with the same logits (sparse upcycling, arXiv:2212.05055).

Each expert is a copy of its layer's feed-forward block, and a token's routing weights sum to 1, so whichever experts
it takes give the block's output.

Finer experts are slices of the block. The G slices of one copy share a router row, so a token takes all or none of
them, each with 1/G of the copy's weight; their outputs are scaled by G.
"""

import logging
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from os import PathLike, fspath
from pathlib import Path

import torch
from torch import Tensor

from sparsegate.checkpoints import Checkpoint, Source
from sparsegate.checkpoints.families import FAMILIES, SparseFamily
from sparsegate.layers import MoEConfig
from sparsegate.layers.validation import validate
from sparsegate.models.lazy_checkpoint import LazyCheckpoint
from sparsegate.models.storage import output_folder
from sparsegate.models.tensors import LazyTensor, OnProgress, TensorSpec
from sparsegate.models.tokenizer_files import TokenizerFiles
from sparsegate.surgery.checkpoints import float_tensors, is_quantized, lazy_checkpoint, open_source

log = logging.getLogger(__name__)

MAX_EXPERTS = 1024
_ROUTER_STD = 0.02


@dataclass(frozen=True)
class Upcycling:
    """What `upcycle` wrote. `model_type` is its family in transformers, or None if it is in our own format."""

    out: str
    model_type: str | None
    experts: int
    top_k: int
    sparse_layers: list[int]
    total_parameters: int
    active_parameters: int


def upcycle(
    model: str | PathLike[str],
    out: str | PathLike[str],
    *,
    experts: int | None = None,
    top_k: int | None = None,
    every: int = 1,
    granularity: int = 1,
    seed: int = 0,
    native: bool = False,
    on_progress: OnProgress = lambda done, total: None,
) -> Upcycling:
    """Write a dense model as an MoE with the same logits, ready to be trained. Neither has to fit in memory.

    Args:
        model: a folder or a hub id.
        out: a new or empty folder.
        experts: in each sparse layer. By default 8 times `granularity`.
        top_k: the experts that a token uses. By default 2 times `granularity`.
        every: make the last of every so many layers sparse, and leave the others dense.
        granularity: cut each copy of a block into this many experts, a power of two.
        seed: of the routers' weights.
        native: keep a model of ours in our format, although transformers could hold it.
    """
    experts, top_k = 8 * granularity if experts is None else experts, 2 * granularity if top_k is None else top_k
    plan = _Plan(experts, top_k, every, granularity, seed)
    with output_folder(Path(out)) as folder:
        source = open_source(model)
        result, layers, expert_size = _ours(source, plan, native) if source.is_ours else _theirs(source, plan)
        if granularity > 1 and result.config.get("dtype", "float32") not in ("float32", "float64"):
            # transformers routes in the model's dtype. In 16 bits two copies often tie, and their slices get mixed.
            log.info("Fine experts need float32 routing, so transformers will load this model in float32.")
            result.config["dtype"] = "float32"
        result.write(folder, on_progress)
    total = sum(math.prod(tensor.spec.shape) for tensor in result.tensors.values())
    idle = (experts - top_k) * expert_size
    return Upcycling(fspath(out), result.config.get("model_type"), experts, top_k, layers, total, total - idle)


@dataclass(frozen=True)
class _Plan:
    experts: int
    top_k: int
    every: int
    granularity: int
    seed: int

    def __post_init__(self) -> None:
        experts, top_k, slices = self.experts, self.top_k, self.granularity
        if slices < 1 or slices.bit_count() != 1:
            raise ValueError(f"granularity={slices} would round the weights that it scales; choose 1, 2, 4, 8, ...")
        if not 2 <= experts <= MAX_EXPERTS:
            raise ValueError(f"experts={experts} is out of range; choose from 2 to {MAX_EXPERTS}.")
        if top_k < 2:
            raise ValueError(
                f"top_k={top_k} cannot keep the logits and train the router, since a lone weight would have to be 1; "
                "choose 2 or more. top_k=2 with granularity=2 costs what the dense model does."
            )
        if top_k > experts:
            raise ValueError(f"top_k={top_k} exceeds experts={experts}; choose top_k <= {experts} or add experts.")
        for name, count in {"experts": experts, "top_k": top_k}.items():
            if count % slices:
                raise ValueError(f"{name}={count} is not whole copies of granularity={slices}; choose a multiple.")

    def layers(self, depth: int) -> tuple[list[int], list[int]]:
        """The sparse layers and the dense ones."""
        if not 1 <= self.every <= depth:
            raise ValueError(f"every={self.every} makes no layer sparse; choose from 1 to the model's {depth} layers.")
        sparse = range(self.every - 1, depth, self.every)
        return list(sparse), [layer for layer in range(depth) if layer not in sparse]

    def width(self, dense_width: int) -> int:
        if dense_width % self.granularity:
            raise ValueError(
                f"granularity={self.granularity} does not divide the feed-forward width, {dense_width}; choose less."
            )
        return dense_width // self.granularity


class _Copier:
    """Makes sparse blocks from dense ones. It keeps the last matrices that it read, as every copy needs them."""

    def __init__(self, plan: _Plan) -> None:
        self._plan, self._seeds, self._read = plan, random.Random(plan.seed), lru_cache(2)(LazyTensor.read)

    def block(self, layer: int, dense: list[LazyTensor], named: Callable[[str], list[str]]) -> dict[str, LazyTensor]:
        """`dense` is the gate, up and down matrices. `named` gives the stored names of a weight of ours."""
        gate, up, down = dense
        (d_model, _), dtype = down.spec.shape, down.spec.dtype
        experts, prefix = self._plan.experts, f"blocks.{layer}.feed_forward"
        router = partial(self._router, d_model, dtype, self._seeds.getrandbits(63))
        tensors = {named(f"{prefix}.router.weight")[0]: LazyTensor(TensorSpec((experts, d_model), dtype), router)}
        for weight, matrices, axis in (("up", [gate, up], 0), ("down", [down], 1)):
            names = named(f"{prefix}.experts.{weight}")
            slices = [self._slice(matrix, axis, expert, dtype) for expert in range(experts) for matrix in matrices]
            if "{e}" in names[0]:
                tensors.update(zip((name.format(e=e) for e in range(experts) for name in names), slices, strict=True))
            else:
                rows, columns = slices[0].spec.shape
                tensors[names[0]] = LazyTensor.cat(slices, TensorSpec((experts, len(matrices) * rows, columns), dtype))
        return tensors

    def _router(self, d_model: int, dtype: torch.dtype, seed: int) -> Iterator[Tensor]:
        slices, generator = self._plan.granularity, torch.Generator().manual_seed(seed)
        rows = torch.randn(self._plan.experts // slices, d_model, generator=generator) * _ROUTER_STD
        yield rows.repeat_interleave(slices, 0).to(dtype)

    def _slice(self, matrix: LazyTensor, axis: int, expert: int, dtype: torch.dtype) -> LazyTensor:
        slices, shape = self._plan.granularity, list(matrix.spec.shape)
        shape[axis] = self._plan.width(shape[axis])

        def pieces() -> Iterator[Tensor]:
            piece = self._read(matrix).chunk(slices, axis)[expert % slices].to(dtype)
            yield piece * slices if axis and slices > 1 else piece

        return LazyTensor(TensorSpec(tuple(shape), dtype), pieces)


def _ours(source: Source, plan: _Plan, native: bool) -> tuple[LazyCheckpoint, list[int], int]:
    """The result, its sparse layers and the parameters of one expert from each."""
    checkpoint = Checkpoint(source)
    config = checkpoint.config
    if config.moe:
        raise ValueError(f"{source.name} has experts already; give a dense model.")
    (sparse, _), blocks = plan.layers(config.num_layers), {}
    weights, copier = checkpoint.weights(), _Copier(plan)
    if is_quantized(weights):
        raise ValueError(f"{source.name} is quantised, so its copies could not be trained apart; give its original.")
    for layer in sparse:
        up, down = (weights.pop(f"blocks.{layer}.feed_forward.{name}") for name in ("up", "down"))
        up, down = up.view(up.spec.shape[1:]), down.view(down.spec.shape[1:])  # each is a stack of one expert
        d_ff = down.spec.shape[1]
        weights |= copier.block(layer, [*_split(up, d_ff, d_ff), down], lambda name: [name])
        sizes = {"d_model": config.d_model, "d_expert": plan.width(d_ff), "num_experts": plan.experts}
        blocks[layer] = validate(MoEConfig, sizes | {"top_k": plan.top_k})
    result = lazy_checkpoint(config.with_blocks(blocks), weights, checkpoint.tokenizer, native=native)
    return result, sparse, sum(moe.expert_parameters for moe in blocks.values())


def _theirs(source: Source, plan: _Plan) -> tuple[LazyCheckpoint, list[int], int]:
    from sparsegate.hf.meta_model import config_of
    from sparsegate.hf.upcycling import MOE_FAMILIES, moe_config

    if (family := str(source.config.get("model_type"))) not in MOE_FAMILIES:
        raise ValueError(
            f"{source.name} is of the family {family!r:.60}, which has experts already or has no exact match among "
            f"transformers' MoE families; give a dense model of ours, or one of {', '.join(MOE_FAMILIES)}."
        )
    config = config_of(source.config)
    (sparse, dense), width = plan.layers(config.num_hidden_layers), plan.width(config.intermediate_size)
    upcycled = moe_config(source.config, plan.experts, plan.top_k, width, dense)
    tensors, copier = _dense_tensors(source), _Copier(plan)
    named = partial(_stored_names, upcycled["model_type"])
    for layer in range(config.num_hidden_layers):
        prefix = f"blocks.{layer}"
        matrices = [*named(f"{prefix}.feed_forward.up"), *named(f"{prefix}.feed_forward.down")]
        if fused := tensors.pop(f"model.layers.{layer}.mlp.gate_up_proj.weight", None):  # Phi-3 stores them as one
            tensors.update(zip(matrices[:2], _split(fused, *[config.intermediate_size] * 2), strict=True))
        if fused := tensors.pop(f"model.layers.{layer}.self_attn.qkv_proj.weight", None):
            heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
            parts = _split(fused, *(count * upcycled["head_dim"] for count in heads))
            tensors.update(zip(named(f"{prefix}.attention.qkv"), parts, strict=True))
        if layer in sparse:
            block = [tensors.pop(name) for name in matrices]
            tensors |= copier.block(layer, block, named)
            if "shared_expert_intermediate_size" in upcycled:
                tensors |= _no_shared_expert(layer, config.hidden_size, block[0].spec.dtype)
    upcycled["dtype"] = upcycled.get("dtype") or str(block[0].spec.dtype).removeprefix("torch.")
    expert_size = len(sparse) * 3 * config.hidden_size * width
    return LazyCheckpoint(upcycled, tensors, TokenizerFiles.read(source.folder)), sparse, expert_size


def _stored_names(model_type: str, weight: str) -> list[str]:
    return FAMILIES.get(model_type, SparseFamily()).layouts(weight)[0]


def _dense_tensors(source: Source) -> dict[str, LazyTensor]:
    """The tensors that transformers would load, under the names that it gives them."""
    from sparsegate.hf.meta_model import MetaModel

    meta = MetaModel(source.config)
    tensors = {loaded: tensor for name, tensor in float_tensors(source).items() if (loaded := meta.weight_name(name))}
    tied = {"lm_head.weight", "model.embed_tokens.weight"} if meta.model.config.tie_word_embeddings else set()
    for name, weight in meta.weights.items():
        if name not in tensors:
            if name not in tied or not tied & tensors.keys():
                raise ValueError(f"{source.name} lacks {name}; give a whole checkpoint of a causal language model.")
        elif (spec := tensors[name].spec).shape != weight.shape or not spec.dtype.is_floating_point:
            raise ValueError(
                f"{name} of {source.name} is {list(spec.shape)} in {spec.dtype}, but its config.json implies "
                f"{list(weight.shape)} floats; give the weights and the config of one model."
            )
    return tensors


def _no_shared_expert(layer: int, d_model: int, dtype: torch.dtype) -> dict[str, LazyTensor]:
    """Qwen2-MoE always has a shared expert, which may be 0 wide."""
    shapes = {"shared.up": (0, d_model), "shared.down": (d_model, 0), "shared_gate": (1, d_model)}
    return {
        name: LazyTensor.of(torch.zeros(shape, dtype=dtype))
        for weight, shape in shapes.items()
        for name in _stored_names("qwen2_moe", f"blocks.{layer}.feed_forward.{weight}")
    }


def _split(matrix: LazyTensor, *rows: int) -> list[LazyTensor]:
    return [matrix.select(0, torch.arange(start, end)) for start, end in pairwise(accumulate(rows, initial=0))]
