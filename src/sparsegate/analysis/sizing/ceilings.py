"""What this machine can do at best: multiply-adds from registers, and reads from memory, on torch's threads."""

import time
import timeit
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import torch

from sparsegate.kernels.cpu import isa, memory
from sparsegate.kernels.cpu.emit import CACHE_LINE, Code, Variable
from sparsegate.kernels.cpu.lanes import Int
from sparsegate.kernels.cpu.runtime import Kernel, Pointer, Variant, claim, emitted

CHAINS = 12  # independent sums, enough to hide the latency of an instruction
STREAMS = 4


class Arguments(NamedTuple):
    next_thread: int
    cpu: Variant
    address: Pointer
    size: int


@emitted
def _multiply(code: Code, address: Int, steps: Int) -> None:
    operand = code.load(address)
    totals = [Variable(code.load(address + i * code.vector_bytes)) for i in range(CHAINS)]
    for _ in code.range(steps):
        for total in totals:
            total.value = code.add_words(total.value, total.value, operand)
    code.store(address, sum((total.value for total in totals), code.zeros))


@emitted
def _read(code: Code, address: Int, size: Int) -> None:
    totals = [Variable(code.zeros) for _ in range(STREAMS)]
    for offset in code.range(size // STREAMS, CACHE_LINE):
        for i, total in enumerate(totals):
            line = address + size // STREAMS * i + offset
            for part in range(0, CACHE_LINE, code.vector_bytes):
                total.value += code.load(line + part)
    code.store(address, sum((total.value for total in totals), code.zeros))


@Kernel
def multiply(pointer: Sequence[Arguments]) -> None:
    _multiply(pointer[0].cpu, pointer[0].address + claim(pointer, 0) * 4096, pointer[0].size)


@Kernel
def read(pointer: Sequence[Arguments]) -> None:
    _read(pointer[0].cpu, pointer[0].address + claim(pointer, 0) * pointer[0].size, pointer[0].size)


def _best_seconds(kernel: Kernel, target: isa.Isa, buffer: torch.Tensor, size: int) -> float:
    launch = partial(kernel.launch, target, torch.get_num_threads(), address=buffer, size=size)
    deadline, times = time.perf_counter() + 2, []  # a scheduler can take a second to spread new threads
    while time.perf_counter() < deadline:
        times.append(timeit.timeit(launch, number=1))
    return min(times)


@cache
def flops(dtype: torch.dtype) -> float:
    """Floating-point operations a second, by the fastest vector instruction for `dtype`."""
    target, threads, steps = isa.for_matmul(dtype), torch.get_num_threads(), 10**7
    operations = 2 * threads * steps * CHAINS * target.lanes * target.per_word
    return operations / _best_seconds(multiply, target, torch.zeros(threads, 1024), steps)


@cache
def bandwidth() -> float:
    """Bytes a second, read from 1 GiB."""
    threads = torch.get_num_threads()
    share = 2**30 // threads // 4096 * 4096 - 4096  # streams a power of two apart would share cache sets
    return threads * share / _best_seconds(read, isa.widest(), memory.empty((2**28,), torch.float32).zero_(), share)
