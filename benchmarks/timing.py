"""How everything is timed: the contenders take turns, so that a machine's drift touches them alike."""

import multiprocessing
import statistics
import time
from collections import defaultdict
from typing import NamedTuple

import psutil


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def race(contenders, budget=0.45, rounds=3, warm=False):
    """The median seconds a call of each contender, by name.

    Each gets a call to warm up, unless it is `warm`, and then `rounds` turns that last `budget` seconds or more in all.
    """
    if not warm:
        for function in contenders.values():
            function()
    times = defaultdict(list)
    for _ in range(rounds):
        for name, function in contenders.items():
            deadline = time.perf_counter() + budget / rounds
            times[name].append(seconds(function))
            while time.perf_counter() < deadline:
                times[name].append(seconds(function))
    return {name: statistics.median(each) for name, each in times.items()}


class Apart(NamedTuple):
    seconds: float
    peak_bytes: int
    stopped: bool  # then both figures are lower bounds


def _serve(make_call, arguments, pipe, budget):
    call = make_call(*arguments)
    pipe.send("ready")
    first = seconds(call)
    pipe.send("warm")
    pipe.send(first if first > 30 else race({0: call}, budget, rounds=2, warm=True)[0])


def apart(make_call, *arguments, limit=float("inf"), budget=0.45):
    """Time `make_call(*arguments)()` in a process of its own, and sample that process's memory.

    Some peers take many minutes, and only a process can be stopped inside a matmul: one whose first call passes
    `limit` seconds is. A call that takes over 30 s is timed once.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([make_call.__module__])
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(make_call, arguments, theirs, budget))
    process.start()
    theirs.close()
    watched, peak = psutil.Process(process.pid), 0
    try:
        ours.recv()
        for deadline in time.perf_counter() + limit + 0.5, float("inf"):  # with a margin for a first call's start-up
            while not ours.poll(0.05):
                peak = max(peak, watched.memory_info().rss)
                if time.perf_counter() > deadline:
                    return Apart(limit, peak, stopped=True)
            answer = ours.recv()
        return Apart(answer, peak, stopped=False)
    finally:
        process.kill()
        process.join()


def table(header, rows):
    """Print a Markdown table, a row as soon as it is known."""
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
