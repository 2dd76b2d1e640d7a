"""`train`, `generate` and `quantize` alone, and beside a second process that does the same on the same cores."""

import multiprocessing
import os
import signal
import tempfile
import time
from pathlib import Path


def train(options, folder, count):
    from sparsegate.training import train

    (folder / "text.txt").write_text(" ".join(map(str, range(100_000))))
    train([folder / "text.txt"], folder / "run", {"steps": 5000}, on_step=lambda _: count(16 * 128))


def generate(options, folder, count):
    import sparsegate as sg
    from sparsegate.models import stream_text

    model = sg.load(options.quantized)
    while True:
        for _ in stream_text(model, "Once upon a time", max_new_tokens=64, temperature=0):
            count(1)


def quantize(options, folder, count):
    import sparsegate as sg

    def on_progress(done, total):
        nonlocal before
        count((done - before) / 1e6)
        before = done

    while True:
        before = 0
        with tempfile.TemporaryDirectory(dir=folder) as out:
            sg.quantize(options.model, out, "int4", on_progress=on_progress)


WORK = {"train": (train, "tokens/s"), "generate": (generate, "tokens/s"), "quantize": (quantize, "MB/s")}


def work(name, options, folder, done):
    """A script of a user's, which has imported torch before anything of ours."""
    import torch  # noqa: F401

    def count(amount):
        done.value += amount

    WORK[name][0](options, Path(tempfile.mkdtemp(dir=folder)), count)


def rates(counters, seconds):
    time.sleep(1)  # to settle
    before = [each.value for each in counters]
    time.sleep(seconds)
    return [(each.value - start) / seconds for each, start in zip(counters, before, strict=True)]


def measure(name, options):
    """The rate of one process while the other is stopped, and then the rates of both."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        counters = [spawn.RawValue("d") for _ in range(2)]
        workers = [spawn.Process(target=work, args=(name, options, folder, each)) for each in counters]
        try:
            for worker in workers:
                worker.start()
            while not all(each.value for each in counters) and all(worker.is_alive() for worker in workers):
                time.sleep(0.1)
            together = rates(counters, options.seconds)
            os.kill(workers[1].pid, signal.SIGSTOP)
            return rates(counters, options.seconds)[0], together
        finally:
            for worker in workers:
                worker.kill()
                worker.join()


def run(options):
    from benchmarks.timing import table

    def row(name):
        alone, together = measure(name, options)
        return [f"{name}, {WORK[name][1]}", f"{alone:,.0f}", ", ".join(f"{each / alone:.0%}" for each in together)]

    table(["Work", "Alone", "Each of two"], map(row, options.work))


def add_options(parser):
    parser.add_argument("quantized", help="a folder that `sparsegate quantize` wrote, to generate from")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="to quantise")
    parser.add_argument("--work", nargs="*", choices=WORK, default=list(WORK))
    parser.add_argument("--seconds", type=float, default=3)
