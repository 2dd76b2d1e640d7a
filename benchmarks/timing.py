"""How everything is timed: the contenders take turns, so that a machine's drift touches them alike."""

import statistics
import time
from collections import defaultdict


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


def table(header, rows):
    """Print a Markdown table, a row as soon as it is known."""
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
