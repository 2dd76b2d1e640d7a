"""What `inspect` adds to a model's forward pass, and its memory as the text grows."""

import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import sparsegate as sg
from benchmarks.timing import race, table
from sparsegate.analysis.inspection.collector import RouteCollector
from sparsegate.analysis.inspection.counts import RouteCounter
from sparsegate.analysis.inspection.domains import Domain
from sparsegate.analysis.inspection.vocabulary import Vocabulary
from sparsegate.data import batches
from sparsegate.models.running import inference


def time_a_batch(options):
    model = sg.load(options.model)
    context = min(options.context, model.max_length)
    with tempfile.TemporaryFile() as scratch:
        domain = Domain([options.text], model.tokenizer, context, options.tokens // context, scratch)
        batch = next(batches(domain.rows()))
    collector = RouteCollector(model)
    counter = RouteCounter(collector.calls, [batch.tokens], context, Vocabulary(model.tokenizer, domain.frequencies))
    routes = collector.routes(batch)

    def forward():
        with inference(model):
            model(batch.ids)

    times = race(
        {"forward": forward, "inspect": lambda: counter.add(0, batch, collector.routes(batch))}, options.seconds
    )
    times |= race({"count": lambda: counter.add(0, batch, routes)})
    names = {"forward": "Forward pass", "inspect": "Pass of inspect, with counting", "count": "Counting alone"}
    rows = ([names[key], f"{1e3 * each:,.2f}", f"{each / times['forward']:.2%}"] for key, each in times.items())
    table([f"{batch.tokens:,} tokens", "ms", "Of the forward pass"], rows)


def peak(model, text, copies):
    """Copies of one text, because the tables have a row for each different token."""
    with tempfile.TemporaryDirectory() as folder:
        with (file := Path(folder, "text.txt")).open("wb") as handle:
            for _ in range(copies):
                handle.write(text.read_bytes())
        tokens = sg.inspect(model, file, Path(folder, "page.html")).tokens
    unit = 1 if sys.platform == "darwin" else 1024
    return [f"{tokens:,}", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20:,.0f}"]


def run(options):
    if not options.copies:
        time_a_batch(options)
        return
    # A spawned process would inherit this one's peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        rows = (pool.submit(peak, options.model, options.text, each).result() for each in options.copies)
        table(["Tokens", "Peak MiB"], rows)


def add_options(parser):
    parser.add_argument("model", help="a run folder, a model folder or a hub id")
    parser.add_argument("text", type=Path)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=2048, help="in the batch that is timed, at most 2048")
    parser.add_argument("--seconds", type=float, default=2, help="to spend on each contender")
    parser.add_argument("--copies", type=int, nargs="+", help="measure memory instead, on so many copies of the text")
