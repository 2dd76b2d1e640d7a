"""Watching the routes that really run, in a model of our own layers, of transformers' or of both."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from sparsegate.layers import MoE, Routing, Tape, Tokens
from sparsegate.models import LanguageModel
from sparsegate.models.running import module_of

if TYPE_CHECKING:
    from sparsegate.hf.hooks import LayerAdapter

OnRoutes = Callable[[int, Tensor, Tensor, Tensor], None]


class RoutedLayer(NamedTuple):
    """An MoE layer that text goes through."""

    depth: int
    """The number of its block in the model, with dense blocks counted: the first number in its name, or 0."""
    num_experts: int
    experts: nn.Module
    """Its routed experts, called as `experts(x, expert_ids, weights)`."""
    tape: Tape


def routed_layers(model: LanguageModel | nn.Module) -> list[RoutedLayer]:
    """List the model's MoE layers, in order. There is at least one."""
    module = model if isinstance(model, nn.Module) else module_of(model)
    names = {each: name for name, each in module.named_modules()}
    layers: Sequence[MoE | LayerAdapter] = [each for each in names if isinstance(each, MoE)]
    if any(kind.__name__ == "PreTrainedModel" for each in names for kind in type(each).__mro__):
        from sparsegate.hf.hooks import moe_layers

        layers = moe_layers(module)
    if not layers:
        raise ValueError("The model is dense, so it has no routes; give a Mixture-of-Experts model.")
    found = []
    for layer in layers:
        depth = next((int(part) for part in names[layer.experts].split(".") if part.isdecimal()), 0)
        found.append(RoutedLayer(depth, layer.tape.num_experts, layer.experts, layer.tape))
    return found


@contextmanager
def watch_routes(model: LanguageModel | nn.Module, on_routes: OnRoutes) -> Iterator[list[RoutedLayer]]:
    """Call `on_routes(index, x, expert_ids, weights)` each time that an MoE layer is about to run its experts.

    `index` is the layer's place in the list that the block is given. `x` is [T, D], and the others are [T, K], where
    the id E means "no expert". The T rows are the pass's [B, L] positions, padding included. A looped model calls back
    several times a pass for one layer. The callback may itself run the layer's experts, which is not reported,
    and neither is a pass that activation checkpointing repeats.
    """
    layers = routed_layers(model)

    def observe(index: int, routing: Routing, _: Tokens, x: Tensor) -> None:
        on_routes(index, x, routing.expert_ids, routing.weights)

    with ExitStack() as observers:
        for index, layer in enumerate(layers):
            observers.enter_context(layer.tape.observed(partial(observe, index)))
        yield layers


def describe_load(counts: Sequence[int]) -> dict[str, Any]:
    """Describe one layer from how many tokens picked each expert."""
    total = max(sum(counts), 1)
    shares = [count / total for count in counts]
    return {"load": shares, "max_vio": max(max(shares) * len(shares) - 1, 0.0), "dead_experts": shares.count(0)}
