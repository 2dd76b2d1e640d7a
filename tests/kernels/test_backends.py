from functools import partial

import pytest
import torch

from sparsegate.functional import choose_backend
from sparsegate.kernels import backends
from sparsegate.kernels.cpu import isa
from sparsegate.machine import threads


@pytest.fixture
def pretend(monkeypatch):
    """Replace a fact about the machine for one test."""

    def forget():
        backends._why_not_cpu.cache_clear()
        backends._has_matrix_unit.cache_clear()
        backends._has_grouped_mm.cache_clear()
        backends._why_not_triton.cache_clear()
        backends._triton_is_faster.cache_clear()

    forget()
    yield monkeypatch.setattr
    forget()


def test_auto_takes_the_cpu_kernels_where_they_apply():
    assert choose_backend("auto", "cpu", torch.float32) == "cpu"
    assert choose_backend("auto", "cpu", torch.float64) == "torch"
    assert choose_backend("auto", "meta", torch.float32) == "torch"


@pytest.mark.parametrize(
    ("module", "name", "message"), [(isa, "supported", "needs AVX2"), (threads, "parallel", "threads are OpenMP's")]
)
def test_the_cpu_backend_declines_a_machine_that_cannot_run_it(pretend, module, name, message):
    pretend(module, name, lambda: None)
    assert choose_backend("auto", "cpu", torch.float32) == "torch"
    with pytest.raises(ValueError, match=message):
        choose_backend("cpu", "cpu", torch.float32)


def test_many_bf16_rows_go_to_a_matrix_unit(pretend):
    features = isa.features() | {"amx-bf16"}
    pretend(isa, "features", lambda: features)
    pretend(backends.sys, "platform", "linux")
    assert choose_backend("auto", "cpu", torch.bfloat16, rows=512) == "torch"
    assert choose_backend("auto", "cpu", torch.bfloat16, rows=4) == "cpu"
    assert choose_backend("auto", "cpu", torch.float32, rows=512) == "cpu"


@pytest.fixture
def card(pretend):
    """Pretend to have an NVIDIA GPU of some generation."""
    pretend(torch.version, "cuda", "13.0")
    pretend(backends.sys, "platform", "linux")
    return lambda generation: pretend(torch.cuda, "get_device_capability", lambda device: (generation, 0))


@pytest.mark.parametrize(
    ("generation", "dtype", "works", "expected"),
    [
        (9, torch.bfloat16, True, "TritonGroups"),
        (8, torch.bfloat16, True, "TritonGroups"),
        (10, torch.float16, True, "TritonGroups"),
        (10, torch.bfloat16, True, "GroupedMmGroups"),
        (9, torch.bfloat16, False, "GroupedMmGroups"),
        (9, torch.float16, False, "TorchGroups"),
        (9, torch.float64, True, "TorchGroups"),
        (7, torch.float16, True, "TorchGroups"),
    ],
)
def test_auto_takes_triton_on_a_gpu_where_it_works_and_wins(card, pretend, generation, dtype, works, expected):
    pytest.importorskip("triton")
    card(generation)
    pretend(backends, "_triton_works", lambda device, dtype: works)
    assert backends.groups_class("auto", torch.device("cuda"), dtype, 512).__name__ == expected


@pytest.mark.usefixtures("triton_kernels")
def test_the_trial_of_triton_notices_a_failure_and_a_wrong_result(device, monkeypatch, caplog):
    def no_compiler(*arguments, **options):
        raise RuntimeError("Failed to find C compiler")

    works, seeded = partial(backends._triton_works.__wrapped__, device, torch.bfloat16), torch.get_rng_state()
    assert works()
    assert torch.equal(torch.get_rng_state(), seeded)
    monkeypatch.setattr("sparsegate.kernels.triton.pairs.combine", lambda rows, *others: rows)
    assert not works()
    monkeypatch.setattr("sparsegate.kernels.triton.groups.launch", no_compiler)
    assert not works()
    assert "run on torch, which is slower: Failed to find C compiler" in caplog.text


def test_the_triton_backend_declines_what_it_cannot_run(card, pretend):
    triton = pytest.importorskip("triton")
    card(8)
    assert choose_backend("triton", "cuda", torch.bfloat16) == "triton"
    with pytest.raises(ValueError, match=r"the triton backend does not compute in torch\.float64"):
        choose_backend("triton", "cuda", torch.float64)
    card(7)
    with pytest.raises(ValueError, match="from Ampere on, but the tensors are on cuda:1"):
        choose_backend("triton", "cuda:1", torch.float16)
    pretend(triton, "__version__", "3.5.1")
    with pytest.raises(ValueError, match=r"needs Triton 3\.6 or later, not 3\.5\.1"):
        choose_backend("triton", "cuda", torch.float16)
    pretend(backends.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"pip install 'sparsegate\[triton\]'"):
        choose_backend("triton", "cuda", torch.float32)
