"""The limits that Linux's control groups, v1 or v2, put on this process. psutil and torch report the whole host."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")


def cpu_quota() -> float:
    """How many processors' worth of time the process may take, or infinity."""
    quotas = [math.inf]
    for group in _groups("cpu"):
        stated = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = stated.partition(" ")
        if quota.isdigit():  # no limit is "max" in v2, and -1 in v1
            quotas.append(int(quota) / int(period))
    return min(quotas)


def memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit in bytes, with how much of it is taken. Cached files give way, so they do not count as taken."""
    for group in _groups("memory"):
        stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
        taken = sum(int(stat.get(name, 0)) for name in ("anon", "shmem") if "anon" in stat)  # v2
        taken += sum(int(stat.get(name, 0)) for name in ("total_rss", "total_shmem"))  # v1
        # The last of these tells of a limit on a group above those that a container can see.
        limits = _read(group / "memory.max"), _read(group / "memory.limit_in_bytes")
        for limit in (*limits, stat.get("hierarchical_memory_limit", "")):
            if limit.isdigit():
                yield int(limit), taken


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, since the limits of all of them hold."""
    paths = {}
    for line in _read(_PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(_PROC / "mountinfo").splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            inner = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, each) for each in (inner, *inner.parents))


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
