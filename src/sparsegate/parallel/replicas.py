"""Data parallelism for a model whose weights have their copies on different groups of ranks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sparsegate.layers.shards import local
from sparsegate.torch_internals import after_backward, current_backward, eager


class Replicas:
    """Averages each weight's gradient over the ranks that hold a copy of it, while the backward pass goes on.

    DistributedDataParallel would take one group for all weights, and experts have other copies than the rest.

    All ranks must send the same gradients in the same order, whichever of them each has. So at a layer's output they
    send those that are presumably ready, and at the end of the pass they agree on any that has changed since. A wrong
    guess costs only time, because averaging an average changes nothing.

    Args:
        everyone: all the ranks.
        copies: each weight, with the ranks that hold it.
    """

    def __init__(self, everyone: dist.ProcessGroup, copies: dict[Tensor, dist.ProcessGroup]) -> None:
        self._everyone = everyone
        self._copies = {each: group for each, group in copies.items() if each.is_floating_point() and group.size() > 1}
        self._paused = False
        self._passes: set[int | None] = set()  # reentrant checkpointing runs one backward pass inside another
        self._changed: set[Tensor] = set()  # since they were last averaged
        self._padded: set[Tensor] = set()  # with zeros, in place of a gradient of this rank's
        self._works: dict[Tensor, Any] = {}
        for weight in self._copies:
            trains = weight.requires_grad  # a frozen weight may thaw, and only a thawed one takes hooks
            weight.requires_grad_().register_hook(partial(self._wait, weight))
            weight.register_post_accumulate_grad_hook(self._note)
            weight.requires_grad_(trains)

    def send_at(self, layer: nn.Module, weights: Sequence[Tensor]) -> None:
        """Start averaging these gradients whenever backward reaches the layer's output."""
        weights = [weight for weight in weights if weight in self._copies]

        def reached(_: Tensor) -> None:
            if not self._paused:
                self._expect_end()
                self._send(weight for weight in weights if weight.requires_grad)

        @eager
        def watch(_layer: nn.Module, _inputs: Any, output: Tensor) -> None:
            is_recomputed = current_backward() is not None
            if output.requires_grad and not is_recomputed:
                output.register_hook(reached)

        if weights:
            layer.register_forward_hook(watch)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def _note(self, weight: Tensor) -> None:
        self._changed.add(weight)
        self._padded.discard(weight)
        if not self._paused:
            self._expect_end()

    def _expect_end(self) -> None:
        if (current := current_backward()) not in self._passes:
            self._passes.add(current)
            after_backward(partial(self._end, current))

    @torch.no_grad()
    def _send(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            self._wait(weight)
            self._changed.discard(weight)
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
                self._padded.add(weight)
            group = self._copies[weight]
            self._works[weight] = dist.all_reduce(local(weight.grad).div_(group.size()), group=group, async_op=True)

    def _wait(self, weight: Tensor, *_: Tensor) -> None:
        """Nothing may be added to a gradient that is on its way."""
        if weight in self._works:
            self._works.pop(weight).wait()

    def _end(self, ended: int | None) -> None:
        self._passes.remove(ended)
        weights = list(self._copies)
        own = [(each in self._changed, each.grad is not None and each not in self._padded) for each in weights]
        dist.all_reduce(counts := torch.tensor(own, dtype=torch.int32, device=weights[0].device), group=self._everyone)
        changed, used = counts.T.tolist()
        self._send(compress(weights, changed))
        for weight, is_used in zip(weights, used, strict=True):
            self._wait(weight)
            if not is_used:
                weight.grad = None
        self._padded.clear()
