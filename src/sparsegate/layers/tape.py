"""The one place where a layer's routes are observed or replayed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsegate.layers.recomputation import PassLocal
from sparsegate.layers.routing import Routing, Tokens
from sparsegate.torch_internals import current_backward, eager

Observer = Callable[[Routing, Tokens, Any], None]
"""It is given the routing of each pass, its tokens, and the experts' input [T, D] if the layer offers it."""


@dataclass(frozen=True)
class LayerRoutes:
    """One layer's routes for B sequences of length L."""

    expert_ids: Tensor
    """[B, L, K] experts that ran. The id E means "no expert"."""
    mask: Tensor
    """Boolean [B, L], True for real tokens."""
    picks: Tensor
    """[B, L, K] experts that the router chose, before any skip or drop."""

    def __getitem__(self, index: Any) -> "LayerRoutes":
        return LayerRoutes(self.expert_ids[index], self.mask[index], self.picks[index])


class Replayed(NamedTuple):
    """The routes for one pass, both int64 [T, K]."""

    picks: Tensor
    """The experts to weigh. Padding has expert 0, so that these can index the router's scores."""
    expert_ids: Tensor
    """The experts to run. Padding has the id E."""


class Tape:
    """Shows the routes of one router, ours or another library's, to observers, and holds the routes to replay.

    While `running`, the layer calls `read` before it chooses experts and `write` after. A pass that activation
    checkpointing repeats is not observed again, and is given the routes that the original pass was given.

    Args:
        abstains: whether the router itself may pick "no expert" for a real token.
    """

    def __init__(self, num_experts: int, choices: int, abstains: bool = False) -> None:
        self.num_experts = num_experts
        self.choices = choices
        self.abstains = abstains
        self.observers: list[Observer] = []
        self.replay = PassLocal[LayerRoutes | None](None)
        self._is_writing = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.num_experts, self.choices, self.abstains)  # nothing would ever stop a copy

    @property
    def running(self) -> bool:
        """Whether `read` or `write` has anything to do. Compiled code leaves its graph for both."""
        return bool(self.observers) or self.replay.is_in_use

    @property
    def is_recorded(self) -> bool:
        return any(isinstance(each, Recorder) for each in self.observers)

    @contextmanager
    def observed(self, observer: Observer) -> Iterator[None]:
        self.observers.append(observer)
        try:
            yield
        finally:
            self.observers.remove(observer)

    @contextmanager
    def replaying(self, routes: LayerRoutes) -> Iterator[None]:
        if self.replay.current is not None:
            raise RuntimeError("The model is already replaying routes; end that block before starting another.")
        self._check(routes)
        self.replay.set(routes)
        try:
            yield
        finally:
            self.replay.set(None)

    def _check(self, routes: LayerRoutes) -> None:
        """Refuse routes that this router could not have chosen."""
        ids = routes.picks[routes.mask].long()
        if ids.shape[-1] != self.choices:
            raise ValueError(
                f"The routes have {ids.shape[-1]} choices per token, but the layer makes {self.choices}; "
                "replay routes from the same architecture."
            )
        highest = self.num_experts if self.abstains else self.num_experts - 1
        if (bad := ids[(ids < 0) | (ids > highest)]).numel():
            raise ValueError(
                f"The routes name expert {int(bad[0])} for a real token, but the layer has experts 0 to "
                f"{self.num_experts - 1}; replay routes from the same architecture, with their padding masked."
            )

    @eager
    def read(self, tokens: Tokens, device: torch.device) -> Replayed | None:
        """The routes to replay, if any. The n-th real token gets those of the n-th real token that was recorded."""
        routes = self.replay.get() if self.replay.is_in_use else None
        if routes is None:
            return None
        real = _flags(tokens, device).flatten()
        if (given := int(real.sum())) != (recorded := int(routes.mask.sum())):
            raise ValueError(
                f"This pass has {given} real tokens, but the routes are for {recorded}; pass the same tokens in the "
                "same order, with padding masked, or select some routes as routes[rows, positions]."
            )

        def spread(ids: Tensor, padding: int) -> Tensor:
            rows = torch.full((real.shape[0], ids.shape[-1]), padding, device=device)
            return rows.index_put((real,), ids[routes.mask].to(rows))

        return Replayed(spread(routes.picks, 0), spread(routes.expert_ids, self.num_experts))

    @eager
    def write(self, routing: Routing, tokens: Tokens, x: Tensor | None = None) -> None:
        """Show a pass to the observers. What they run themselves is not shown."""
        if self._is_writing or current_backward() is not None:
            return
        self._is_writing = True
        try:
            for observer in self.observers:
                observer(routing, tokens, x)
        finally:
            self._is_writing = False


class Recorder:
    """The observer that keeps a layer's routes. Each pass continues the sequences of those before it."""

    def __init__(self, num_experts: int) -> None:
        self.num_experts = num_experts
        self.passes: list[LayerRoutes] = []

    def __call__(self, routing: Routing, tokens: Tokens, _: Any) -> None:
        if self.passes and (before := self.passes[0].mask.shape[0]) != tokens.sequences:
            raise ValueError(
                f"This pass has {tokens.sequences} sequences, but the recording has {before}; "
                "a recording follows one batch, so start another for a new batch."
            )
        mask = _flags(tokens, routing.expert_ids.device)

        def stored(ids: Tensor) -> Tensor:
            return ids.unflatten(0, mask.shape).int().where(mask[..., None], self.num_experts)

        ran = stored(routing.expert_ids)
        self.passes.append(LayerRoutes(ran, mask, ran if routing.picks is None else stored(routing.picks)))

    def joined(self) -> LayerRoutes:
        ran = torch.cat([each.expert_ids for each in self.passes], 1)
        dropless = all(each.picks is each.expert_ids for each in self.passes)
        picks = ran if dropless else torch.cat([each.picks for each in self.passes], 1)
        return LayerRoutes(ran, torch.cat([each.mask for each in self.passes], 1), picks)


def _flags(tokens: Tokens, device: torch.device) -> Tensor:
    shape = (tokens.sequences, tokens.length)
    return (
        torch.ones(shape, dtype=torch.bool, device=device) if tokens.mask is None else tokens.mask.view(shape).clone()
    )
