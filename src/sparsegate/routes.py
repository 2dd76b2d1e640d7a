"""Watching the routes that really run, in a model of our own layers, of transformers' or of both."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from sparsegate.layers import MoE
from sparsegate.models import LanguageModel
from sparsegate.models.running import module_of

if TYPE_CHECKING:
    from sparsegate.hf.hooks import Layer

OnRoutes = Callable[[int, Tensor, Tensor, Tensor], None]


class RoutedLayer(NamedTuple):
    """An MoE layer that text goes through."""

    depth: int
    """The number of its block in the model, with dense blocks counted: the first number in its name, or 0."""
    num_experts: int
    experts: nn.Module
    """Its routed experts, called as `experts(x, expert_ids, weights)`."""
    skips_by_weight: bool = False
    """Whether a weight of zero is how it says "no expert"."""


def routed_layers(model: LanguageModel | nn.Module) -> list[RoutedLayer]:
    """List the model's MoE layers, in order. There is at least one."""
    module = model if isinstance(model, nn.Module) else module_of(model)
    names = {each: name for name, each in module.named_modules()}
    layers: Sequence[MoE | Layer] = [each for each in names if isinstance(each, MoE)]
    if any(kind.__name__ == "PreTrainedModel" for each in names for kind in type(each).__mro__):
        from sparsegate.hf.hooks import moe_layers

        layers = moe_layers(module)
    if not layers:
        raise ValueError("The model is dense, so it has no routes; give a Mixture-of-Experts model.")
    found = []
    for layer in layers:
        experts, skips = (
            (layer.experts, False) if isinstance(layer, MoE) else (layer.block.experts, layer.skips_by_weight)
        )
        depth = next((int(part) for part in names[experts].split(".") if part.isdecimal()), 0)
        found.append(RoutedLayer(depth, layer.tape.num_experts, experts, skips))
    return found


@contextmanager
def watch_routes(model: LanguageModel | nn.Module, on_routes: OnRoutes) -> Iterator[list[RoutedLayer]]:
    """Call `on_routes(index, x, expert_ids, weights)` each time that an MoE layer is about to run its experts.

    `index` is the layer's place in the list that the block is given. `x` is [T, D], and the others are [T, K], where
    the id E means "no expert". The T rows are the pass's [B, L] positions, padding included. A looped model calls back
    several times a pass for one layer. The callback may itself run the layer's experts, which is not reported.
    """
    layers, busy = routed_layers(model), False

    def before_experts(index: int, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        nonlocal busy
        if busy:
            return
        x, expert_ids, weights = args[:3]
        if layers[index].skips_by_weight:
            expert_ids = expert_ids.where(weights != 0, layers[index].num_experts)
        busy = True
        try:
            on_routes(index, x, expert_ids, weights)
        finally:
            busy = False

    with ExitStack() as hooks:
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.experts.register_forward_pre_hook(partial(before_experts, index)))
        yield layers
