"""What the commands show. Results go to stdout and everything else to stderr."""

import json
import logging
import math
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from sparsegate.cli.formatting import nbytes, table

if TYPE_CHECKING:
    from rich.console import Console

    from sparsegate.training import Comparison, Evaluation, Progress, RunResult

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SECONDS_BETWEEN_LOG_LINES = 10


def printable(text: str) -> str:
    """Spell out control characters, so that a terminal shows a file's or a model's text and does not obey it."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _console(*, stderr: bool) -> "Console":
    from rich.console import Console  # `--help` can do without it

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=not stderr)


def _encodable(text: str) -> str:
    return printable(text).encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)


def write(text: str) -> None:
    """Write to stdout, also where its encoding lacks some of the characters."""
    print(_encodable(text), end="", flush=True)


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A live display replaces sys.stderr, in order to keep such lines above itself.
        print(printable(record.getMessage()), file=sys.stderr)


@contextmanager
def notes(*, shown: bool = True) -> Iterator[None]:
    """Show the library's log messages, or keep all of them back."""
    log, handler = logging.getLogger("sparsegate"), _NoteHandler() if shown else logging.NullHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def training_progress() -> Iterator[Callable[["Progress"], None]]:
    """Yield a callback that keeps a live display on a terminal, and writes a line now and then to anything else."""
    from rich.console import Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    console, last_line = _console(stderr=True), -math.inf

    def on_step(progress: "Progress") -> None:
        nonlocal last_line
        position, figures = _describe(progress)
        if console.is_interactive:
            top = Table.grid(padding=(0, 2))
            top.add_row(ProgressBar(progress.steps, progress.record["step"], width=24), position)
            live.update(Group(top, *figures))
        elif "valid_loss" in progress.record or time.monotonic() > last_line + _SECONDS_BETWEEN_LOG_LINES:
            last_line = time.monotonic()
            console.print(position, *figures, sep="  ", soft_wrap=True)

    with notes(), Live(console=console, transient=True, refresh_per_second=2, redirect_stdout=False) as live:
        yield on_step


def _describe(progress: "Progress") -> tuple[str, list[str]]:
    record = progress.record
    left = "" if progress.seconds_left is None else f"  {timedelta(seconds=round(progress.seconds_left))} left"
    valid = "" if progress.valid_loss is None else f"  valid {progress.valid_loss:.3f}"
    figures = [f"loss {record['loss']:.3f}{valid}  {record['tokens_per_second']:,.0f} tokens/s"]
    if "max_vio" in record:
        dropped = f"  dropped {record['dropped_share']:.1%}" if record["dropped_share"] else ""
        figures.append(f"max/mean load {record['max_vio'] + 1:.2f}  dead experts {record['dead_experts']}{dropped}")
    if loads := record.get("rank_load"):
        unevenness, sent = max(loads) * len(loads) / max(sum(loads), 1), max(record["rank_bytes_sent"])
        figures.append(f"{len(loads)} ranks  max/mean rank load {unevenness:.2f}  most sent {nbytes(sent)}/step")
    return f"{printable(progress.name)}  step {record['step']}/{progress.steps}{left}", figures


@contextmanager
def status(text: str) -> Iterator[Callable[[str], Callable[..., None]]]:
    """Show a spinner and the log. Yields a function that turns a format into a callback for progress."""
    with notes(), _console(stderr=True).status(text, refresh_per_second=4) as spinner:
        yield lambda form: lambda *counts: spinner.update(form.format(*counts))


def show_sections(sections: Iterable[Sequence[str]]) -> None:
    """Write sections, each a heading and the blocks under it."""
    for number, (heading, *blocks) in enumerate(sections):
        _console(stderr=False).print("\n" * (number > 0) + _encodable(heading), style="bold")
        write("".join(f"{block}\n" for block in blocks))


def show_json(result: dict[str, Any]) -> None:
    print(json.dumps(result))


def show_evaluation(result: "Evaluation") -> None:
    write(
        f"loss {result.loss:.4f}  perplexity {result.perplexity:,.2f}  "
        f"bits per byte {result.bits_per_byte:.4f}  tokens {result.tokens:,}\n"
    )


def show_run(result: "RunResult") -> None:
    write(
        f"A sample:\n\n{result.sample}\n\n"
        f"{result.steps:,} steps  train loss {result.train_loss:.3f}  valid loss {result.valid_loss:.3f}  "
        f"{result.tokens_per_second:,.0f} tokens/s on the {result.backend} backend\n"
        f"Model: {result.out}\nPlot:  {result.plot}\n"
    )


_COMPARISON_COLUMNS = {
    "valid_loss": ("valid\nloss", "{:.4f}"),
    "steps_to_dense_loss": ("steps to\ndense", "{:,.0f}"),
    "seconds_to_dense_loss": ("secs to\ndense", "{:,.1f}"),
    "tokens_per_second": ("\ntokens/s", "{:,.0f}"),
    "total_parameters": ("total\nparams", "{:,}"),
    "active_parameters": ("active\nparams", "{:,}"),
    "max_vio": ("\nMaxVio", "{:.2f}"),
    "dropped_share": ("\ndropped", "{:.1%}"),
}


def show_comparison(result: "Comparison") -> None:
    columns = [["", "run", *(run["name"] for run in result.runs)]]
    for key, (heading, form) in _COMPARISON_COLUMNS.items():
        cells = ("-" if run[key] is None else form.format(run[key]) for run in result.runs)
        columns.append([*heading.split("\n"), *cells])
    write(f"{table(zip(*columns, strict=True), '<' + '>' * len(_COMPARISON_COLUMNS))}\nPlot: {result.plot}\n")
