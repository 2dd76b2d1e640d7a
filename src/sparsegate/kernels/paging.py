"""State in pages (PagedAttention, arXiv:2309.06180): what a token mixer keeps of each sequence between passes."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

PAGE = 64
"""Page n belongs to the positions from `n * PAGE` on."""


class PageTable:
    """One sequence's pages, for layers that keep the same kind of state. A page is a contiguous [layers, ...].

    Sequences that begin alike share their full pages, and a page is freed when nothing refers to it.
    """

    def __init__(self) -> None:
        self.pages: dict[int, Tensor] = {}
        self._addresses = array("q")

    def put(self, number: int, page: Tensor) -> None:
        self._addresses.extend([0] * (number + 1 - len(self._addresses)))
        self._addresses[number] = page.data_ptr()
        self.pages[number] = page

    @property
    def address(self) -> int:
        """Where a kernel finds the address of each page. It may move at the next `put`."""
        return self._addresses.buffer_info()[0]


class Span(NamedTuple):
    """A sequence's share of a pass: `count` tokens from position `start` on. Its table has pages for them."""

    start: int
    count: int  # type: ignore[assignment]
    table: PageTable


class PagedState(NamedTuple):
    """One layer's state in a pass, whose tokens are those of the spans, end to end."""

    spans: Sequence[Span]
    table: Tensor
    """The spans for a kernel, as int64 [S, 3] on the CPU, with `PageTable.address` last."""
    layer: int

    def page(self, span: Span, position: int) -> Tensor:
        """This layer's part of the page that a position belongs to."""
        return span.table.pages[position // PAGE][self.layer]


CHANNEL_BLOCK, STRIP = 512, 64
"""A recurrent state is padded to whole blocks of a convolution's channels, and whole strips of a matrix's columns."""


class RecurrentState(NamedTuple):
    """One function's share of a layer's recurrent state, whose page is flat: the numbers from `offset` on."""

    paged: PagedState
    offset: int

    def at(self, span: Span, position: int) -> Tensor:
        """In the page that a position belongs to."""
        return self.paged.page(span, position)[self.offset :]


def history_size(taps: int, channels: int) -> int:
    """How many numbers a short convolution keeps. Their order is private."""
    return (taps - 1) * -(-channels // CHANNEL_BLOCK) * CHANNEL_BLOCK


def matrices_size(heads: int, key_dim: int, value_dim: int) -> int:
    """How many numbers the delta rule keeps. Their order is private."""
    return heads * key_dim * -(-value_dim // STRIP) * STRIP
