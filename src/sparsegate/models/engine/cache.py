"""The state of a decoder's mixers for each request, in pages that are made as they are needed."""

import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegate.kernels.backends import has_cpu_kernels
from sparsegate.kernels.paging import PAGE, PageTable
from sparsegate.models.engine.prefixes import Key, PrefixCache, keys_of
from sparsegate.models.engine.request import Request
from sparsegate.models.memory import free_memory
from sparsegate.models.mixer import StateSpec

_LOGITS = "logits"
_FREE_SHARE, _PREFIX_SHARE = 0.9, 0.25
_USUAL_PREFIXES = 256 << 20  # bytes
_USUAL_SNAPSHOTS = 8  # of a recurrent state, beside those bytes. A request leaves up to four.


class State(NamedTuple):
    """A running request's.

    Attributes:
        tables: one for each group of layers.
        checkpoints: the positions at which its pages are kept for other requests. With none, they never are.
    """

    tables: list[PageTable]
    checkpoints: list[int]


class Group(NamedTuple):
    """Layers that keep the same kind of state, and so can share their pages."""

    spec: StateSpec
    layers: list[int]
    pages: set[weakref.ref[Tensor]]  # those that are alive

    @property
    def page_bytes(self) -> int:
        return len(self.layers) * math.prod(self.spec.shape) * self.spec.dtype.itemsize

    def read_at(self, position: int) -> range:
        """The pages that a pass from `position` on needs of those before it."""
        window = 2 if self.spec.recurrent else self.spec.window or position + 1
        return range(max(position + 1 - window, 0) // PAGE, -(-position // PAGE))

    def written(self, start: int, stop: int) -> range:
        return range((stop - 1 if self.spec.recurrent else start) // PAGE, -(-stop // PAGE))


class PagedCache:
    """Gives requests their pages, within a budget in bytes that the prefix cache yields to."""

    def __init__(self, specs: Sequence[StateSpec], device: torch.device, budget: int | None) -> None:
        self.groups = [
            Group(spec, [i for i, each in enumerate(specs) if each == spec], set()) for spec in dict.fromkeys(specs)
        ]
        self.device, self.prefixes, self._stated_budget, self._budget = device, PrefixCache(), budget, budget or 0
        snapshot = sum(group.page_bytes for group in self.groups if group.spec.recurrent)
        self._most_prefixes = _USUAL_PREFIXES + _USUAL_SNAPSHOTS * snapshot if budget is None else budget
        self._is_recurrent = any(spec.recurrent for spec in specs)
        self._tables = weakref.WeakSet[PageTable]()  # of the running requests

    @property
    def nbytes(self) -> int:
        return sum(group.page_bytes * len(group.pages) for group in self.groups)

    def clear(self) -> None:
        self.prefixes = PrefixCache()

    def admit(self, request: Request, reuse: bool) -> Tensor | None:
        """Start a request from its longest cached prefix. If that is all of it, this gives the next token's logits.

        Reading a last token again would round differently from the first time, and a seed would not repeat its reply.
        """
        if self._stated_budget is None and not self._tables:  # a request's untouched pages would count as free
            self._budget = int((free_memory(self.device) + self.nbytes) * _FREE_SHARE)
        state, length, logits = State([PageTable() for _ in self.groups], []), request.unread, None
        self._tables.update(state.tables)
        if reuse:
            keys = keys_of(request.tokens(0, length))
            longest, _ = next(self.prefixes.matches(keys), (0, None))
            for position, key in self.prefixes.matches(keys):
                whole = self.prefixes.entries.get((key, _LOGITS)) if key == keys[-1] else None
                number, position = (position - 1) // PAGE, min(position, length - (whole is None))
                if self._restore(state, [*keys[:number], key], position):
                    request.computed, logits = position, whole
                    break
            # Where this prompt leaves an earlier one, the next may too. A chat's next turn may change its last tokens.
            forks = min(longest, length - 1), length - 1
            state.checkpoints.extend(sorted({*(each - each % PAGE for each in forks), length}))
        request.state = state
        return logits

    def reserve(self, request: Request, count: int) -> int | None:
        """Make the pages for up to `count` more tokens, and give how many may be read.

        That is 0 while others hold the memory, and None if the request does not fit even alone.
        """
        start, state = request.computed, request.state
        if self._is_recurrent:  # a snapshot can be taken only between passes
            count = min([count, *(each - start for each in state.checkpoints if each > start)])
        wanted = []
        for group, table in zip(self.groups, state.tables, strict=True):
            # A prompt takes all that it will keep, so that one that has begun is not overtaken.
            is_bounded = group.spec.recurrent or group.spec.window
            numbers = group.written(start, start + (count if is_bounded else request.unread))
            wanted += [(group, table, number) for number in numbers if number not in table.pages]
        if not wanted:
            return count
        size = sum(group.page_bytes for group, *_ in wanted)
        if self._held(state) + size > self._budget:  # a window needs fewer pages for a shorter chunk
            return self.reserve(request, count // 2) if count > 1 else None
        if not self._make_space(size):
            return 0
        for group, table, number in wanted:
            table.put(number, self._new_page(group))
        return count

    def advance(self, request: Request, count: int, logits: Tensor, row: int) -> None:
        """Count the tokens that a pass has read, and free the pages that have left a window."""
        start, stop, state = request.computed, request.computed + count, request.state
        request.computed = stop
        for position in state.checkpoints:
            if start < position <= stop:
                self._keep(request, position, logits[row] if position == stop == len(request.prompt) else None)
        if start // PAGE != stop // PAGE or start % PAGE == 0:
            for group, table in zip(self.groups, state.tables, strict=True):
                oldest = group.read_at(stop if group.spec.recurrent else stop - stop % PAGE).start
                for number in [number for number in table.pages if number < oldest]:
                    del table.pages[number]

    def release(self, request: Request) -> None:
        if request.state.checkpoints and request.computed:
            self._keep(request, request.computed)

    def _restore(self, state: State, keys: list[Key], position: int) -> bool:
        """Fill the tables with all that is needed at `position`, if it is cached."""
        shared = position - (len(keys) - 1) * PAGE  # of the last key's tokens
        if not shared or (self._is_recurrent and shared != len(keys[-1].tokens)):
            return False
        wanted = [(i, number) for i, group in enumerate(self.groups) for number in group.read_at(position)]
        if not all((keys[number], i) in self.prefixes.entries for i, number in wanted):
            return False
        pages = [self.prefixes.entries[keys[number], i] for i, number in wanted]
        if position % PAGE and not self._make_space(sum(group.page_bytes for group in self.groups)):
            return False
        for (i, number), page in zip(wanted, pages, strict=True):
            is_written = number == position // PAGE
            state.tables[i].put(number, self._new_page(self.groups[i]).copy_(page) if is_written else page)
        return True

    def _keep(self, request: Request, position: int, logits: Tensor | None = None) -> None:
        """Put what is needed at `position` in the prefix cache. Earlier pages go in last, and so are evicted last."""
        keys = keys_of(request.tokens(0, position))
        if logits is not None:
            self.prefixes.put(keys[-1], _LOGITS, logits.clone())
        for i, (group, table) in enumerate(zip(self.groups, request.state.tables, strict=True)):
            if not group.spec.recurrent:
                for number in reversed(range(group.read_at(position - position % PAGE).start, len(keys))):
                    if number in table.pages:
                        self.prefixes.put(keys[number], i, table.pages[number])
            elif position % PAGE == 0:
                self.prefixes.put(keys[-1], i, table.pages[len(keys) - 1])
            elif self._make_space(group.page_bytes):  # the request may go on writing its own
                self.prefixes.put(keys[-1], i, self._new_page(group).copy_(table.pages[len(keys) - 1]))
        self._most_prefixes = max(self._most_prefixes, 2 * self._held(request.state))
        self.prefixes.trim(min(self._most_prefixes, int(self._budget * _PREFIX_SHARE)))

    def _held(self, state: State) -> int:
        return sum(group.page_bytes * len(table.pages) for group, table in zip(self.groups, state.tables, strict=True))

    def _make_space(self, size: int) -> bool:
        while self.nbytes + size > self._budget and self.prefixes.entries:
            self.prefixes.evict()
        return self.nbytes + size <= self._budget

    def _new_page(self, group: Group) -> Tensor:
        shape, dtype = (len(group.layers), *group.spec.shape), group.spec.dtype
        with torch.inference_mode(False):  # a later pass may run outside it
            if has_cpu_kernels(self.device):
                from sparsegate.kernels.cpu import memory

                page = memory.recycled(shape, dtype)
            else:
                page = torch.empty(shape, dtype=dtype, device=self.device)
        group.pages.add(weakref.ref(page, group.pages.discard))
        return page
