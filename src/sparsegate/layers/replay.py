"""Recording the routes of one pass, and making a later pass take them.

Reinforcement learning needs this: the pass that trains on a sample must use the experts that produced it, though the
weights, the kernels or the padding have changed since.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from sparsegate.layers.moe import MoE
from sparsegate.layers.tape import LayerRoutes, Recorder, Tape


@dataclass
class Routes:
    """The routes of a batch through each layer. Index it like [B, L] token ids to take a part: `routes[:2, :-1]`."""

    layers: list[LayerRoutes] = field(default_factory=list)

    @classmethod
    def from_ids(cls, expert_ids: Iterable[Tensor], mask: Tensor | None = None) -> Self:
        """Routes that another engine recorded: [B, L, K] ids for each layer, and a [B, L] mask of real tokens."""
        layers = []
        for ids in expert_ids:
            real = torch.ones_like(ids[..., 0], dtype=torch.bool) if mask is None else mask.bool()
            if ids.is_floating_point() or real.shape != ids.shape[:-1]:
                raise ValueError(
                    f"Got {ids.dtype} ids of shape {list(ids.shape)} with a mask of shape {list(real.shape)}; "
                    "pass integer [B, L, K] ids and a [B, L] mask."
                )
            layers.append(LayerRoutes(ids, real, ids))
        return cls(layers)

    def __getitem__(self, index: Any) -> "Routes":
        return Routes([layer[index] for layer in self.layers])


@contextmanager
def record_routes(model: nn.Module, *, tapes: Iterable[Tape] | None = None) -> Iterator[Routes]:
    """Record the routes of one batch. The result is filled in when the block ends.

    Each further pass continues the same sequences, so a prompt and its cached decoding steps give one [B, L] record.

    Args:
        model: Any module that is, or contains, `MoE` layers.
        tapes: The tapes to record on, in place of those of the model's `MoE` layers.
    """
    tapes = _tapes(model, tapes)
    if any(tape.is_recorded for tape in tapes):
        raise RuntimeError("The model is already recording routes; end that block before starting another.")
    routes, recorders = Routes(), [Recorder(tape.num_experts) for tape in tapes]
    with ExitStack() as observers:
        for tape, recorder in zip(tapes, recorders, strict=True):
            observers.enter_context(tape.observed(recorder))
        yield routes
    if idle := [index for index, recorder in enumerate(recorders) if not recorder.passes]:
        raise RuntimeError(f"MoE layer {idle[0]} never ran; run the model inside the record_routes block.")
    routes.layers.extend(recorder.joined() for recorder in recorders)


@contextmanager
def replay_routes(model: nn.Module, routes: Routes, *, tapes: Iterable[Tape] | None = None) -> Iterator[None]:
    """Make each pass in the block use the recorded experts. The router still weighs them, and so still learns.

    A pass must hold the recorded real tokens in the same order, padded or packed in any way. Its backward pass may
    come at any time, under activation checkpointing too.

    Args:
        model: Any module that is, or contains, `MoE` layers.
        routes: From `record_routes` or `Routes.from_ids`.
        tapes: The tapes to play on, in place of those of the model's `MoE` layers.
    """
    tapes = _tapes(model, tapes)
    if len(routes.layers) != len(tapes):
        raise ValueError(
            f"The routes are for {len(routes.layers)} layers, but the model has {len(tapes)}; "
            "replay routes from the same architecture, after their record_routes block has ended."
        )
    with ExitStack() as replays:
        for tape, layer in zip(tapes, routes.layers, strict=True):
            replays.enter_context(tape.replaying(layer))
        yield


def _tapes(model: nn.Module, given: Iterable[Tape] | None) -> list[Tape]:
    tapes = list([m.tape for m in model.modules() if isinstance(m, MoE)] if given is None else given)
    if not tapes:
        raise ValueError(f"{type(model).__name__} holds no sparsegate.MoE layer; pass the model that holds them.")
    return tapes
