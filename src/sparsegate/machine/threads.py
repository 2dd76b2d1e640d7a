"""Torch's OpenMP threads: how many to run in a container, and how they wait when the cores are shared.

A thread of GNU OpenMP spins for milliseconds before it sleeps. That is fastest on an idle machine, and ruinous on a
busy one, where it spins for a partner that has no core. The count of spins is fixed as torch is imported, with one
documented exception: it falls to 100 while OpenMP has more threads than there are processors. So for as long as our
threads queue for cores, we keep a spare team of threads asleep.
"""

import ctypes
import math
import os
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from sparsegate import torch_internals
from sparsegate.machine.cgroups import cpu_quota

_TASKS = Path("/proc/self/task")
_PERIOD = 0.25  # seconds between looks at the queue, for each 16 threads
# Threads in the queue on average. Two measured under 0.1 alone, and over 0.5 beside one busy process.
_CROWDED, _NOISE_PER_THREAD = 0.25, 0.01


@cache
def parallel() -> Any:
    """`GOMP_parallel` of the OpenMP runtime that torch is linked to, or None. GNU's, LLVM's and Intel's all have it."""
    launch = getattr(ctypes.CDLL(torch_internals.LIBRARY_FILE), "GOMP_parallel", None)
    if launch is not None:
        launch.argtypes, launch.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return launch


@cache
def fit_to_quota() -> None:
    """Once, lower torch's threads to a container's CPU quota, unless their number has been chosen."""
    threads, quota = torch.get_num_threads(), cpu_quota()
    if quota > threads - 1 or {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        return
    if threads in (psutil.cpu_count(logical=False), psutil.cpu_count(), len(os.sched_getaffinity(0))):  # a default
        torch.set_num_threads(math.ceil(quota))


class _Sharing:
    """Watches how long this process's threads wait for a core, as Linux's scheduler counts it."""

    def __init__(self) -> None:
        self._next_look = self._looked = self._waited = 0.0
        self._keeper: threading.Thread | None = None

    def check(self) -> None:
        """Call this before parallel work. It costs a reading of the clock, except a few times a second."""
        if time.monotonic() < self._next_look or (self._keeper and self._keeper.is_alive()):
            return
        fit_to_quota()
        threads = torch.get_num_threads()
        if not _TASKS.exists() or not parallel() or {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
            self._next_look = math.inf
        elif self._is_crowded(threads) and 0 <= (spare := len(os.sched_getaffinity(0)) - threads) <= threads:
            # The bound spares a small job on a large host from starting hundreds of threads.
            self._keeper = threading.Thread(target=self._keep_team, args=(spare + 2, threads), daemon=True)
            with suppress(RuntimeError):  # Python is exiting
                self._keeper.start()

    def _keep_team(self, size: int, threads: int) -> None:
        """Start a team that does nothing. It sleeps until the thread that started it ends."""
        parallel()(ctypes.CDLL(None).free, None, size, 0)
        while True:
            time.sleep(max(self._next_look - time.monotonic(), 0))
            if not self._is_crowded(threads):
                return

    def _is_crowded(self, threads: int) -> bool:
        """Whether threads have queued since the last look."""
        now, waited = time.monotonic(), _seconds_queued()
        is_crowded = waited - self._waited > (now - self._looked) * (_CROWDED + _NOISE_PER_THREAD * threads)
        self._looked, self._waited, self._next_look = now, waited, now + _PERIOD * math.ceil(threads / 16)
        return is_crowded


def _seconds_queued() -> float:
    nanoseconds = 0
    for task in _TASKS.iterdir():
        with suppress(OSError):  # the thread has just ended, or the kernel does not count
            nanoseconds += int((task / "schedstat").read_bytes().split()[1])
    return nanoseconds / 1e9


share_cores = _Sharing().check
