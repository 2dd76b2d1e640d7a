"""Recording and replaying the routes of a transformers model."""

from contextlib import AbstractContextManager

from torch import nn

from sparsegate import layers
from sparsegate.hf.hooks import Layer, moe_layers, readable_layers_of
from sparsegate.layers import MoE, Routes, Tape


def record_routes(model: nn.Module) -> AbstractContextManager[Routes]:
    """`sparsegate.record_routes` for a transformers model. It takes the padding from `attention_mask`."""
    return layers.record_routes(model, tapes=_tapes(moe_layers(model)))


def replay_routes(model: nn.Module, routes: Routes) -> AbstractContextManager[None]:
    """`sparsegate.replay_routes` for a transformers model. It takes the padding from `attention_mask`."""
    return layers.replay_routes(model, routes, tapes=_tapes(readable_layers_of(model, "replay routes in")))


def _tapes(found: list[MoE | Layer]) -> list[Tape]:
    for layer in found:
        if isinstance(layer, Layer) and layer.calls > 1:
            raise ValueError(
                f"{layer.block.name} runs {layer.calls} times a pass, but routes hold one choice for each token and "
                "layer; read its routes with a forward pre-hook on that module."
            )
    return [layer.tape for layer in found]
