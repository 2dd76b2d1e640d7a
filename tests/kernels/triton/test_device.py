"""What only a GPU can show. `pytest --device cuda` runs these."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from sparsegate.kernels import backends
from tests.functional import cases, oracle

pytestmark = pytest.mark.skipif("config.getoption('device') == 'cpu'", reason="needs --device cuda")


@pytest.fixture(params=["triton", "torch"])
def backend(request, device):
    if request.param == "triton":
        request.getfixturevalue("triton_kernels")
    elif not backends._has_grouped_mm(device, torch.bfloat16):
        pytest.skip("on this card the torch backend reads the counts on the host")
    return request.param


def problem(tokens, device):
    return cases.make(tokens, d=512, f=384, e=8, dtype=torch.bfloat16, device=device)


def step(backend, ids, tensors):
    return oracle.results(partial(cases.call, ids, backend=backend), tensors, tensors["x"])


@pytest.mark.parametrize("tokens", [3, 2000])
def test_a_cuda_graph_replays_a_step_with_other_routing(backend, device, tokens):
    """Capture runs on a stream of its own, and fails at any wait for the device."""
    ids, tensors = problem(tokens, device)
    step(backend, ids, tensors)
    with torch.cuda.device(device), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = step(backend, ids, tensors)
    ids.random_(9)
    graph.replay()
    assert all(torch.equal(got[name], value) for name, value in step(backend, ids, tensors).items())


def test_a_card_full_of_programs_is_right_and_repeats_its_bits(backend, device):
    ids, tensors = problem(70_000, device)
    expected = step("torch", ids, {name: tensor.float() for name, tensor in tensors.items()})
    first, second = step(backend, ids, tensors), step(backend, ids, tensors)
    for name, value in expected.items():
        assert (first[name] - value).norm() <= oracle.TOLERANCES[torch.bfloat16] * value.norm(), name
        assert torch.equal(first[name], second[name]), name


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_need_not_be_on_the_current_device(backend):
    cases.check(*problem(300, "cuda:1"), backend=backend)


@pytest.mark.parametrize("tokens", [3, 2000])
def test_a_bad_id_trips_an_assertion(backend, device, tokens, pytestconfig):
    program = (
        "from tests.kernels.triton.test_device import cases, problem;"
        f"ids, tensors = problem({tokens}, '{device}'); ids[1, 1] = 2**40;"
        f"cases.call(ids, **tensors, backend='{backend}').cpu()"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert "device-side assert" in done.stderr
