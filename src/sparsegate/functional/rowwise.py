"""The rest of a language model's layer: torch's functions, each fused into one pass where it runs eagerly on a CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function

from sparsegate.functional.checks import INTEGERS
from sparsegate.functional.derivatives import Gradients, first_derivative
from sparsegate.functional.fusion import can_fuse, is_capturing, kernels
from sparsegate.functional.matmuls import linear
from sparsegate.kernels.quantization import is_quantized, stored

IGNORED = -100


class _RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return kernels().norm.forward(x, weight, eps)

    @staticmethod
    @first_derivative
    def backward(ctx: Any, grad: Tensor, x: Tensor, weight: Tensor) -> Gradients:
        return *kernels().norm.backward(grad.view_as(x), x, weight.view(x.shape[-1:]), ctx.eps), None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Scale each row of x [..., D] to a root mean square of 1, and then by weight [D]."""
    if can_fuse(x, weight) and x.dim() and weight.shape == x.shape[-1:]:
        return _RmsNorm.apply(x, weight, eps) if torch.is_grad_enabled() else kernels().norm.forward(x, weight, eps)
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight.to(x.dtype), eps)


class _Rotary(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.heads = heads
        return kernels().rotary.rotate(x, cos, sin, heads)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        cos, sin = ctx.saved_tensors
        return rotary(grad, cos, -sin, ctx.heads), None, None, None


def rotary(x: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """Rotary positions (arXiv:2104.09864), pairing channel i with i + N as transformers does.

    Args:
        x: [..., L, H, head_dim].
        cos: [L, N] or [..., L, N], of each position's angles. It gets no gradient. Channels past 2 * N do not turn.
        sin: likewise.
        heads: how many of the H heads turn. The rest, the values, pass unchanged.
    """
    positions = x.shape[-3:-2] if cos.dim() == 2 else x.shape[:-2]
    fits = x.dim() > 2 and cos.shape == sin.shape and cos.shape[:-1] == positions
    if not (fits and 0 < 2 * cos.shape[-1] <= x.shape[-1] and 0 <= heads <= x.shape[-2]):
        raise ValueError(
            f"x has shape {list(x.shape)}, cos {list(cos.shape)} and sin {list(sin.shape)}, with heads={heads}; "
            "give [..., L, H, head_dim], [L, N] twice with N up to head_dim / 2, and at most H."
        )
    if can_fuse(x, cos, sin):
        if not torch.is_grad_enabled():
            return kernels().rotary.rotate(x, cos, sin, heads)
        return _Rotary.apply(x, cos.detach(), sin.detach(), heads)
    cos, sin = cos.detach()[..., None, :], sin.detach()[..., None, :]
    low, high, rest = x[..., :heads, :].tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)
    return torch.cat([turned.to(x.dtype), x[..., heads:, :]], -2)


def rotary_angles(positions: Tensor, frequencies: Sequence[float], scale: float = 1) -> tuple[Tensor, Tensor]:
    """The fp32 `cos` and `sin` for `rotary`, both [..., N] and times `scale`, of positions [...] at N frequencies."""
    if is_capturing():
        return kernels().rotary.angles(positions, frequencies, scale)
    angles = positions[..., None] * torch.tensor(frequencies, dtype=torch.float32, device=positions.device)
    return angles.cos() * scale, angles.sin() * scale


class _CrossEntropy(Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        totals = kernels().softmax.logsumexp(logits)
        ctx.save_for_backward(logits, totals, targets)
        return totals - logits.gather(1, targets[:, None])[:, 0]

    @staticmethod
    @first_derivative
    def backward(ctx: Any, grad: Tensor, *saved: Tensor) -> Gradients:
        return kernels().softmax.cross_entropy_backward(grad, *saved), None


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor, backend: str = "auto") -> Tensor:
    """The mean cross-entropy of `linear(x, weight)`, in fp32 or wider, over the `targets` [...] that are not -100."""
    if targets.is_floating_point():
        raise TypeError(f"targets is {targets.dtype}; give token ids as integers.")
    if targets.shape != x.shape[:-1]:
        raise ValueError(f"targets has shape {list(targets.shape)}, but x has {list(x.shape)}; give one for each row.")
    x, targets = x.reshape(-1, x.shape[-1]), targets.reshape(-1).long()
    if backend == "torch" or not can_fuse(x, weight):
        logits = linear(x, weight, backend=backend)
        return torch.nn.functional.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), targets)
    if not (scored := targets != IGNORED).all():  # a prompt or padding need not go through the largest matmul
        x, targets = x[scored], targets[scored]
    if (bad := targets[(targets < 0) | (targets >= len(weight))]).numel():
        raise ValueError(f"the target {bad[0].item()} is not in the vocabulary; use 0 to {len(weight) - 1}, or -100.")
    return _CrossEntropy.apply(linear(x, weight, backend=backend), targets).mean()


def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    """The rows `ids` [...] of weight [V, D]. A quantised weight gives fp32, and so does a 16-bit one on a CPU."""
    if _can_look_up(ids, weight):
        from sparsegate.kernels.cpu import quantized

        return quantized.lookup(ids, weight)
    rows = torch.nn.functional.embedding(ids, weight)
    return rows.float() if is_quantized(weight) or (weight.device.type == "cpu" and weight.itemsize == 2) else rows


def _can_look_up(ids: Tensor, weight: Tensor) -> bool:
    return (
        not (weight.requires_grad and torch.is_grad_enabled())
        and ids.dtype in INTEGERS
        and weight.dim() == 2
        and stored(weight).stride(1) == 1
        and can_fuse(ids, dtype=torch.float32)
        and can_fuse(stored(weight), dtype=torch.float32 if is_quantized(weight) else None)
    )
