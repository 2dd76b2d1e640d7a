"""The pictures that a run and a comparison end with."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sparsegate.models.storage import staged
from sparsegate.training.metrics import Record, series


def plot_run(records: Sequence[Record], file: Path) -> None:
    """Draw the loss and, for a model with experts, their balance over time and their final load."""
    layers = records[-1].get("layers")
    figure, panels = _figure(3 if layers else 1)
    panels[0].plot(*series(records, "loss"), linewidth=0.8, alpha=0.7, label="training")
    start = [{"step": 0, "valid_loss": loss} for loss in series(records, "initial_valid_loss")[1]]
    panels[0].plot(*series([*start, *records], "valid_loss"), marker="o", markersize=4, label="validation")
    _label(panels[0], "Loss", "step", "nats per token")
    panels[0].legend(frameon=False)
    if layers:
        _draw_balance(panels[1], records, color="C0")
        _draw_load(figure, panels[2], [layer["load"] for layer in layers])
    _save(figure, file)


def plot_comparison(runs: Mapping[str, Sequence[Record]], file: Path) -> None:
    """Draw each run's validation loss against steps and against time, and its balance."""
    figure, (by_step, by_time, balance) = _figure(3)
    for index, (name, records) in enumerate(runs.items()):
        color = colormaps["tab10"](index % 10) if "max_vio" in records[-1] else "black"
        style = ("-", "--", ":", "-.")[index // 10 % 4]
        steps, losses = series(records, "valid_loss")
        seconds = np.array(series([r for r in records if "valid_loss" in r], "tokens")[1])
        by_step.plot(steps, losses, style, marker=".", color=color, label=name)
        by_time.plot(seconds / records[-1]["tokens_per_second"], losses, style, marker=".", color=color)
        _draw_balance(balance, records, color=color, linestyle=style)
    _label(by_step, "Validation loss", "step", "nats per token")
    _label(by_time, "Validation loss", "seconds of training", "nats per token")
    figure.legend(loc="outside lower center", ncols=min(len(runs), 7), frameon=False)
    _save(figure, file)


def _figure(panels: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(4.4 * panels + 0.6, 4), layout="constrained")
    return figure, list(figure.subplots(1, panels, squeeze=False)[0])


def _label(panel: Axes, title: str, x: str, y: str) -> None:
    panel.set(title=title, xlabel=x, ylabel=y)
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    panel.spines[["top", "right"]].set_visible(False)


def _draw_balance(panel: Axes, records: Sequence[Record], **style: object) -> None:
    steps, max_vio = series(records, "max_vio")
    panel.plot(steps, np.add(max_vio, 1), linewidth=0.8)[0].set(**style)
    _label(panel, "Balance in training (1 is even)", "step", "max / mean load, mean of layers")


def _draw_load(figure: Figure, panel: Axes, loads: list[list[float]]) -> None:
    relative = np.array(loads) * len(loads[0])
    norm = TwoSlopeNorm(1, 0, max(2, relative.max()))
    image = panel.imshow(relative, cmap="RdBu_r", norm=norm, aspect="auto", interpolation="nearest")
    _label(panel, "Final expert load", "expert", "MoE layer")
    panel.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, label="load / mean load")


def _save(figure: Figure, file: Path) -> None:
    with staged(file.parent) as scratch:
        figure.savefig(scratch / file.name, dpi=110)
