import ctypes
import mmap

import numba
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numba.core import caching
from torch.utils.data import DataLoader

from sparsegate.kernels.cpu import graph, isa, memory, pairs
from sparsegate.kernels.cpu.runtime import Kernel
from tests.functional import cases, oracle


def results(ids, tensors):
    return oracle.results(lambda **leaves: cases.call(ids, **leaves, backend="cpu"), tensors, tensors["x"])


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("sizes", [(1, 300, 200, 4, 2), (500, 300, 200, 1, 1), (300, 130, 700, 3, 2)])
def test_the_number_of_threads_changes_no_bit(sizes, set_threads):
    problem, outcomes = cases.make(*sizes, bias=True, rank=4), []
    for threads in 1, 2, 7:
        set_threads(threads)
        outcomes.append(results(*problem))
    assert all(torch.equal(outcome[name], value) for outcome in outcomes[1:] for name, value in outcomes[0].items())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_can_call_the_kernels():
    ids, tensors = cases.make(200, d=64, f=64)
    expected = cases.call(ids, **tensors, backend="cpu")
    loader = DataLoader(
        [0],
        num_workers=1,
        collate_fn=lambda _: cases.call(ids, **tensors, backend="cpu"),
        multiprocessing_context="fork",
        timeout=60,
    )
    assert torch.equal(next(iter(loader)), expected)


def before_a_forbidden_page(shape, dtype):
    """An empty tensor whose last byte is the last that the process may touch."""
    size = torch.Size(shape).numel() * dtype.itemsize
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    room = torch.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(room.data_ptr() + pages), mmap.PAGESIZE, 0) == 0
    return room[pages - size : pages].view(dtype).view(shape)


@given(
    sizes=st.tuples(st.integers(1, 50), st.integers(1, 80), st.integers(1, 80), st.integers(1, 4), st.integers(1, 3)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    transposed=st.booleans(),
)
def test_no_kernel_reads_or_writes_past_a_buffer(sizes, dtype, transposed):
    def guarded(tensor):
        if transposed and tensor.dim() == 3:
            return before_a_forbidden_page(tensor.mT.shape, tensor.dtype).mT.copy_(tensor)
        return before_a_forbidden_page(tensor.shape, tensor.dtype).copy_(tensor)

    ids, tensors = cases.make(*sizes, dtype=dtype, bias=True, rank=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "empty", before_a_forbidden_page)
        got = results(guarded(ids), {name: guarded(tensor) for name, tensor in tensors.items()})
    torch.testing.assert_close(got, results(ids, tensors), rtol=0.05, atol=0.2)


def test_a_stack_past_two_to_the_31_elements_is_addressed_in_full():
    ids, tensors = cases.make(20, e=2, dtype=torch.bfloat16)
    room = torch.frombuffer(mmap.mmap(-1, 2**32 + 2**20), dtype=torch.bfloat16)  # untouched pages cost nothing
    far = room.as_strided(tensors["up"].shape, (2**31 + 5, 13, 1)).copy_(tensors["up"])
    assert torch.equal(*(cases.call(ids, **tensors | {"up": up}, backend="cpu") for up in (far, tensors["up"])))


def test_a_kernel_compiles_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr(caching.CacheImpl, "_locator_classes", [])
    monkeypatch.setattr(pairs.sort, "_compiled", {})
    cases.check(*cases.make(), backend="cpu")
    assert isinstance(pairs.sort.compiled(isa.widest())._cache, caching.NullCache)


@pytest.mark.parametrize("suffix", ["nbi", "nbc", "sha256"])
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[: len(data) // 2].ljust(len(data), b"\0")])
def test_a_damaged_kernel_cache_is_rebuilt(monkeypatch, tmp_path, suffix, damage):
    def compiled():
        return Kernel(graph._replay.function).compiled(isa.widest())

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compiled()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert [compiled().cache_hits for _ in range(2)] == [0, 1]


def test_a_launch_names_an_argument_that_is_missing_or_unknown():
    with pytest.raises(TypeError, match="'choices'"):
        pairs.sort.launch(isa.widest(), 1, tokens=1)
    with pytest.raises(TypeError, match="'token'"):
        pairs.sort.launch(isa.widest(), 1, token=1)
