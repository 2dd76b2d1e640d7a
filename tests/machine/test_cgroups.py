import math

import pytest
import torch

from sparsegate.machine import cgroups
from sparsegate.models.memory import free_memory

CPU, MIB = torch.device("cpu"), 1 << 20
V1_UNLIMITED = 2**63 - 4096


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Lay out /proc/self and /sys/fs/cgroup as the kernel does. `mounts` has each one's root and controllers."""

    def lay_out(membership, mounts, files):
        lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
        for name, (root, controllers) in mounts.items():
            kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw,nsdelegate"
            lines.append(f"30 22 0:26 {root} {tmp_path / name} rw,nosuid shared:4 - {kind}")
        for name, text in ({"cgroup": membership, "mountinfo": "\n".join(lines)} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "_PROC", tmp_path)
    return lay_out


def test_the_tightest_of_nested_v2_groups_holds(container):
    files = {
        "v2/pod/memory.max": 100 * MIB,
        "v2/pod/memory.stat": f"anon {60 * MIB}\nfile {35 * MIB}\nshmem {10 * MIB}",
        "v2/pod/cpu.max": "150000 100000",
        "v2/pod/job/memory.max": 80 * MIB,
        "v2/pod/job/memory.stat": f"anon {20 * MIB}\nfile 0\nshmem 0",
        "v2/pod/job/cpu.max": "max 100000",
        "v2/pod/other/memory.max": MIB,
    }
    container("0::/pod/job", {"v2": ("/", "")}, files)
    assert (free_memory(CPU), cgroups.cpu_quota()) == (30 * MIB, 1.5)


def test_a_v1_group_is_found_below_the_root_that_a_container_has_mounted(container):
    files = {
        "memory/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/job/memory.limit_in_bytes": 100 * MIB,
        "memory/job/memory.stat": f"rss {MIB}\nshmem {MIB}\ntotal_rss {30 * MIB}\ntotal_shmem {MIB}\ntotal_cache 99",
        "cpu/cpu.cfs_quota_us": 300000,
        "cpu/cpu.cfs_period_us": 100000,
        "cpu/job/cpu.cfs_quota_us": -1,
        "cpu/job/cpu.cfs_period_us": 100000,
    }
    mounts = {"memory": ("/docker/a", "memory"), "cpu": ("/docker/a", "cpu,cpuacct"), "unified": ("/", "")}
    container("5:cpuset:/\n4:memory:/docker/a/job\n2:cpu,cpuacct:/docker/a/job\n0::/", mounts, files)
    assert (free_memory(CPU), cgroups.cpu_quota()) == (69 * MIB, 3)


def test_a_v1_limit_on_a_group_that_the_container_cannot_see_holds(container):
    stat = f"hierarchical_memory_limit {50 * MIB}\ntotal_rss {70 * MIB}"
    files = {"memory/memory.limit_in_bytes": V1_UNLIMITED, "memory/memory.stat": stat}
    container("4:memory:/task/a", {"memory": ("/task/a", "memory")}, files)
    assert free_memory(CPU) == 0


@pytest.mark.usefixtures("container")
def test_a_system_without_control_groups_sets_no_limit():
    assert (list(cgroups.memory_limits()), cgroups.cpu_quota()) == ([], math.inf)
    assert free_memory(CPU) > 0
