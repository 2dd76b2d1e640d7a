"""Numbers as people type and read them, and the tables that hold them."""

import math
import re
import shutil
import textwrap
from collections.abc import Iterable, Sequence

from typer import BadParameter

_COUNTS = ("", "K", "M", "B", "T")
_PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z", "Y")
_BYTES = (" B", " KiB", " MiB", " GiB", " TiB", " PiB")


def parse_count(text: str) -> float:
    """Read 14.8T, 1.3B, 2788k or 3e9."""
    suffix = text.strip()[-1:].upper().replace("G", "B")
    power = _COUNTS.index(suffix) if suffix in _COUNTS else 0
    try:
        return float(f"{text.strip()[:-1]}e{3 * power}" if power else text)
    except ValueError:
        raise BadParameter(f"{text!r} is not a number such as 2000, 14.8T, 1.3B or 3e9.") from None


def parse_counts(text: str) -> list[float]:
    if re.search(r",0\d\d\b", text):
        raise BadParameter(f"commas part the numbers of {text!r}; write a thousand as 1000 or 1k.")
    return [parse_count(each) for each in text.replace(",", " ").split() or [text]]


def digits(value: float) -> str:
    """Three significant digits or more, with no exponent."""
    places = max(2 - math.floor(math.log10(float(f"{value:.3g}"))), 0) if value > 0 else 0
    return f"{value:,.{places}f}"


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    power = 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / base, power + 1
    return (digits(value) if power else f"{value:.3g}") + units[power]


def count(value: float) -> str:
    return _scaled(value, 1000, _COUNTS)


def flops(value: float) -> str:
    return _scaled(value, 1000, [f" {prefix}FLOP" for prefix in _PREFIXES])


def nbytes(value: float) -> str:
    return _scaled(value, 1024, _BYTES)


def dollars(value: float) -> str:
    return f"${digits(value)}" if value < 1 else f"${value:,.2f}" if value < 1000 else f"${value:,.0f}"


def table(rows: Iterable[Sequence[str]], align: str) -> str:
    """Indented columns, each aligned by its "<" or ">". Nothing is cut to fit a window."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (zip(row, align, widths, strict=True) for row in rows)
    return "\n".join("".join(f"  {cell:{side}{width}}" for cell, side, width in line).rstrip() for line in lines)


def paragraph(text: str, first: str = "  ") -> str:
    width = min(max(shutil.get_terminal_size().columns, 60), 100)
    return textwrap.fill(text, width, initial_indent=first, subsequent_indent=" " * len(first), break_on_hyphens=False)
