import math
import os
import sys
import time

import psutil
import pytest
import torch

from sparsegate.machine import threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="quotas and the scheduler's counts are Linux's")


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("quota", "count", "variable", "expected"),
    [
        (2.5, 48, "OTHER", [3]),
        (0.2, 48, "OTHER", [1]),
        (math.inf, 48, "OTHER", []),
        (100, 48, "OTHER", []),
        (2.5, 47, "OTHER", []),
        (2.5, 48, "OMP_NUM_THREADS", []),
    ],
)
def test_threads_follow_a_quota_unless_their_number_was_chosen(monkeypatch, quota, count, variable, expected):
    asked = []
    monkeypatch.setenv(variable, "48")
    monkeypatch.setattr(threads, "cpu_quota", lambda: quota)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 48)
    monkeypatch.setattr(torch, "get_num_threads", lambda: count)
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    threads.fit_to_quota.__wrapped__()
    assert asked == expected


def comes_true(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


def test_a_spare_team_lives_for_as_long_as_threads_queue(monkeypatch):
    def new_threads():
        return {each.id for each in psutil.Process().threads()} - before

    def check():
        sharing.check()
        return new_threads()

    queueing, sharing = False, threads._Sharing()
    monkeypatch.setattr(threads, "_PERIOD", 0.01)
    monkeypatch.setattr(threads, "_seconds_queued", lambda: time.monotonic() if queueing else 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(6))
    before = {each.id for each in psutil.Process().threads()}
    assert not check()
    queueing = True
    assert comes_true(lambda: len(check()) == 4)  # its leader and 3 workers, which with our 4 outnumber 6 processors
    queueing = False
    assert comes_true(lambda: not new_threads())


def test_the_time_in_the_queue_is_read_from_each_thread(tmp_path, monkeypatch):
    for task, counts in {"7": "900000000 250000000 12\n", "8": "5 500000000 1\n", "9": None}.items():
        (tmp_path / task).mkdir()
        if counts:
            (tmp_path / task / "schedstat").write_text(counts)
    monkeypatch.setattr(threads, "_TASKS", tmp_path)
    assert threads._seconds_queued() == 0.75
