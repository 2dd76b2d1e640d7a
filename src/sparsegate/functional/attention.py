"""Causal grouped-query attention, with or without a cache of earlier tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function
from torch.nn.functional import scaled_dot_product_attention

from sparsegate.functional.derivatives import Gradients, first_derivative
from sparsegate.functional.fusion import can_fuse
from sparsegate.kernels.backends import choose_backend

CACHE_BLOCK = 64
"""A cache has room for a multiple of this many tokens. Its order is private within such a block, but not across."""

_WIDEST_HEAD, _WIDEST_IN_TRAINING = 1024, 256  # what a thread's workspace holds


def _has_kernel(device: torch.device, dtype: torch.dtype, head_dim: int, rows: int = 0) -> bool:
    return head_dim <= _WIDEST_HEAD and choose_backend("auto", device, dtype, rows) == "cpu"


def attention_cache(
    sequences: int, kv_heads: int, tokens: int, head_dim: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """An empty cache for `attention`, [B, kv_heads, 2, room, head_dim], with room for at least so many tokens."""
    shape = sequences, kv_heads, 2, -(-tokens // CACHE_BLOCK) * CACHE_BLOCK, head_dim
    if not _has_kernel(device, dtype, head_dim):
        return torch.zeros(shape, dtype=dtype, device=device)  # a mask does not hide a leftover NaN
    from sparsegate.kernels.cpu import memory

    return memory.empty(shape, dtype)


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float | None = None,
    cache: Tensor | None = None,
    starts: Tensor | None = None,
) -> Tensor:
    """Let each token attend to itself and to those before it. Returns [B, L, H, head_dim].

    Args:
        queries: [B, L, H, head_dim].
        keys: [B, L, kv_heads, head_dim], where kv_heads divides H.
        values: likewise.
        scale: multiplies the scores; by default 1 / sqrt(head_dim).
        cache: from `attention_cache`. The keys and values are added to it, and no gradient is computed.
        starts: int64 [B] on the CPU, how many tokens of each sequence the cache already holds.
    """
    _check(queries, keys, values, cache, starts)
    head_dim = keys.shape[3]
    scale = head_dim**-0.5 if scale is None else scale
    if cache is None or starts is None:
        if _wants_gradient(queries, keys, values) or not _gains_from_kernel(queries, keys, values):
            return _attend(queries, keys.transpose(1, 2), values.transpose(1, 2), scale, None)
        cache, starts = _fresh_cache(keys)
    if not _has_kernel(cache.device, cache.dtype, head_dim):
        return _extend(queries, keys, values, scale, cache, starts)
    from sparsegate.kernels.cpu.attention import attend

    run = torch.compiler.disable(attend) if torch.compiler.is_compiling() else attend
    return run(queries, keys, values, scale, cache, starts)


def packed_attention(heads: Tensor, kv_heads: int, scale: float | None = None, *cached: Tensor) -> Tensor:
    """`attention` on heads [B, L, H + 2 * kv_heads, head_dim]: the queries, the keys and the values of one product.

    In this form the gradient has a kernel too, which writes it in one piece.
    """
    if not cached and _wants_gradient(heads) and heads.shape[-1] <= _WIDEST_IN_TRAINING and _gains_from_kernel(heads):
        return _Attention.apply(heads, kv_heads, heads.shape[-1] ** -0.5 if scale is None else scale)
    return attention(*_split(heads, kv_heads), scale, *cached)


class _Attention(Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, kv_heads: int, scale: float) -> Tensor:
        from sparsegate.kernels.cpu.attention import attend

        queries, keys, values = _split(heads, kv_heads)
        _check(queries, keys, values, None, None)
        softmaxes = heads.new_empty(*queries.shape[:3], 2, dtype=torch.float32)
        out = attend(queries, keys, values, scale, *_fresh_cache(keys), softmaxes)
        ctx.save_for_backward(heads, out, softmaxes)
        ctx.scale = scale
        return out

    @staticmethod
    @first_derivative
    def backward(ctx: Any, grad: Tensor, heads: Tensor, out: Tensor, softmaxes: Tensor) -> Gradients:
        from sparsegate.kernels.cpu.attention import differentiate

        return differentiate(grad, heads, out, softmaxes, ctx.scale).to(heads.dtype), None, None


def _split(heads: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys, values = heads.split([heads.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2)
    return queries, keys, values


def _fresh_cache(keys: Tensor) -> tuple[Tensor, Tensor]:
    sequences, length, kv_heads, head_dim = keys.shape
    cache = attention_cache(sequences, kv_heads, length, head_dim, keys.dtype, keys.device)
    return cache, keys.new_zeros(sequences, dtype=torch.int64)


def _wants_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def _gains_from_kernel(*tensors: Tensor) -> bool:
    """The kernels compute in fp32, and yet only a matrix unit makes torch's attention faster in 16 bits."""
    first = tensors[0]
    rows = 0 if first.dtype == torch.float32 else first.shape[1]
    return can_fuse(*tensors) and _has_kernel(first.device, first.dtype, first.shape[-1], rows)


def _check(queries: Tensor, keys: Tensor, values: Tensor, cache: Tensor | None, starts: Tensor | None) -> None:
    shape = keys.shape
    if not (
        queries.dim() == len(shape) == 4
        and values.shape == shape == (*queries.shape[:2], shape[2], queries.shape[3])
        and shape[2] * shape[3]
        and queries.shape[2] % shape[2] == 0
    ):
        raise ValueError(
            f"queries has shape {list(queries.shape)}, keys {list(shape)} and values {list(values.shape)}; "
            "give [B, L, H, head_dim], and twice [B, L, kv_heads, head_dim] with a divisor of H."
        )
    device = queries.device
    if not (queries.dtype == keys.dtype == values.dtype and device == keys.device == values.device):
        raise TypeError("queries, keys and values differ in dtype or device; give them the same.")
    if cache is None and starts is None:
        return
    if cache is None or starts is None or not (starts.is_cpu and starts.dtype == torch.int64):
        raise ValueError("A cache and its starts go together; give both, the starts as int64 on the CPU.")
    room = cache.shape[3] if cache.dim() == 5 else 0
    if cache.shape != (shape[0], shape[2], 2, room, shape[3]) or room % CACHE_BLOCK or not cache.is_contiguous():
        raise ValueError(f"The cache has shape {list(cache.shape)} and keys {list(shape)}; use attention_cache.")
    if cache.device != device or torch.promote_types(cache.dtype, queries.dtype) != queries.dtype:
        raise TypeError(f"The cache is {cache.dtype} on {cache.device}; make it like the keys, or narrower.")
    if starts.shape != shape[:1] or not all(0 <= start <= room - shape[1] for start in starts.tolist()):
        raise ValueError(
            f"starts is {starts.tolist()}, for {shape[0]} sequences of {shape[1]} tokens in a cache of {room}; "
            "give a start for each, or a larger cache."
        )


@torch.no_grad()
def _extend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, cache: Tensor, starts: Tensor) -> Tensor:
    listed, length, device = starts.tolist(), queries.shape[1], queries.device
    new, stop = torch.stack([keys, values], 3).to(cache.dtype), max(listed) + length
    aligned, visible = min(listed) == max(listed), None
    if not aligned or (length > 1 and stop > length):
        positions = (starts[:, None] + torch.arange(length)).to(device)
        visible = (torch.arange(stop, device=device) <= positions[..., None])[:, None]
    if aligned:
        cache[:, :, :, stop - length : stop] = new.permute(0, 2, 3, 1, 4)
    else:
        cache[torch.arange(len(listed), device=device)[:, None], :, :, positions] = new
    all_keys, all_values = cache[:, :, :, :stop].to(queries.dtype).unbind(2)
    return _attend(queries, all_keys, all_values, scale, visible)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, visible: Tensor | None) -> Tensor:
    """Keys and values are [B, kv_heads, S, head_dim]. With no mask, there are S queries or the last one alone."""
    causal, grouped = visible is None and queries.shape[1] == keys.shape[2], queries.shape[2] != keys.shape[1]
    return scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, visible, is_causal=causal, scale=scale, enable_gqa=grouped
    ).transpose(1, 2)
