"""Whether the auxiliary losses keep their weight when a loop scales its loss, or accumulates several backward passes.

They take the factor that reaches an attached loss, so they miss a division that came before `attach`. Such a division
looks like any other part of the loss, and the first pass cannot know how many will follow. So it cannot be made up
for; but a second pass can tell that it may have happened, and stop. The first step also stops on a loss scale
that came before `attach`, and on a division by the number of tokens that came after it.
"""

import math
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from sparsegate.torch_internals import eager, saved_by, tree_leaves, tree_map_only

# Kinds of autograd node.
_TORCH_LOSS = re.compile(r"(\w+Loss(2D)?|BinaryCrossEntropy\w*)Backward\d")
_REDUCTION = re.compile(r"(Mean|Sum)Backward\d")
_SCALING = re.compile(r"(Mul|Div)Backward\d")
_NEUTRAL = re.compile(
    r"(Add|Sub|Neg|Clone|ToCopy|Stack|Cat|View|UnsafeView|Squeeze|Unsqueeze|Select|Slice|Index|Where|MaskedFill"
    r"|MaskedSelect)Backward\d"
)

_REDUCTION_SUM = 2  # how torch's losses store reduction="sum"
_SMALLEST_LOSS_SCALE = 256
_FEWEST_TOKENS = 16  # of a micro-batch. A smaller ratio may be a step that ran out of batches.

_UNKNOWN_WEIGHT = (
    "This step accumulates several backward passes, and their losses were not divided after attach. If they were "
    "divided before it, the auxiliary losses would weigh too much. Divide afterwards, as in balancer.attach(loss) / n, "
    "or state the factor that the loss already holds, as in balancer.attach(loss, scaled_by=1 / n); it is 1 if the "
    "passes are meant to add up. Under a transformers Trainer, call sparsegate.hf.balance(trainer) in place of attach."
)
_SCALED_BEFORE = (
    "The loss was multiplied by {factor:g} before attach, as by a GradScaler, so the auxiliary losses would weigh that "
    "much less. Scale afterwards, as in scaler.scale(balancer.attach(loss)), or pass scaled_by=1 if the factor is "
    "meant for the task loss alone."
)
_DIVIDED_SUM = (
    "A summed loss was divided by {divisor:g} after attach, in a step of {passes} micro-batches. The auxiliary losses "
    "are means over tokens already, so they would weigh too little. Divide by the tokens first, as in "
    "balancer.attach(loss / tokens, scaled_by=1 / {passes}), or pass scaled_by=1 if this is meant."
)


class MicroBatch:
    """What is known of how one attached loss was scaled.

    Args:
        is_known: Whether its weight is beyond doubt, whatever the loss looks like.
        is_first_step: Whether to look for the mistakes that every step would repeat. That reads values from the device.
    """

    def __init__(self, loss: Tensor, is_known: bool, is_first_step: bool) -> None:
        self._value = loss.detach()
        self._is_sum = False
        if is_first_step and not is_known and loss.grad_fn is not None:
            _refuse_loss_scale(loss.grad_fn)
            self._is_sum = _is_sum(loss.grad_fn)
        self.is_average = not is_known and _is_average(loss.grad_fn)
        """Whether it averages several losses, which may be those of micro-batches."""
        self.is_known = is_known or _is_undivided(loss.grad_fn)
        self.gradients: list[Tensor] = []
        """Those of each value from the start of the backward pass to the attached loss, if it is followed."""

    def follow(self, attached: Tensor) -> Tensor:
        """The attached loss, in a form that notes what the loop does to it, where that matters."""
        return attached if self.is_known and not self._is_sum else _Followed.of(attached, self.gradients)

    def divisor(self) -> float:
        """By how much the loss was divided after `attach`. A loss scale would hide that, so only divisions count."""
        sizes = [each.abs().max().item() for each in self.gradients]
        if not all(0 < size < math.inf for size in sizes):  # a weight of zero, or a loss scale that overflowed
            return math.inf
        return math.prod(max(outer / inner, 1) for outer, inner in pairwise([1.0, *sizes]))

    def may_be_divided_before(self) -> bool:
        return not self.is_known and bool(self._value != 0)

    def refuse_division_by_tokens(self, passes: int) -> None:
        if self._is_sum and _FEWEST_TOKENS * passes < (divisor := self.divisor()) < math.inf:
            raise RuntimeError(_DIVIDED_SUM.format(divisor=divisor, passes=passes))


class Accumulation:
    """The attached losses of one step. It reads values from the device only while their weight is in doubt."""

    def __init__(self) -> None:
        self._latest: MicroBatch | None = None
        self._count = 0
        self._is_divided = False

    def add(self, micro_batch: MicroBatch, is_first: Tensor | bool) -> None:
        """`is_first` says whether no gradients are left of earlier backward passes."""
        earlier, self._latest = self._latest, micro_batch
        self._count += 1
        if self._is_divided or earlier is None or (earlier.is_known and micro_batch.is_known) or is_first:
            return
        self._is_divided = earlier.divisor() > 1 or micro_batch.divisor() > 1
        if not self._is_divided and (earlier.may_be_divided_before() or micro_batch.may_be_divided_before()):
            raise RuntimeError(_UNKNOWN_WEIGHT)

    def end(self) -> None:
        if self._latest is not None:
            self._latest.refuse_division_by_tokens(self._count)


def _is_undivided(loss: Node | None) -> bool:
    """Whether a loss is plainly one of torch's own, a mean or a sum, or a total of such terms."""
    pending, seen = [(loss, False)], set()
    while pending:
        node, is_reduced = pending.pop()
        if node is None or (node, is_reduced) in seen:
            continue
        seen.add((node, is_reduced))
        if _REDUCTION.fullmatch(node.name()) or _NEUTRAL.fullmatch(node.name()):
            pending += [(each, is_reduced or _reduces_many(node)) for each, _ in node.next_functions]
        elif _SCALING.fullmatch(node.name()) or not (is_reduced or _TORCH_LOSS.fullmatch(node.name())):
            return False
    return True


def _is_average(loss: Node | None) -> bool:
    """Whether a loss is made of several reduced ones that are all divided. Terms with weights of their own are not."""
    pending, seen, terms = [(loss, False)], set(), dict[Node, bool]()
    while pending:
        node, is_divided = pending.pop()
        if node is None or (node, is_divided) in seen:
            continue
        seen.add((node, is_divided))
        name, inputs = node.name(), [each for each, _ in node.next_functions]
        of_several = any(each is not None and each.name().startswith("Stack") for each in inputs)
        if _TORCH_LOSS.fullmatch(name) or (_reduces_many(node) and not of_several):
            terms[node] = is_divided
        elif _SCALING.fullmatch(name) or _NEUTRAL.fullmatch(name) or _REDUCTION.fullmatch(name):
            of_several |= any(each is not None and each.name().startswith("Add") for each in inputs)
            divides = name.startswith("Div") or (of_several and name.startswith(("Mean", "Mul")))
            pending += [(each, is_divided or divides) for each in inputs]
    return len(terms) > 1 and all(terms.values())


def _reduces_many(node: Node) -> bool:
    """Loops call `mean` on a loss that is one number already, which says nothing of how that was made."""
    return bool(_REDUCTION.fullmatch(node.name())) and math.prod(saved_by(node, "self_sym_sizes")) > 1


def _is_sum(loss: Node) -> bool:
    if _TORCH_LOSS.fullmatch(loss.name()):
        return saved_by(loss, "reduction") == _REDUCTION_SUM
    return loss.name().startswith("Sum") and _reduces_many(loss)


def _refuse_loss_scale(loss: Node) -> None:
    """`GradScaler` multiplies by a float32 tensor. Autograd keeps a Python number in 64 bits."""
    factor = saved_by(loss, "other") if loss.name() == "MulBackward0" else None
    if factor is None or factor.requires_grad or factor.dtype != torch.float32:
        return
    if factor.item() >= _SMALLEST_LOSS_SCALE:
        raise ValueError(_SCALED_BEFORE.format(factor=factor.item()))


class _Followed(Tensor):
    """A loss that behaves as a plain tensor, and notes its gradient and that of each tensor computed from it."""

    _plain: Tensor
    _gradients: list[Tensor]

    @classmethod
    def of(cls, plain: Tensor, gradients: list[Tensor]) -> Tensor:
        plain.register_hook(lambda grad: gradients.append(grad.detach()))
        if type(plain) is not Tensor:
            return plain
        followed = plain.as_subclass(cls)
        followed._plain, followed._gradients = plain, gradients
        return followed

    @classmethod
    @eager
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        source = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        args, kwargs = tree_map_only(cls, lambda each: each._plain, (args, kwargs or {}))
        result = func(*args, **kwargs)
        is_loss = isinstance(result, Tensor) and result.requires_grad
        return cls.of(result, source._gradients) if is_loss else result
