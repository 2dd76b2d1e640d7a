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
        backends._generation.cache_clear()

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

    def insert(generation):
        backends._generation.cache_clear()
        pretend(torch.cuda, "get_device_capability", lambda device: (generation, 0))

    return insert


@pytest.mark.parametrize(
    ("generation", "dtype", "quantized", "works", "expected"),
    [
        (8, torch.bfloat16, False, True, "TritonGroups"),
        (9, torch.float16, False, True, "TritonGroups"),
        (9, torch.bfloat16, True, True, "TritonGroups"),
        (9, torch.bfloat16, False, True, "GroupedMmGroups"),
        (9, torch.bfloat16, True, False, "GroupedMmGroups"),
        (9, torch.float16, False, False, "TorchGroups"),
        (9, torch.float64, False, True, "TorchGroups"),
        (7, torch.float16, False, True, "TorchGroups"),
    ],
)
def test_what_auto_takes_on_a_gpu(card, pretend, generation, dtype, quantized, works, expected):
    trial = pytest.importorskip("sparsegate.kernels.triton.trial")
    card(generation)
    pretend(trial, "passes", lambda *problem: works)
    assert backends.groups_class("auto", torch.device("cuda"), dtype, 512, quantized).__name__ == expected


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
