"""Tile sizes, from a table: nothing is timed at start, so runs repeat. `python -m benchmarks gpu --sweep` tests it."""

from functools import cache
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    """A program's share of a matmul: rows x columns of the result, summed `depth` terms at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False  # whether Hopper's copy engine fetches the operands that are not gathered
    strip: int = 32  # the columns that an epilogue finishes at a time
    tma_stores: bool = False  # whether the copy engine also writes the results
    persistent: bool = False  # whether a program stays on its multiprocessor, and makes tile after tile


class Tiles(NamedTuple):
    """A tile for each step. The first three have the same rows, since they share a table of row tiles."""

    matmul: Tile
    activate: Tile
    activate_backward: Tile
    weight_gradient: Tile


def _alike(tile: Tile, weight_gradient: Tile) -> Tiles:
    return Tiles(tile, tile, tile, weight_gradient)


# With few rows, time goes to reading weights. Narrow, deep tiles spread one token's experts over the whole card.
_FEW_ROWS = [
    _alike(Tile(16, 64, 128, 4, 4), weight_gradient=Tile(64, 128, 16, 4, 2)),
    _alike(Tile(32, 128, 64, 4, 4), weight_gradient=Tile(64, 128, 32, 4, 2)),
]
_FP32 = [
    _alike(Tile(16, 64, 32, 4, 3), weight_gradient=Tile(64, 64, 16, 4, 2)),
    _alike(Tile(64, 64, 16, 8, 3), weight_gradient=Tile(64, 64, 16, 4, 3)),
]

QUANTIZED = Tile(16, 32, 256, 4, 1)
"""For few rows on quantised weights. Its depth holds any block. Single bytes cannot be fetched ahead."""

TABLE: dict[tuple[int, int], list[Tiles]] = {
    (80, 2): [
        *_FEW_ROWS,
        _alike(Tile(64, 128, 64, 8, 4), weight_gradient=Tile(128, 128, 32, 8, 3)),
        _alike(Tile(128, 128, 64, 8, 3), weight_gradient=Tile(128, 128, 32, 8, 4)),
    ],
    (90, 2): [
        *_FEW_ROWS,
        _alike(Tile(64, 128, 64, 4, 4, tma=True), weight_gradient=Tile(128, 128, 32, 8, 3)),
        Tiles(
            matmul=Tile(128, 256, 64, 8, 4, tma=True, strip=128, tma_stores=True, persistent=True),
            activate=Tile(128, 256, 64, 8, 4, tma=True, strip=64, tma_stores=True),
            activate_backward=Tile(128, 128, 64, 8, 4, tma=True, tma_stores=True),
            weight_gradient=Tile(128, 256, 64, 8, 4, tma=True, tma_stores=True),
        ),
    ],
    (80, 4): _FP32,
    (90, 4): _FP32,
}
"""By architecture and bytes per element, in order of rows. Those of sm_80 fit the 99 KiB of its smaller siblings."""


@cache
def architecture(device: torch.device) -> int:
    """The table's part for a device. The interpreter gets Hopper's, which takes the most paths."""
    return 90 if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9 else 80


@cache
def multiprocessors(device: torch.device) -> int:
    """The interpreter gets few, so that each program makes several tiles."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3


def choose(device: torch.device, itemsize: int, rows_per_expert: float) -> Tiles:
    """The first entry whose row tile holds an average expert's rows, or else the last."""
    entries = TABLE[architecture(device), itemsize]
    return next((entry for entry in entries if entry.matmul.rows >= rows_per_expert), entries[-1])


def fit(size: int, extent: int) -> int:
    """A tile's side, cut down for a result as narrow as a LoRA's."""
    return min(size, max(32, power_of_two(extent)))


def power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
