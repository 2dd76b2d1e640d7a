"""The routes of one batch through every MoE layer."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparsegate.data import Batch, total_loss
from sparsegate.models import LanguageModel
from sparsegate.routes import watch_routes


class LayerCall(NamedTuple):
    """A pass's visit to an MoE layer."""

    layer: int
    visit: int
    num_experts: int


class Routes(NamedTuple):
    """One layer's routes for the real tokens of a batch, both [T, K]. The id E means "no expert"."""

    expert_ids: NDArray[np.int64]
    weights: NDArray[np.float32]


class _AllRoutedError(Exception):
    """Ends a pass: what follows the last router changes no route, and the logits can be its largest tensor."""


class RouteCollector:
    """Runs a model for its routes. `calls` lists the layers in the order that a pass comes to them."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        order: list[int] = []
        with watch_routes(model, lambda index, *_: order.append(index)) as layers:
            total_loss(model, Batch.of([np.zeros(3, np.int32)]))
        self.calls = [
            LayerCall(layers[i].depth, order[:n].count(i), layers[i].num_experts) for n, i in enumerate(order)
        ]

    def routes(self, batch: Batch) -> list[Routes]:
        seen: list[tuple[Tensor, Tensor]] = []

        def note(_: int, __: Tensor, expert_ids: Tensor, weights: Tensor) -> None:
            seen.append((expert_ids, weights))
            if len(seen) == len(self.calls):
                raise _AllRoutedError

        with suppress(_AllRoutedError), watch_routes(self._model, note):
            total_loss(self._model, batch)
        real = slice(None) if batch.mask is None else batch.mask.flatten().numpy()
        routes = []
        for call, (expert_ids, weights) in zip(self.calls, seen, strict=True):
            if len(expert_ids) != batch.ids.numel():
                raise ValueError(
                    f"Layer {call.layer} routed {len(expert_ids)} rows for {batch.ids.numel()} tokens, so its routes "
                    "cannot be matched with the text; give a model that routes each token once."
                )
            choices = Routes(
                np.ascontiguousarray(expert_ids.to("cpu", torch.int64).numpy()[real]),
                np.ascontiguousarray(weights.to("cpu", torch.float32).numpy()[real]),
            )
            if not np.isfinite(choices.weights).all():
                raise FloatingPointError(
                    f"The routing weights of layer {call.layer} are not finite; the model's weights are damaged or "
                    "overflow their dtype."
                )
            routes.append(choices)
        return routes
