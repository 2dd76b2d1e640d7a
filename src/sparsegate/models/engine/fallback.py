"""The engine's cache and runner for any model but our decoder, such as one of transformers.

Such a model keeps its own cache, which cannot be cut or joined. So only prompts of one length that begin together share
a pass, and only the latest lone request is kept, for a prompt that continues all of it.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sparsegate.models.engine.guards import has_hooks
from sparsegate.models.engine.request import Request
from sparsegate.models.engine.runner import Scheduled
from sparsegate.models.running import device_of, inference


@dataclass(eq=False)
class _Shared:
    """The model's cache of some sequences. One that has ended idles along."""

    rows: int
    length: int = 0
    cache: Any = field(default=None, repr=False)


class Fallback:
    """A request's state is its `_Shared` and its row there, or () before its first pass."""

    nbytes = 0  # the model's own cache is not counted

    def __init__(self, model: Any) -> None:
        self._has_hooks = has_hooks(model)
        self._latest: tuple[list[int], _Shared] | None = None

    def is_observed(self) -> bool:
        return self._has_hooks

    def clear(self) -> None:
        self._latest = None

    def admit(self, request: Request, reuse: bool) -> None:
        latest, self._latest, request.state = self._latest, None, ()
        if reuse and latest and request.tokens(0, min(len(latest[0]), request.unread - 1)) == latest[0]:
            request.computed, request.state = len(latest[0]), (latest[1], 0)

    def reserve(self, request: Request, count: int) -> int:
        if request.state and request.state[0].length != request.computed:  # the others went on while it was paused
            request.computed, request.state = 0, ()
        return request.unread

    def advance(self, request: Request, count: int, logits: Tensor, row: int) -> None:
        request.computed += count

    def release(self, request: Request) -> None:
        if request.state and (request.state[0].rows, request.state[0].length) == (1, request.computed):
            self._latest = request.tokens(0, request.computed), request.state[0]

    def run(self, model: Any, scheduled: Scheduled) -> tuple[Tensor, None]:
        passes, logits = defaultdict[Any, list[Request]](list), dict[Request, Tensor]()
        for request, count in scheduled:
            passes[request.state[0] if request.state else None, count].append(request)
        for (shared, count), requests in passes.items():
            if shared is None:
                shared = _Shared(len(requests))
                for row, request in enumerate(requests):
                    request.state = shared, row
            start, ids = (
                shared.length,
                {each.state[1]: each.tokens(each.computed, each.computed + count) for each in requests},
            )
            rows = [ids.get(row, ids[requests[0].state[1]]) for row in range(shared.rows)]
            shared.length = start + count
            with inference(model):
                given, shared.cache = model.next_logits(torch.tensor(rows, device=device_of(model)), shared.cache)
            logits |= {request: given[request.state[1]] for request in requests}
        return torch.stack([logits[request] for request, _ in scheduled]).detach().to("cpu", torch.float32), None
