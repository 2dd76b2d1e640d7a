"""Removing the experts that contribute least on some text."""

import gc
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from os import PathLike, fspath
from pathlib import Path

import torch
from torch import Tensor

from sparsegate.data import Paths, as_paths, check_windows, choose_context, find_files, read_windows, standard_library
from sparsegate.loading import load
from sparsegate.models.running import tokenizer_of
from sparsegate.models.storage import output_folder
from sparsegate.models.tensors import OnProgress
from sparsegate.routes import routed_layers
from sparsegate.surgery.checkpoints import open_source
from sparsegate.surgery.cutting import plan_cut
from sparsegate.surgery.saliency import CRITERIA, Usage, best, mean_loss, measure, sample

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PrunedLayer:
    """One MoE layer. Experts have their numbers from before pruning; those `kept` are now 0, 1, 2, ... in order.

    Attributes:
        layer: the number of its block in the model.
        unvisited: the experts that no scoring token reached, so that nothing is known of their worth.
        saliency: each expert's share of the layer's.
    """

    layer: int
    kept: list[int]
    removed: list[int]
    unvisited: list[int]
    saliency: list[float]


@dataclass(frozen=True)
class Pruning:
    """What `prune` wrote. Losses are in nats per token: on held-out text, or if there was none on the scoring text."""

    out: str
    experts_before: int
    experts: int
    top_k: int
    loss_before: float
    loss_after: float
    scoring_tokens: int
    held_out_tokens: int
    layers: list[PrunedLayer]


def prune(
    model: str | PathLike[str],
    out: str | PathLike[str],
    data: Paths = (),
    *,
    remove: float | None = None,
    keep: int | None = None,
    by: str = "energy",
    tokens: int = 32_768,
    column: str | None = None,
    context: int | None = None,
    seed: int = 0,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    device: str = "cpu",
    native: bool = False,
    on_tokens: Callable[[int, int], None] = lambda done, total: None,
    on_progress: OnProgress = lambda done, total: None,
) -> Pruning:
    """Write a model without the routed experts that matter least on some text, and measure what that costs.

    Args:
        model: a folder or a hub id.
        out: a new or empty folder.
        data: files or folders of data. Without any, Python's standard library.
        remove: the share of each layer's experts to remove. By default a quarter.
        keep: instead, the number to keep.
        by: one of `CRITERIA`.
        tokens: how many to draw from all over the text. A quarter of the windows are held out, for the losses.
        column: the one that holds the text or the messages, in a file of rows.
        context: tokens in a window. By default the model's own length, up to 512.
        seed: of the draw.
        dtype: this, `quantize` and `device` say how the model runs. The weights that stay are written as stored.
        native: keep a model of ours in our format, although transformers could hold it.
        on_tokens: called with the tokens that the models have read so far, and their total.
    """
    _check(by, tokens, context)
    if not (paths := as_paths(data)):
        log.warning("No text was given, so the experts that stay are those that suit Python's standard library.")
    files = find_files(paths, column) if paths else standard_library()
    open_model = partial(load, dtype=dtype, quantize=quantize, device=device)
    with output_folder(Path(out)) as folder:
        cut = plan_cut(open_source(model), keep, remove, native=native)
        original = open_model(model)  # refuses one that is too large, before any download
        cut.check_weights()
        depths = [layer.depth for layer in routed_layers(original)]
        if len(depths) != cut.layers:
            raise ValueError(f"Text reaches {len(depths)} of the {cut.layers} MoE layers of {model}; choose another.")
        context = choose_context(original, context, usual=512)
        scoring, held_out = sample(read_windows(files, tokenizer_of(original), context, column), tokens, seed)
        if not scoring:
            raise ValueError(f"There is nothing to score in {', '.join(map(str, paths))}; a document needs two tokens.")
        if not held_out:
            log.warning("Under four windows of text leave none to hold out, so the loss after pruning is flattered.")
        judging = held_out or scoring
        count = _Counter(sum(len(row) - 1 for row in (*scoring, *judging, *judging)), on_tokens)
        before = mean_loss(original, judging, count)
        usage = measure(original, scoring, count)
        if not (math.isfinite(before) and usage.squares.isfinite().all()):
            raise FloatingPointError(f"{model} gives NaN or infinity; its weights are damaged or overflow their dtype.")
        del original
        gc.collect()  # hooks tie a model of transformers in cycles, and two models may not fit
        saliency = CRITERIA[by](usage)
        kept = best(saliency, cut.keep, cut.groups)
        cut.apply(kept).write(folder, on_progress)
    after = mean_loss(open_model(out), judging, count)
    sizes, layers = (sum(map(len, scoring)), sum(map(len, held_out))), _layers(depths, usage, saliency, kept)
    return Pruning(fspath(out), cut.experts, cut.keep, cut.top_k, before, after, *sizes, layers)


def _check(by: str, tokens: int, context: int | None) -> None:
    if by not in CRITERIA:
        raise ValueError(f"by={by!r} is not a criterion; choose {', '.join(CRITERIA)}.")
    if tokens < 2:
        raise ValueError(f"tokens={tokens} leaves nothing to score; choose some thousands.")
    check_windows(context)


@dataclass
class _Counter:
    total: int
    report: Callable[[int, int], None]
    done: int = 0

    def __call__(self, tokens: int) -> None:
        self.done += tokens
        self.report(self.done, self.total)


def _layers(depths: list[int], usage: Usage, saliency: Tensor, kept: Tensor) -> list[PrunedLayer]:
    shares = torch.nn.functional.normalize(saliency, p=1, dim=1)
    layers = []
    for depth, visits, share, stay in zip(depths, usage.visits.tolist(), shares.tolist(), kept.tolist(), strict=True):
        removed = sorted(set(range(len(visits))).difference(stay))
        layers.append(PrunedLayer(depth, stay, removed, [expert for expert, n in enumerate(visits) if not n], share))
    return layers
