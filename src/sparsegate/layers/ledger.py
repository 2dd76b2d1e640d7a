"""One layer's auxiliary losses and counts, applied and taken in the backward pass.

The forward pass changes no state. It passes the routing weights through one identity node, and when backward reaches
that node it hands the auxiliary loss the factor that reached the task loss, and counts the pass. So accumulation and
loss scaling apply to both losses alike, and a pass that activation checkpointing repeats is still counted once.
"""

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sparsegate.functional import losses
from sparsegate.layers.config import Balancing
from sparsegate.layers.routing import Routing, Tokens, top_indices
from sparsegate.layers.totals import LOGGED, Totals
from sparsegate.torch_internals import after_backward, is_data_parallel_replica


@dataclass
class StepState:
    """What a `Balancer` shares with its ledgers: the ranks of a step, and the factor of its backward pass."""

    group: dist.ProcessGroup | None
    scale: Tensor | None = None
    """The gradient that reached the attached loss, for as long as its backward pass lasts."""
    reached: set["Ledger"] | None = None
    """The ledgers that the backward pass has come through, if its loss may be a mean over several calls."""

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        if dist.is_available() and dist.is_initialized():
            values = values.clone()
            dist.all_reduce(values, group=self.group)
        return values


class Ledger:
    """Applies the auxiliary losses of one router, ours or another library's, and counts its load over a step."""

    def __init__(self, num_experts: int, settings: Balancing) -> None:
        self.num_experts = num_experts
        self.settings = settings
        self.step: StepState | None = None
        self._pending: Totals | None = None
        self._step_choices: Tensor | None = None  # the step's choices so far on all ranks, for the global-batch scope
        # A compiled backward finds this ledger by the key. As a tensor, it lets layers share one compiled graph; as
        # one that needs a gradient, it brings backward here even when the routing weights need none.
        key = next(_keys)
        with torch.inference_mode(False):
            self._key = torch.tensor(key, dtype=torch.float64, device="cpu", requires_grad=True)
        _ledgers[key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.num_experts, self.settings)  # a copy has its own key, and no Balancer

    def track(self, routing: Routing, tokens: Tokens) -> Tensor:
        """Give the routing weights back, tied to this pass's losses and counts. The experts must use the result.

        Call it in training passes only. Padding need not be masked out of `routing` beforehand.
        """
        settings, experts, mask = self.settings, self.num_experts, tokens.mask
        picks = _real(routing.expert_ids if routing.picks is None else routing.picks, mask, experts)
        zero = routing.weights.new_zeros((), dtype=torch.float32)
        _check_width("smooth_load", routing.smooth_load, experts)
        _check_width("observed", routing.observed, experts)
        values, scaled_probs, choices = self._losses(routing, picks, tokens)
        loss = zero if routing.loss is None else routing.loss
        for name, value in values.items():
            loss = loss + getattr(settings, name) * value

        with torch.no_grad():
            if routing.loss is not None:
                values["router_loss"] = routing.loss
            if routing.logits is not None:
                values["logit_square"] = losses.token_mean(losses.widen(routing.logits).square(), mask).mean()
            logged = torch.stack([values.get(name, zero).float() for name in LOGGED])
            observed = zero.expand(experts) if routing.observed is None else routing.observed.float()
            real = picks.new_full((), picks.shape[0]) if mask is None else mask.sum()
            routed = (_real(routing.expert_ids, mask, experts) < experts).float().amax(-1).sum(dtype=torch.int64)
            dropped = torch.zeros_like(real) if routing.dropped is None else routing.dropped
            counts = torch.cat([losses.expert_counts(picks, experts), torch.stack([dropped, real - routed, real])])
            means = torch.cat([logged, observed])

        required = self._is_required(routing)
        return _AuxiliaryLoss.apply(routing.weights, loss, scaled_probs, self._key, counts, means, choices, required)

    def follows(self, layer: nn.Module, x: Tensor) -> bool:
        """Whether a pass of the router's layer is to be tracked: one in training, that backward will come through."""
        if not (layer.training and torch.is_grad_enabled()):
            return False
        if is_data_parallel_replica(layer) and self.step is not None:
            raise RuntimeError(DATA_PARALLEL)
        return x.requires_grad or any(weight.requires_grad for weight in layer.parameters())

    def guard_scores(self, routing: Routing) -> None:
        """Refuse a backward pass that trains the router through its scores, if no pass of the step is balanced."""

        def check() -> None:
            if self._pending is None:
                raise RuntimeError(_SCORES_ALONE)

        for scores in (routing.logits, routing.probs):
            if scores is not None and scores.requires_grad and self._is_required(routing):
                scores.register_hook(lambda _: after_backward(check))

    def take(self, device: torch.device) -> Totals:
        """The totals of the passes since the last call, on `device`."""
        pending, self._pending, self._step_choices = self._pending or Totals.zeros(self.num_experts, device), None, None
        return Totals(pending.counts.to(device), pending.sums.to(device))

    def forget(self, condition: Tensor) -> None:
        """Discard the passes since the last step if a boolean scalar holds, without reading it on the host."""

        def cleared(values: Tensor) -> Tensor:
            return values.masked_fill(condition.to(values.device), 0)

        if self._pending is not None:
            self._pending = Totals(cleared(self._pending.counts), cleared(self._pending.sums))
        if self._step_choices is not None:
            self._step_choices = cleared(self._step_choices)

    def _is_required(self, routing: Routing) -> bool:
        """Whether training would go wrong without a Balancer."""
        stateful = routing.loss is not None or routing.observed is not None
        return bool(self.settings.coefficients) or self.settings.bias_rate > 0 or stateful

    def _losses(
        self, routing: Routing, picks: Tensor, tokens: Tokens
    ) -> tuple[dict[str, Tensor], Tensor | None, Tensor | None]:
        """The configured losses, without coefficients.

        A global-batch balance loss is not among them: its f is known only in backward. For it come its two factors:
        E * P, and this pass's counts towards f.
        """
        settings, experts, mask = self.settings, self.num_experts, tokens.mask
        values, scaled_probs, choices = {}, None, None
        if settings.balance_loss or settings.device_loss:
            probs, ids = routing.probabilities(), picks
            _check_width("logits" if routing.probs is None else "probs", probs, experts)
            if settings.balance_counts == "first":
                ids = picks[:, :1]
            elif settings.balance_counts == "top":
                _check_width("logits", logits := routing.require("logits"), experts)
                ids = _real(top_indices(logits, picks.shape[1]), mask, experts)
            shape = (tokens.sequences, tokens.length)
            batch = probs.unflatten(0, shape), ids.unflatten(0, shape)
            flags = None if mask is None else mask.view(shape)
            each = settings.balance_scope == "sequence"
            if settings.balance_loss and settings.balance_scope == "global-batch":
                scaled_probs, choices = experts * losses.token_mean(probs, mask), losses.expert_counts(ids, experts)
            elif settings.balance_loss:
                values["balance_loss"] = losses.balance_loss(*batch, flags, per_sequence=each)
            if settings.device_loss:
                values["device_loss"] = losses.device_loss(*batch, settings.num_devices, flags, per_sequence=each)
        if settings.z_loss:
            values["z_loss"] = losses.z_loss(routing.require("logits"), mask)
        if settings.importance_loss:
            values["importance_loss"] = losses.importance_loss(routing.weights, picks, experts)
        if settings.load_loss:
            values["load_loss"] = losses.cv_squared(routing.require("smooth_load"))
        return values, scaled_probs, choices

    def _backward(
        self, counts: Tensor, means: Tensor, scaled_probs: Tensor | None, choices: Tensor | None, required: bool
    ) -> tuple[Tensor, Tensor]:
        """Count one pass, in backward. Gives the gradients of its loss and of its E * P."""
        step, probs_grad = self.step, means.new_zeros(self.num_experts)
        if step is None or step.scale is None:
            if required:
                raise RuntimeError(_NO_BALANCER if step is None else _NO_ATTACH)
            return means.new_zeros(()), probs_grad
        if step.reached is not None and self.settings.coefficients:
            if self in step.reached:
                raise RuntimeError(_AVERAGED_CALLS)
            step.reached.add(self)
        scale = step.scale.to(means, copy=True)
        if scaled_probs is not None and choices is not None:
            choices = step.sum_over_ranks(choices)
            self._step_choices = choices.clone() if self._step_choices is None else self._step_choices + choices
            shares = (self._step_choices / self._step_choices.sum().clamp(min=1)).float()
            probs_grad = scale * self.settings.balance_loss * shares
            means = means.clone()
            means[LOGGED.index("balance_loss")] = (shares * scaled_probs).sum()
        before = self._pending or Totals.zeros(self.num_experts, counts.device)
        self._pending = Totals(before.counts + counts, before.sums + means * counts[-1])
        return scale, probs_grad


_keys = itertools.count()
_ledgers: weakref.WeakValueDictionary[int, Ledger] = weakref.WeakValueDictionary()

_NO_BALANCER = (
    "This MoE layer has balancing configured but is training without a Balancer, so none of it would apply. Create "
    "balancer = sparsegate.Balancer(model, optimizer), and call balancer.attach(loss).backward(). "
    "Under a transformers Trainer, call sparsegate.hf.balance(trainer)."
)
_AVERAGED_CALLS = (
    "The attached loss averages several losses, and this MoE layer was called several times. Each call adds its "
    "auxiliary losses, so they may weigh too much. For a mean over n calls use balancer.attach(loss, scaled_by=1 / n), "
    "or pass scaled_by=1 if the calls are meant to add up."
)
_SCORES_ALONE = (
    "This MoE layer is training through the logits or probs of route() alone, so its configured balancing would not "
    "apply. Use the routing's weights in the loss too, or build the layer with balance_loss=0 and z_loss=0."
)
DATA_PARALLEL = (
    "Under nn.DataParallel each replica would add the auxiliary losses in full. Start one process for each device, "
    "as torchrun does, or show this one a single device with CUDA_VISIBLE_DEVICES."
)
_NO_ATTACH = (
    "backward() reached an MoE layer from a loss that was not attached, so its balancing would not apply. "
    "Call balancer.attach(loss).backward() instead of loss.backward()."
)


def _check_width(field: str, values: Tensor | None, num_experts: int) -> None:
    if values is not None and values.shape[-1:] != (num_experts,):
        raise ValueError(
            f"Routing.{field} has shape {list(values.shape)}, but balancing needs one column for each of the "
            f"{num_experts} experts; return only theirs, or switch that loss off and return your own as Routing.loss."
        )


def _real(ids: Tensor, mask: Tensor | None, num_experts: int) -> Tensor:
    return ids.long() if mask is None else ids.long().where(mask[:, None], num_experts)


@torch.library.custom_op("sparsegate::balance_backward", mutates_args=())
def _balance_backward(
    grad: Tensor,
    key: Tensor,
    counts: Tensor,
    means: Tensor,
    scaled_probs: Tensor | None,
    choices: Tensor | None,
    required: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """`Ledger._backward`, opaque to the compiler: taking `grad` keeps it in backward, and the key's gradient alive."""
    # If the layer is gone, and only its graph is left, it has no Balancer either.
    ledger = _ledgers.get(int(key)) or Ledger(counts.shape[0] - 3, Balancing())
    return *ledger._backward(counts, means, scaled_probs, choices, required), torch.zeros_like(key)


@_balance_backward.register_fake
def _(grad: Tensor, key: Tensor, counts: Tensor, means: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return means.new_empty(()), means.new_empty(counts.shape[0] - 3), torch.empty_like(key)


class _AuxiliaryLoss(torch.autograd.Function):
    """The identity on the routing weights, whose backward also starts that of the auxiliary loss."""

    @staticmethod
    def forward(
        ctx: Any,
        weights: Tensor,
        loss: Tensor,
        scaled_probs: Tensor | None,
        key: Tensor,
        counts: Tensor,
        means: Tensor,
        choices: Tensor | None,
        required: bool,
    ) -> Tensor:
        ctx.save_for_backward(key, counts, means, scaled_probs, choices)
        ctx.required = required
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        key, counts, means, scaled_probs, choices = ctx.saved_tensors
        with torch.no_grad():
            scale, probs_grad, key_grad = _balance_backward(
                grad, key, counts, means, scaled_probs, choices, ctx.required
            )
        return grad, scale, None if scaled_probs is None else probs_grad, key_grad, None, None, None, None
