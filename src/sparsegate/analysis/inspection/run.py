"""Running a model over text, and describing its routes."""

from collections.abc import Callable, Mapping
from functools import partial
from os import PathLike, fspath
from tempfile import TemporaryFile

import numpy as np
import torch

from sparsegate.analysis.inspection.collector import RouteCollector, Routes
from sparsegate.analysis.inspection.counts import RouteCounter
from sparsegate.analysis.inspection.domains import Domain, find_domains
from sparsegate.analysis.inspection.metrics import describe_layer
from sparsegate.analysis.inspection.page import check_page, write_page
from sparsegate.analysis.inspection.results import Excerpt, Inspection
from sparsegate.analysis.inspection.vocabulary import KINDS, Vocabulary
from sparsegate.data import Paths, batches, check_windows, choose_context
from sparsegate.loading import load
from sparsegate.models import LanguageModel
from sparsegate.models.running import tokenizer_of

Model = LanguageModel | str | PathLike[str]

_EXCERPT_CHOICES = 600_000
"""The choices of experts in all excerpts together, which bounds the size of the page."""


def inspect(
    model: Model,
    data: Paths | Mapping[str, Paths],
    out: str | PathLike[str] | None = None,
    *,
    column: str | None = None,
    context: int | None = None,
    windows: int | None = None,
    against: Model | None = None,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    device: str = "cpu",
    on_batch: Callable[[int, int], None] = lambda done, total: None,
) -> Inspection:
    """Record the routes that a model takes on text, in memory that does not grow with the text.

    Args:
        model: what `load` returns, or what it takes.
        data: files or folders of data, each a domain; or domains by name, each of one or more paths.
        out: an HTML page to write. Only an earlier such page is replaced.
        column: the one that holds the text or the messages, in a file of rows.
        context: tokens in a window. By default the model's own length, up to 1024.
        windows: read only so many of each domain.
        against: another checkpoint of the model, for router saturation.
        dtype: this, `quantize` and `device` say how `load` opens a model that is given by name.
        on_batch: called with the number of tokens read so far, and of all.
    """
    check_windows(context, windows)
    if out is not None:
        check_page(out)
    files = find_domains(data, column)
    loader = partial(load, dtype=dtype, quantize=quantize, device=device)
    name, model = _open(model, loader)
    tokenizer, collector = tokenizer_of(model), RouteCollector(model)
    other_name, other = (None, None) if against is None else _open(against, loader)
    other_collector = None if other is None else _comparable(other, model, collector)
    context = choose_context(model, context)

    with TemporaryFile() as scratch:
        domains = {each: Domain(paths, tokenizer, context, windows, scratch, column) for each, paths in files.items()}
        if empty := [each for each, domain in domains.items() if not domain.tokens]:
            raise ValueError(f"There is no text in {empty[0]}; leave it out.")
        sizes = [domain.tokens for domain in domains.values()]
        vocabulary = Vocabulary(tokenizer, np.sum([domain.frequencies for domain in domains.values()], 0))
        counter = RouteCounter(collector.calls, sizes, context, vocabulary)
        on_batch(0, sum(sizes))
        for index, domain in enumerate(domains.values()):
            for batch in batches(domain.rows()):
                counter.add(
                    index, batch, collector.routes(batch), other_collector.routes(batch) if other_collector else None
                )
                on_batch(counter.tokens, sum(sizes))

    result = _describe(counter, domains, context, name, other_name)
    if out is not None:
        write_page(result, out)
    return result


def _open(model: Model, loader: Callable[[str], LanguageModel]) -> tuple[str, LanguageModel]:
    if isinstance(model, str | PathLike):
        return fspath(model), loader(fspath(model))
    return type(model).__name__, model


def _comparable(other: LanguageModel, model: LanguageModel, collector: RouteCollector) -> RouteCollector:
    """Record a second checkpoint, if its routes can be laid beside the model's."""
    theirs = RouteCollector(other)
    if theirs.calls != collector.calls:
        first, second = (
            f"{each.calls[0].num_experts} experts in layers {[call.layer for call in each.calls]}"
            for each in (collector, theirs)
        )
        raise ValueError(f"The model has {first}, but the other has {second}; give two checkpoints of one model.")
    if tokenizer_of(other).backend.get_vocab() != tokenizer_of(model).backend.get_vocab():
        raise ValueError("The two models have different vocabularies; give two checkpoints of one model.")
    return theirs


def _describe(
    counter: RouteCounter, domains: dict[str, Domain], context: int, name: str, other: str | None
) -> Inspection:
    names = list(domains)
    ranges = [((1 << bits) >> 1, min(1 << bits, context) - 1) for bits in range(len(counter.positions))]
    positions = [f"{first}-{last}" if last > first else str(first) for first, last in ranges]
    layers = [describe_layer(layer, counter, names, positions, compared=other is not None) for layer in counter.layers]
    shown = int(_EXCERPT_CHOICES / len(domains) / sum(max(layer.experts_per_token, 1) for layer in layers))
    return Inspection(
        model=name,
        against=other,
        context=context,
        tokens=counter.tokens,
        domains=dict(zip(names, counter.sizes, strict=True)),
        positions={each: count for each, count in zip(positions, counter.positions.tolist(), strict=True) if count},
        kinds={each: count for each, count in zip(KINDS, counter.kinds.tolist(), strict=True) if count},
        token_coverage=int(counter.vocabulary.occurrences[: counter.tracked].sum()) / counter.tokens,
        layers=layers,
        excerpts={each: _excerpt(counter, index, domains[each], max(shown, 1)) for index, each in enumerate(names)},
    )


def _excerpt(counter: RouteCounter, index: int, domain: Domain, tokens: int) -> Excerpt:
    # A character whose last bytes lie past the end is left out.
    spans = [span for span in counter.vocabulary.spans(domain.opening) if span[2] <= tokens]
    experts = []
    for layer in counter.layers:
        choices = Routes(*(np.concatenate(parts)[:tokens] for parts in zip(*layer.openings[index], strict=True)))
        ranked = np.take_along_axis(choices.expert_ids, np.argsort(-choices.weights, kind="stable"), 1)
        experts.append([[expert for expert in row if expert < layer.call.num_experts] for row in ranked.tolist()])
    return Excerpt(spans, experts)
