"""Whether the auxiliary losses keep their weight when a step accumulates several backward passes.

They take the factor that reaches an attached loss, so they miss a division that came before `attach`. Such a division
looks like any other part of the loss, and the first pass cannot know how many will follow. So it cannot be made up
for; but a second pass can tell that it may have happened, and stop.
"""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from sparsegate.torch_internals import eager, tree_leaves, tree_map_only

# Kinds of autograd node.
_TORCH_LOSS = re.compile(r"(\w+Loss(2D)?|BinaryCrossEntropy\w*)Backward\d")
_REDUCTION = re.compile(r"(Mean|Sum)Backward\d")
_SCALING = re.compile(r"(Mul|Div)Backward\d")
_NEUTRAL = re.compile(r"(Add|Sub|Neg|Clone|ToCopy|Stack|Cat|View|Squeeze|Unsqueeze|Select|Slice|Index)Backward\d")

_UNKNOWN_WEIGHT = (
    "This step accumulates several backward passes, and their losses were not divided after attach. If they were "
    "divided before it, the auxiliary losses would weigh too much. Divide afterwards, as in balancer.attach(loss) / n, "
    "or state the factor that the loss already holds, as in balancer.attach(loss, scaled_by=1 / n); it is 1 if the "
    "passes are meant to add up. Under a transformers Trainer, call sparsegate.hf.balance(trainer) in place of attach."
)


class MicroBatch:
    """What is known of how one attached loss was scaled."""

    def __init__(self, loss: Tensor, is_known: bool) -> None:
        self._value = loss.detach()
        self.is_known = is_known or _is_undivided(loss.grad_fn)
        self.gradients: list[Tensor] = []
        """Those of each value from the start of the backward pass to the attached loss, if it is followed."""

    def follow(self, attached: Tensor) -> Tensor:
        """The attached loss, in a form that notes what the loop does to it, where that matters."""
        return attached if self.is_known else _Followed.of(attached, self.gradients)

    def is_divided_afterwards(self) -> bool:
        """Each operation is judged alone, because a loss scale would hide a division in their product."""
        sizes = [each.abs().max().item() for each in self.gradients]
        return any(inner < outer for outer, inner in pairwise([1.0, *sizes]))

    def may_be_divided_before(self) -> bool:
        return not self.is_known and bool(self._value != 0)


class Accumulation:
    """The backward passes of one step. It reads values from the device only while their weight is in doubt."""

    def __init__(self) -> None:
        self._latest: MicroBatch | None = None
        self._is_divided = False

    def add(self, micro_batch: MicroBatch, is_first: Tensor | None) -> None:
        """`is_first` says whether no gradients are left of earlier passes. None stands for True."""
        if self._is_divided:
            return
        earlier, self._latest = self._latest, micro_batch
        if earlier is None or (earlier.is_known and micro_batch.is_known) or is_first is None or is_first:
            return
        self._is_divided = earlier.is_divided_afterwards() or micro_batch.is_divided_afterwards()
        if not self._is_divided and (earlier.may_be_divided_before() or micro_batch.may_be_divided_before()):
            raise RuntimeError(_UNKNOWN_WEIGHT)


def _is_undivided(loss: Node | None) -> bool:
    """Whether a loss is plainly one of torch's own, a mean or a sum, or a total of such terms."""
    pending, seen = [(loss, False)], set()
    while pending:
        node, is_reduced = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        reduces = bool(_REDUCTION.fullmatch(node.name()))
        if reduces or _NEUTRAL.fullmatch(node.name()):
            pending += [(each, is_reduced or reduces) for each, _ in node.next_functions]
        elif _SCALING.fullmatch(node.name()) or not (is_reduced or _TORCH_LOSS.fullmatch(node.name())):
            return False
    return True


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
