"""One pass of our decoder over a ragged batch: as a graph on a CPU, and in Python wherever a graph could differ."""

import logging
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from sparsegate import torch_internals
from sparsegate.kernels.backends import has_cpu_kernels
from sparsegate.kernels.paging import PagedState, Span
from sparsegate.layers import Experts, MoE
from sparsegate.layers.experts import LoraExperts
from sparsegate.layers.routers import ROUTERS
from sparsegate.models.decoder import Block, Decoder, DenseFeedForward, Step
from sparsegate.models.engine.cache import PagedCache
from sparsegate.models.engine.guards import has_hooks
from sparsegate.models.engine.request import Request
from sparsegate.models.mixer import Mixer
from sparsegate.models.norm import RMSNorm
from sparsegate.models.running import inference

if TYPE_CHECKING:
    from sparsegate.kernels.cpu.graph import Graph

    _Graph = Graph[tuple[Tensor, Tensor]]

log = logging.getLogger(__name__)

Scheduled = Sequence[tuple[Request, int]]
"""The requests of a pass, each with the number of its tokens to read."""

_PURE = {Decoder, Block, DenseFeedForward, RMSNorm, MoE, Experts, LoraExperts, nn.ModuleList, *ROUTERS.values()}
"""These classes, and mixers, do nothing but compute. Any other may have effects that no tensor shows."""

_MOST_KEPT = 16  # sequences. A graph holds their logits, so of the larger ones only the latest is kept.
_LAUNCHES_IN_A_LAYER = 16


class DecoderRunner:
    """Lasts while the model is unchanged.

    Attributes:
        graphs: decoding steps, by their number of sequences and of threads. A prefill's graph is used once: Python is
            several times faster if it runs first than between large kernels, which flush it from the caches.
        graph_break: why passes run in Python, if they do.
    """

    def __init__(self, model: Decoder, cache: PagedCache) -> None:
        self.cache, self.graphs = cache, dict[tuple[int, int], "_Graph | None"]()
        self.graph_break = _graph_break(model)
        self._has_hooks, self._may_capture = has_hooks(model), self.graph_break is None
        self._tapes = [each.tape for each in model.modules() if isinstance(each, MoE)]

    def is_observed(self) -> bool:
        """Whether something expects to see each token pass through the model."""
        return bool(self._has_hooks or torch_internals.count_dispatch_modes() or any(t.running for t in self._tapes))

    def run(self, model: Decoder, scheduled: Scheduled) -> tuple[Tensor, list[int] | None]:
        """The fp32 logits [S, V] after each request's last token, which last until the next pass.

        A graph also draws a token from each row: after a pass, Python runs from memory, and ten times more slowly.
        """
        packed = self._pack(scheduled)
        if self._may_capture and not self.is_observed():
            key = len(scheduled), torch.get_num_threads()
            if any(count > 1 for _, count in scheduled):
                graph = self._capture(model, scheduled, packed, _LAUNCHES_IN_A_LAYER)
            elif key in self.graphs:
                graph = self.graphs[key]
            else:
                self.graphs = {other: kept for other, kept in self.graphs.items() if other[0] <= _MOST_KEPT}
                graph = self.graphs[key] = self._capture(model, scheduled, packed)
            if graph and (result := graph.replay([packed])):
                return result[0], result[1].tolist()
        with inference(model):
            return self._forward(model, scheduled, packed, trim=False).to("cpu", torch.float32), None

    def _capture(self, model: Decoder, scheduled: Scheduled, packed: Tensor, *run_length: int) -> "_Graph | None":
        from sparsegate.kernels.cpu.graph import Graph, GraphBreak
        from sparsegate.kernels.cpu.sampling import draw

        def step(packed: Tensor) -> tuple[Tensor, Tensor]:
            logits = self._forward(model, scheduled, packed, trim=True)
            return logits, draw(logits, packed[-4 * len(scheduled) :])

        try:
            with inference(model):
                return Graph(step, [packed], *run_length)
        except GraphBreak as error:
            if self.graph_break is None:
                log.info("Some passes run in Python, which is slower, because the model calls %s.", error)
            self.graph_break = f"it calls {error}"
            return None

    def _pack(self, scheduled: Scheduled) -> Tensor:
        """All that differs from one pass to the next, in one tensor. `_forward` takes it apart."""
        ids, positions = array("q"), array("q")
        for request, count in scheduled:
            ids.extend(request.tokens(request.computed, request.computed + count))
            positions.extend(range(request.computed, request.computed + count))
        last = [end - 1 for end in accumulate(count for _, count in scheduled)]
        words = ids + positions + array("q", last + [ids[row] for row in last])
        for group in range(len(self.cache.groups)):
            for request, count in scheduled:
                words.extend((request.computed, count, request.state.tables[group].address))
        for request, _ in scheduled:
            words.extend(request.next_words())
        return torch.frombuffer(words, dtype=torch.int64)

    def _forward(self, model: Decoder, scheduled: Scheduled, packed: Tensor, *, trim: bool) -> Tensor:
        counts, rows = [count for _, count in scheduled], len(scheduled)
        shape = (rows, counts[0]) if len(set(counts)) == 1 else (1, sum(counts))
        sizes = [sum(counts), sum(counts), rows, rows]
        ids, positions, last, last_ids = packed[: sum(sizes)].to(self.cache.device).split(sizes)
        tables, states = packed[sum(sizes) : -4 * rows].view(-1, rows, 3), dict[int, PagedState]()
        for i, group in enumerate(self.cache.groups):
            spans = [Span(request.computed, count, request.state.tables[i]) for request, count in scheduled]
            states |= {layer: PagedState(spans, tables[i], place) for place, layer in enumerate(group.layers)}
        return model.step(Step(ids.view(shape), positions.view(shape), states, last, last_ids[:, None], trim))


def _graph_break(model: Any) -> str | None:
    if not has_cpu_kernels(model.embedding.device):
        return "the CPU kernels do not serve it"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    for name, module in model.named_modules():
        is_changed = torch_internals.is_compiled(module) or any(map(callable, vars(module).values()))
        if is_changed or not (type(module) in _PURE or isinstance(module, Mixer)):
            return f"{name or 'it'} has code of its own"
    return None
