"""Causal grouped-query attention, over whole sequences or over the pages of earlier tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function
from torch.nn.functional import scaled_dot_product_attention

from sparsegate.functional.derivatives import Gradients, first_derivative
from sparsegate.functional.fusion import can_fuse, untraced
from sparsegate.kernels.backends import has_cpu_kernels
from sparsegate.kernels.paging import PAGE, PagedState, Span

_WIDEST_HEAD, _WIDEST_IN_TRAINING = 1024, 256  # what a thread's workspace holds


def _has_kernel(device: torch.device, dtype: torch.dtype, head_dim: int, rows: int = 0) -> bool:
    return head_dim <= _WIDEST_HEAD and has_cpu_kernels(device, dtype, rows)


def attention_page(
    kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device, narrow: bool = False
) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and the dtype of one layer's page of keys and values. Its order is private.

    Args:
        narrow: whether fp16's precision is enough. Only the kernel's pages use it, as they have scales for its range.
    """
    if not _has_kernel(device, dtype, head_dim):
        return (kv_heads, 2, PAGE, head_dim), dtype
    dtype = torch.float16 if narrow else dtype
    return (kv_heads, 2, PAGE, head_dim + 4 // dtype.itemsize), dtype


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float | None = None,
    *,
    window: int | None = None,
    state: PagedState | None = None,
) -> Tensor:
    """Let each token attend to itself and to those before it. Returns [B, L, H, head_dim].

    Args:
        queries: [B, L, H, head_dim].
        keys: [B, L, kv_heads, head_dim], where kv_heads divides H.
        values: likewise.
        scale: multiplies the scores; by default 1 / sqrt(head_dim).
        window: a token sees only the latest so many, itself among them.
        state: the B * L tokens continue its spans, and are added to their pages. No gradient is then computed.
    """
    _check(queries, keys, values, window)
    scale = keys.shape[3] ** -0.5 if scale is None else scale
    if state is not None:
        _check_state(keys, state)
        if not _has_kernel(keys.device, keys.dtype, keys.shape[3]):
            return _attend_paged(queries, keys, values, scale, window, state)
        from sparsegate.kernels.cpu.attention import attend_paged

        return untraced(attend_paged)(queries, keys, values, scale, window, state)
    if _wants_gradient(queries, keys, values) or not _gains_from_kernel(queries, keys, values):
        return _attend(queries, keys.transpose(1, 2), values.transpose(1, 2), scale, window)
    from sparsegate.kernels.cpu.attention import attend

    return attend(queries, keys, values, scale, window)


def packed_attention(
    heads: Tensor,
    kv_heads: int,
    scale: float | None = None,
    *,
    window: int | None = None,
    state: PagedState | None = None,
) -> Tensor:
    """`attention` on heads [B, L, H + 2 * kv_heads, head_dim]: the queries, the keys and the values of one matmul.

    In this form the gradient has a kernel too, which writes it in one piece. It serves where no window hides a token.
    """
    is_plain = state is None and (window is None or window >= heads.shape[1])
    if is_plain and _wants_gradient(heads) and heads.shape[-1] <= _WIDEST_IN_TRAINING and _gains_from_kernel(heads):
        return _Attention.apply(heads, kv_heads, heads.shape[-1] ** -0.5 if scale is None else scale)
    return attention(*_split(heads, kv_heads), scale, window=window, state=state)


class _Attention(Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, kv_heads: int, scale: float) -> Tensor:
        from sparsegate.kernels.cpu.attention import attend

        queries, keys, values = _split(heads, kv_heads)
        _check(queries, keys, values, None)
        softmaxes = heads.new_empty(*queries.shape[:3], 2, dtype=torch.float32)
        out = attend(queries, keys, values, scale, None, softmaxes)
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


def _wants_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def _gains_from_kernel(*tensors: Tensor) -> bool:
    """The kernels compute in fp32, and yet only a matrix unit makes torch's attention faster in 16 bits."""
    first = tensors[0]
    rows = 0 if first.dtype == torch.float32 else first.shape[1]
    return can_fuse(*tensors) and _has_kernel(first.device, first.dtype, first.shape[-1], rows)


def _check(queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> None:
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
    if not (queries.dtype == keys.dtype == values.dtype and queries.device == keys.device == values.device):
        raise TypeError("queries, keys and values differ in dtype or device; give them the same.")
    if window is not None and window < 1:
        raise ValueError(f"window={window} would hide a token from itself; choose 1 or more, or None.")


def _check_state(keys: Tensor, state: PagedState) -> None:
    if (count := sum(span.count for span in state.spans)) != keys.shape[:2].numel():
        raise ValueError(f"keys has shape {list(keys.shape)}, but the state's spans have {count} tokens; give those.")
    page = state.page(state.spans[0], state.spans[0].start)
    known = (attention_page(keys.shape[2], keys.shape[3], keys.dtype, keys.device, narrow) for narrow in (True, False))
    if page.device != keys.device or (page.shape, page.dtype) not in known:
        raise ValueError(
            f"A page is {page.dtype} of shape {list(page.shape)}, which does not fit the keys; use attention_page."
        )


@torch.no_grad()
def _attend_paged(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, state: PagedState
) -> Tensor:
    counts, outputs = [span.count for span in state.spans], []
    entries = torch.stack([keys, values]).flatten(1, 2).permute(2, 0, 1, 3)  # [kv_heads, 2, T, head_dim]
    for span, rows, new in zip(state.spans, queries.flatten(0, 1).split(counts), entries.split(counts, 2), strict=True):
        seen = _extend(state, span, new, 0 if window is None else max(span.start + 1 - window, 0))
        all_keys, all_values = seen[None].to(rows.dtype).unbind(2)
        outputs.append(_attend(rows[None], all_keys, all_values, scale, window)[0])
    return torch.cat(outputs).view(queries.shape)


def _extend(state: PagedState, span: Span, new: Tensor, oldest: int) -> Tensor:
    """Store a span's keys and values, and give all that it has from position `oldest` on."""
    stop = span.start + span.count
    for first in range(span.start - span.start % PAGE, stop, PAGE):
        begin, end = max(first, span.start), min(first + PAGE, stop)
        state.page(span, first)[:, :, begin - first : end - first] = new[:, :, begin - span.start : end - span.start]
    first = oldest - oldest % PAGE
    return torch.cat([state.page(span, each) for each in range(first, stop, PAGE)], 2)[
        :, :, oldest - first : stop - first
    ]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
    """Keys and values are [B, kv_heads, S, head_dim]. The queries are those of their last L positions."""
    length, seen, visible = queries.shape[1], keys.shape[2], None
    if 1 < length < seen or (window is not None and window < seen):
        visible = torch.ones(length, seen, dtype=torch.bool, device=keys.device).tril(seen - length)
        visible = visible if window is None else visible.triu(seen - length + 1 - window)
    group = queries.shape[2] // keys.shape[1]
    if keys.is_cuda and group > 1 and (visible is not None or keys.dtype == torch.float32):
        # The fused kernel for these takes no shared heads, and torch's fallback would hold every score.
        keys, values = (each.repeat_interleave(group, 1) for each in (keys, values))
    causal, grouped = visible is None and length == seen, queries.shape[2] != keys.shape[1]
    return scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, visible, is_causal=causal, scale=scale, enable_gqa=grouped
    ).transpose(1, 2)
