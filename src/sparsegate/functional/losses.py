"""The losses that train routers, as pure functions.

All of them compute in float32 (float64 stays float64), leave out the tokens that `mask` marks False, and give 0 when
no token is left.
"""

import torch
from torch import Tensor

from sparsegate.functional.checks import INTEGERS


def balance_loss(
    probs: Tensor, expert_ids: Tensor, mask: Tensor | None = None, *, per_sequence: bool = False
) -> Tensor:
    """Penalise uneven use of the experts: E * sum(f * P) (Switch Transformer, arXiv:2101.03961, eq. 4).

    f is each expert's share of the choices and P its mean probability. Both sum to 1, so uniform routing scores 1.0
    for every K. That is not a lower bound. Call it once per layer: pooled layers hide each other's collapse.

    Args:
        probs: [..., E] router probabilities, not logits.
        expert_ids: [..., K] choices before any capacity drops. The id E means "no expert" and is not counted.
        mask: [...], True for real tokens.
        per_sequence: Balance each sequence of a [..., L, E] input alone, and average over those that are not empty.
    """
    return device_loss(probs, expert_ids, probs.shape[-1], mask, per_sequence=per_sequence)


def device_loss(
    probs: Tensor, expert_ids: Tensor, num_devices: int, mask: Tensor | None = None, *, per_sequence: bool = False
) -> Tensor:
    """Penalise uneven use of equal runs of consecutive experts (DeepSeekMoE, arXiv:2401.06066, eq. 15).

    This is `balance_loss`, with the experts of each of `num_devices` devices taken as one.
    """
    num_experts = probs.shape[-1]
    if probs.ndim < 2 or expert_ids.shape[:-1] != probs.shape[:-1]:
        raise ValueError(
            f"probs has shape {list(probs.shape)} and expert_ids {list(expert_ids.shape)}; "
            "pass [..., E] and [..., K] for the same tokens."
        )
    if num_devices < 1 or num_experts % num_devices:
        raise ValueError(f"num_devices={num_devices} does not divide the {num_experts} experts; choose a divisor.")
    if mask is not None:
        mask = token_mask(mask, probs.shape[:-1])
    expert_ids = _real_ids(expert_ids, mask, num_experts)
    if not per_sequence:
        probs, expert_ids = probs.flatten(0, -2), expert_ids.flatten(0, -2)
        mask = None if mask is None else mask.flatten()

    def by_device(values: Tensor) -> Tensor:
        return values if num_devices == num_experts else values.unflatten(-1, (num_devices, -1)).sum(-1)

    counts = by_device(expert_counts(expert_ids, num_experts))
    choices = counts.sum(-1)
    each = (counts * by_device(token_mean(probs, mask))).sum(-1) / choices.clamp(min=1)
    return num_devices * each.sum() / (choices > 0).sum().clamp(min=1)


def z_loss(logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """Penalise large router logits (ST-MoE, arXiv:2202.08906, eq. 5).

    Args:
        logits: [..., E] router logits, before any softmax.
        mask: [...], True for real tokens.
    """
    if mask is not None:
        mask = token_mask(mask, logits.shape[:-1])
        logits = logits.where(mask[..., None], 0)  # or a NaN in the padding would reach the gradient
    return _mean(widen(logits).logsumexp(-1).square(), mask)


def importance_loss(weights: Tensor, expert_ids: Tensor, num_experts: int, mask: Tensor | None = None) -> Tensor:
    """Penalise uneven sums of routing weights (Shazeer et al., arXiv:1701.06538, eq. 7).

    Args:
        weights: [..., K] routing weights.
        expert_ids: [..., K]. The id `num_experts` means "no expert".
        num_experts: E.
        mask: [...], True for real tokens.
    """
    if weights.shape != expert_ids.shape:
        raise ValueError(
            f"weights has shape {list(weights.shape)} and expert_ids {list(expert_ids.shape)}; pass [..., K] for both."
        )
    expert_ids = _real_ids(expert_ids, None if mask is None else token_mask(mask, weights.shape[:-1]), num_experts)
    weights = widen(weights).flatten()
    importance = weights.new_zeros(num_experts + 1).scatter_add(0, expert_ids.flatten(), weights)
    return cv_squared(importance[:-1])


def cv_squared(totals: Tensor) -> Tensor:
    """The squared coefficient of variation of [E] totals, with the population variance."""
    totals = widen(totals)
    return totals.var(correction=0) / (totals.mean().square() + 1e-10)


def competitive_loss(gate_logits: Tensor, outputs: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Make experts compete for each case: -log sum(g * exp(-|t - o|^2 / 2)) (Jacobs et al. 1991, eq. 1.3).

    Each expert must produce the whole target, and learns in proportion to how well it already does.

    Args:
        gate_logits: [..., E], before the softmax that gives g.
        outputs: [..., E, N], every expert's own output.
        target: [..., N].
        mask: [...], True for real cases.
    """
    if outputs.shape != (*gate_logits.shape, target.shape[-1]) or target.shape[:-1] != gate_logits.shape[:-1]:
        raise ValueError(
            f"gate_logits has shape {list(gate_logits.shape)}, outputs {list(outputs.shape)} and target "
            f"{list(target.shape)}; pass [..., E], [..., E, N] and [..., N]."
        )
    errors = widen(outputs) - target[..., None, :]
    if mask is not None:
        mask = token_mask(mask, target.shape[:-1])
        gate_logits, errors = gate_logits.where(mask[..., None], 0), errors.where(mask[..., None, None], 0)
    return _mean(-(widen(gate_logits).log_softmax(-1) - errors.square().sum(-1) / 2).logsumexp(-1), mask)


def expert_counts(expert_ids: Tensor, num_experts: int) -> Tensor:
    """Count the choices of each expert: [..., T, K] ids give int64 [..., E]. The id E is not counted."""
    ids = expert_ids.flatten(-2).long()
    counts = ids.new_zeros(*ids.shape[:-1], num_experts + 1)
    return counts.scatter_add(-1, ids, ids.new_ones(()).expand_as(ids))[..., :-1]


def token_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """Average [..., T, N] values over the tokens that the boolean [..., T] mask marks, giving [..., N]."""
    values = widen(values)
    if mask is None:
        return values.sum(-2) / max(values.shape[-2], 1)
    return values.where(mask[..., None], 0).sum(-2) / mask.sum(-1, keepdim=True).clamp(min=1)


def token_mask(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Check that a mask has one flag per token, and give it as booleans."""
    if mask.shape != shape:
        raise ValueError(f"mask has shape {list(mask.shape)}; pass one flag per token, of shape {list(shape)}.")
    if mask.is_floating_point():  # it could be additive, where 0 marks the real tokens
        raise TypeError(f"mask has dtype {mask.dtype}; pass booleans or integers, with True or 1 for real tokens.")
    return mask.bool()


def widen(values: Tensor) -> Tensor:
    """Cast to the precision of routing: float32, or float64 if the values have it."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def _real_ids(expert_ids: Tensor, mask: Tensor | None, num_experts: int) -> Tensor:
    """Give int64 ids, in which padding has "no expert". A narrower type may be unable to hold that id."""
    if expert_ids.dtype not in INTEGERS:
        raise TypeError(f"expert_ids has dtype {expert_ids.dtype}; pass the experts' integer ids, not their weights.")
    return expert_ids.long() if mask is None else expert_ids.long().where(mask[..., None], num_experts)


def _mean(values: Tensor, mask: Tensor | None) -> Tensor:
    return token_mean(values.reshape(-1, 1), None if mask is None else mask.flatten()).squeeze(0)
