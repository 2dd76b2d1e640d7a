import pytest
import torch

from sparsegate.functional import choose_backend
from sparsegate.kernels import backends
from sparsegate.kernels.cpu import isa, runtime


@pytest.fixture
def pretend(monkeypatch):
    """Replace a fact about the machine for one test."""

    def forget():
        backends._cpu_obstacle.cache_clear()
        backends._has_matrix_unit.cache_clear()

    forget()
    yield monkeypatch.setattr
    forget()


def test_auto_takes_the_cpu_kernels_where_they_apply():
    assert choose_backend("auto", "cpu", torch.float32) == "cpu"
    assert choose_backend("auto", "cpu", torch.float64) == "torch"
    assert choose_backend("auto", "meta", torch.float32) == "torch"


@pytest.mark.parametrize(
    ("module", "name", "message"), [(isa, "supported", "needs AVX2"), (runtime, "parallel", "threads are OpenMP's")]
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
