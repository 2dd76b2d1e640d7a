"""The suite that every backend passes."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from sparsegate.functional import Activation
from sparsegate.kernels import backends
from tests.functional import cases, oracle

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def pytest_generate_tests(metafunc):
    """Without a GPU, `grouped_mm` is the torch backend's path for GPUs, and `triton` runs in the interpreter."""
    on_cpu = metafunc.config.getoption("device") == "cpu"
    names = ["torch", "cpu", "grouped_mm", "triton"] if on_cpu else ["torch", "triton"]
    metafunc.parametrize("backend", names, indirect=True, scope="module")


@pytest.fixture(scope="module")
def backend(request, device):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "grouped_mm":
            patch.setattr(backends, "_has_grouped_mm", lambda device, dtype: dtype != torch.float64)
        if request.param == "triton":
            request.getfixturevalue("triton_kernels")
            if device.type == "cpu":  # each unsorted pair is a program, which takes the interpreter milliseconds
                patch.setattr("sparsegate.kernels.triton.groups.MAX_UNSORTED", 8)
        yield "torch" if request.param == "grouped_mm" else request.param


@pytest.fixture(scope="module")
def make(device):
    return partial(cases.make, device=device)


@pytest.fixture
def interpreted(backend, device):
    """Triton's interpreter takes milliseconds a program, so it gets fewer draws."""
    return backend == "triton" and device.type == "cpu"


@pytest.fixture
def refusal(request, device):
    """What bad routing raises. Code that never waits for the device can assert, but cannot name a value."""
    if device.type != "cpu":
        pytest.skip("a failed assertion ends a process's use of the GPU; test_device.py tries it in another")
    if request.node.callspec.params["backend"] in ("torch", "cpu"):
        return lambda message, assertion: pytest.raises(ValueError, match=message)
    return lambda message, assertion: pytest.raises(Exception, match=f"sparsegate: .*{assertion}")


@pytest.fixture
def poisoned_memory():
    """Fresh tensors are filled with NaN, so that reading one that was never written shows."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def run(backend, expert_ids, tensors, **options):
    grad = torch.ones_like(tensors["x"])
    return oracle.results(partial(cases.call, expert_ids, backend=backend, **options), tensors, grad)


def assert_same_bits(first, second):
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
@pytest.mark.parametrize("tokens", [0, 1, 17, 70])
def test_outputs_and_gradients_match_the_oracle(backend, make, activation, dtype, tokens, poisoned_memory):
    cases.check(*make(tokens, dtype=dtype, gated="glu" in activation, bias=True), activation, backend=backend)


def test_any_shape_and_layout_matches_the_oracle(backend, make, interpreted):
    @settings(max_examples=6 if interpreted else 30)
    @given(
        sizes=st.tuples(*(st.integers(*each) for each in [(0, 60), (2, 70), (2, 70), (1, 5), (1, 4)])),
        bias=st.booleans(),
        rank=st.sampled_from([0, 0, 2, 9]),
        layouts=st.lists(st.sampled_from(["plain", "transposed", "offset", "strided"]), min_size=10, max_size=10),
        seed=st.integers(0, 99),
    )
    def check(sizes, bias, rank, layouts, seed):
        torch.manual_seed(seed)
        ids, tensors = make(*sizes, bias=bias, rank=rank)
        views = {name: cases.laid_out(each, layout) for (name, each), layout in zip(tensors.items(), layouts)}  # noqa: B905
        cases.check(cases.laid_out(ids, layouts[-1]), views, backend=backend)

    check()


@pytest.mark.parametrize(
    "sizes",
    [(450, 24, 16, 1, 2), (30, 1100, 24, 2, 2), (30, 24, 1100, 2, 2), (3, 4200, 3, 2, 2), (3, 3, 4200, 2, 2)],
    ids=["rows", "d", "f", "d-few", "f-few"],
)
@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_sizes_past_one_block_match_the_oracle(backend, make, sizes, layout, interpreted):
    if interpreted:  # which is still past a block of its own
        sizes = [min(size, 150) for size in sizes]
    ids, tensors = make(*sizes, bias=True)
    tensors |= {name: cases.laid_out(tensors[name], layout) for name in ("up", "down")}
    cases.check(ids.clamp(max=sizes[3] - 1), tensors, backend=backend)


def _gpt_oss(h):
    gate, up = h[0::2].clamp(max=1.5), h[1::2].clamp(-1.5, 1.5)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


GATES = {
    Activation(interleaved=True, sharpness=1.702, gate_limit=1.5, up_limit=1.5, up_offset=1.0): _gpt_oss,
    Activation(function_limit=1.0, up_limit=1.0): lambda h: F.silu(h[:77]).clamp(max=1) * h[77:].clamp(-1, 1),
    Activation(gate_soft_limit=2.0, up_soft_limit=30.0): (
        lambda h: 2 * torch.tanh(h[:77] / 2) * torch.sigmoid(h[:77]) * 30 * torch.tanh(h[77:] / 30)
    ),
    Activation("gelu_tanh"): lambda h: F.gelu(h[:77], approximate="tanh") * h[77:],
}


@pytest.mark.parametrize("activation", GATES, ids=["gpt-oss", "clamped", "soft-capped", "tanh-geglu"])
def test_bounded_gates_match_the_oracle_beyond_their_limits(backend, make, activation):
    ids, tensors = make(60, d=32, f=77, bias=True)
    cases.check(ids, tensors | {"x": tensors["x"] * 3}, activation, GATES[activation], backend=backend)


def test_huge_pre_activations_stay_finite(backend, make):
    ids, tensors = make()
    cases.check(ids, tensors | {"x": tensors["x"] * 300}, backend=backend)


@pytest.mark.parametrize("tokens", [0, 40])
def test_callables_run_around_the_matmuls(backend, make, tokens):
    ids, tensors = make(tokens, gated=False, bias=True, rank=2)
    scales = torch.rand(3, 13)
    ours = partial(cases.call, ids, activation=torch.sin, post=lambda y, e: y.cos() * scales.to(y)[e], backend=backend)
    reference = partial(oracle.experts, ids, torch.sin, post=lambda y, e: y.cos() * scales[e])
    oracle.assert_matches(ours, reference, tensors, torch.float32)


@pytest.mark.parametrize("busy", [[0, 0, 0, 2, 2, 2, 2, 2], [1] * 8, [4] * 8], ids=["two", "one", "none"])
def test_idle_experts_get_zero_gradients(backend, make, busy, poisoned_memory):
    ids, tensors = make(8, e=4, k=1, bias=True, rank=2)
    got = cases.check(ids.new_tensor(busy)[:, None], tensors, backend=backend)
    idle = [expert for expert in range(4) if expert not in busy]
    assert not any(gradient[idle].any() for name, gradient in got.items() if name.startswith(("up", "down")))


def test_a_pair_with_no_expert_adds_nothing_even_from_nan(backend, make):
    ids, tensors = make()
    ids[0] = 3
    clean = run(backend, ids, tensors)
    tensors["x"][0] = tensors["weights"][ids == 3] = torch.nan
    assert_same_bits(run(backend, ids, tensors), clean)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_nan_reaches_its_own_token_only(backend, make, dtype, activation):
    ids, tensors = make(60, dtype=dtype, gated="glu" in activation)
    tensors["x"][5, 0] = torch.nan
    out = cases.call(ids.clamp(max=2), **tensors, activation=activation, backend=backend)
    assert out[5].isnan().all()
    assert out.isnan().any(1).sum() == 1


def test_max_rows_bounds_what_is_saved(backend, make, poisoned_memory):
    ids, tensors = make(40, e=3, k=3)
    ids[5:] = 3
    cases.check(ids, tensors, backend=backend, max_rows=16)
    out = cases.call(ids, **tensors | {"x": tensors["x"].requires_grad_()}, backend=backend, max_rows=16)
    assert out.grad_fn.saved_tensors[0].shape == (16, 14)


def test_a_second_backward_pass_gives_the_same_gradients(backend, make):
    ids, tensors = make()
    out = cases.call(ids, **tensors | {"up": tensors["up"].requires_grad_()}, backend=backend).sum()
    assert torch.equal(*(torch.autograd.grad(out, tensors["up"], retain_graph=True)[0] for _ in range(2)))


@pytest.mark.parametrize("trained", ["x", "weights", "up", "down_bias", "up_b", "down_a"])
def test_freezing_the_rest_changes_no_gradient(backend, make, trained):
    ids, tensors = make(bias=True, rank=2)
    expected = run(backend, ids, tensors)[trained]
    cases.call(ids, **tensors | {trained: tensors[trained].requires_grad_()}, backend=backend).sum().backward()
    assert torch.equal(tensors[trained].grad, expected)


def test_a_transposed_stack_gets_its_gradient_in_its_own_layout(backend, make):
    ids, tensors = make()
    tensors["up"] = cases.laid_out(tensors["up"], "transposed")
    assert run(backend, ids, tensors)["up"].stride() == tensors["up"].stride()


@pytest.mark.parametrize("lowered", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("stored", DTYPES)
@pytest.mark.parametrize("given_dtype", DTYPES)
def test_autocast_gives_the_dtypes_of_a_linear_layer(backend, make, lowered, stored, given_dtype):
    ids, tensors = make(40, dtype=stored)
    tensors["x"] = tensors["x"].to(given_dtype)
    expected = run("torch", ids, {name: tensor.double() for name, tensor in tensors.items()})
    with torch.autocast(ids.device.type, lowered):
        got = run(backend, ids, tensors)
        assert got["out"].dtype == F.linear(tensors["x"], tensors["up"][0]).dtype
    assert all(got[name].dtype == tensor.dtype for name, tensor in tensors.items())
    assert all((got[name] - value).norm() <= 2e-2 * value.norm() for name, value in expected.items())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8])
def test_ids_may_be_any_integers(backend, make, dtype):
    ids, tensors = make()
    assert_same_bits(run(backend, ids.to(dtype), tensors), run(backend, ids, tensors))


@pytest.mark.parametrize("sizes", [(5, 0, 3, 2, 2), (5, 3, 0, 2, 2), (5, 3, 3, 2, 0)], ids=["d", "f", "k"])
def test_empty_dimensions_work(backend, make, sizes, poisoned_memory):
    ids, tensors = make(*sizes)
    got = run(backend, ids, tensors)
    assert got["out"].shape == tensors["x"].shape
    assert not any(value.any() for value in got.values())


def test_equal_inputs_give_equal_bits_from_several_threads(backend, make, interpreted):
    if interpreted:
        pytest.skip("Triton's interpreter keeps the running program in a global")
    problems = [make(200, d=64, f=48, e=4) for _ in range(4)]
    expected = [run(backend, *problem) for problem in problems]
    with ThreadPoolExecutor(4) as pool:
        for got, wanted in zip(
            pool.map(lambda problem: run(backend, *problem), problems * 3), expected * 3, strict=True
        ):
            assert_same_bits(got, wanted)


def test_inference_gives_the_bits_of_training(backend, make):
    ids, tensors = make(70, d=32, f=32, dtype=torch.bfloat16)
    with torch.inference_mode():
        out = cases.call(ids, **tensors, backend=backend)
    assert torch.equal(out, run(backend, ids, tensors)["out"])


@pytest.mark.parametrize("activation", ["swiglu", Activation.of("swiglu").__call__], ids=["fused", "callable"])
def test_one_compiled_graph_serves_every_routing_and_length(backend, make, activation, interpreted):
    torch.compiler.reset()
    compiled = torch.compile(cases.call, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in range(20, 40, 10 if interpreted else 1):
        ids, tensors = make(tokens, e=9, bias=True)
        options = {"backend": backend, "activation": activation}
        with torch.compiler.set_stance("default" if tokens == 20 else "fail_on_recompile"):
            got = oracle.results(partial(compiled, ids, **options), tensors, torch.ones_like(tensors["x"]))
        assert_same_bits(got, run(backend, ids, tensors, activation=activation))


@pytest.mark.parametrize("bad", [-1, 4, 2**40])
def test_a_bad_id_is_refused(backend, make, bad, refusal):
    ids, tensors = make()
    ids[7, 1] = bad
    with refusal(rf"expert_ids\[7, 1\] is {bad}, but there are 3 experts", "id is out of range"):
        cases.call(ids, **tensors, backend=backend)


def test_too_small_a_max_rows_is_refused(backend, make, refusal):
    ids, tensors = make()
    with refusal("38 pairs have an expert, which exceeds max_rows=37", "than max_rows"):
        cases.call(ids.clamp(max=2), **tensors, backend=backend, max_rows=37)
