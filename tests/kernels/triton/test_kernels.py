"""What the suite of every backend leaves out: each tile, the sort's edges, and offsets past 32 bits."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsegate import functional
from sparsegate.functional import Activation
from sparsegate.kernels.quantization import FORMATS
from tests.functional import cases, oracle
from tests.kernels.quantization import test_ggml_formats as ggml

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("triton_kernels")

from sparsegate.kernels.triton import groups, pairs, tiles, trial  # noqa: E402


@pytest.fixture
def launches(monkeypatch):
    """Each launch's kernel and arguments."""
    seen, real = [], groups.launch

    def launch(kernel, programs, device, *arguments, **options):
        seen.append((kernel.__name__, dict(zip(kernel.arg_names, arguments, strict=True))))
        real(kernel, programs, device, *arguments, **options)

    monkeypatch.setattr(groups, "launch", launch)
    monkeypatch.setattr(pairs, "launch", launch)
    return seen


@pytest.mark.parametrize(
    ("rows", "d", "f", "layout"),
    [(16, 136, 40, "plain"), (32, 136, 72, "plain"), (64, 136, 72, "transposed"), (128, 272, 144, "plain")],
)
def test_each_tile_matches_the_oracle_past_its_edges(device, rows, d, f, layout, launches):
    ids, tensors = cases.make(rows, d, f, e=2, dtype=torch.bfloat16, rank=3 * (rows > 32), device=device)
    ids[: rows * 3 // 4] = 1  # more than a tile
    tensors |= {name: cases.laid_out(tensors[name], layout) for name in ("up", "down")}
    cases.check(ids, tensors, backend="triton")
    wide = [each for name, each in launches if name == "multiply" and each["columns"] > 3]
    assert {each["ROWS"] for each in wide} == {rows}
    assert {each["stack_map"] is not None for each in wide} == {tiles.choose(device, 2, rows).matmul.tma}


def test_the_copy_engine_stores_no_half_that_ends_within_16_bytes(device, launches):
    """A card would write on into the other half, which the interpreter does not."""
    cases.check(*cases.make(130, d=32, f=36, e=2, dtype=torch.float16, device=device), backend="triton")
    gated = [each for name, each in launches if name == "multiply" and each["second"]]
    assert [each["second_map"] for each in gated] == [None, None]


def test_an_interleaved_gate_matches_the_oracle_in_the_largest_tile(device):
    ids, tensors = cases.make(130, d=32, f=144, e=2, dtype=torch.float16, bias=True, device=device)
    tensors["up"], swiglu = cases.laid_out(tensors["up"], "transposed"), oracle.ACTIVATIONS["swiglu"]
    cases.check(
        ids, tensors, Activation(interleaved=True), lambda h: swiglu(h.view(-1, 2).T.flatten()), backend="triton"
    )


@settings(max_examples=12)
@given(tokens=st.integers(0, 90), choices=st.integers(1, 4), experts=st.integers(1, 40), spare=st.integers(0, 9))
def test_the_sort_is_stable_and_its_tiles_cover_each_row_once(device, tokens, choices, experts, spare):
    ids = (torch.rand(tokens, choices) ** 3 * (experts + 1)).long()
    live = sorted((expert, pair) for pair, expert in enumerate(ids.flatten().tolist()) if expert < experts)
    rows = min(len(live) + spare, ids.numel())
    tables = pairs.sort(ids.to(device), experts, rows, 16)
    order = [pair for _, pair in live]
    assert tables.pair_of_row.tolist() == order + [0] * (rows - len(live))
    assert tables.row_of_pair.flatten().tolist() == [order.index(p) if p in order else rows for p in range(ids.numel())]
    slots = tables.slots[1:].view(-1, 3)[: tables.slots[0]].tolist()
    covered = [(e, row) for e, first, stop in slots for row in range(first, min(first + 16, stop))]
    assert covered == [(expert, row) for row, (expert, _) in enumerate(live)]


@pytest.mark.parametrize(("tokens", "choices"), [(1, 8), (2, 11)])
def test_decoding_takes_three_launches(device, launches, tokens, choices):
    ids, tensors = cases.make(tokens, e=128, k=choices, bias=True, device=device)
    out = cases.call(ids, **tensors, backend="triton")
    assert [name for name, _ in launches] == ["multiply", "multiply", "_combine"]
    torch.testing.assert_close(out, cases.call(ids, **tensors, backend="torch"))


@pytest.mark.parametrize("tokens", [5, 90], ids=["unsorted", "sorted"])
def test_bad_routing_is_never_an_address_even_with_assertions_off(device, monkeypatch, tokens):
    """On a GPU, other programs run on while one fails."""
    monkeypatch.setattr(pairs, "_ASSERTING", {})
    ids, tensors = cases.make(tokens, device=device)
    ids[:3, 0] = ids.new_tensor([-1, 4, 2**32 + 1])
    results = partial(oracle.results, tensors=tensors, grad=tensors["x"])
    got = results(partial(cases.call, ids, backend="triton"))
    expected = results(partial(cases.call, ids.where((ids >= 0) & (ids < 3), 3), backend="triton"))
    assert all(torch.equal(got[name], expected[name]) for name in got)
    assert results(partial(cases.call, ids, backend="triton", max_rows=2))["out"].isfinite().all()


def test_offsets_past_32_bits(device):
    """The strides fit 32 bits and their multiples do not. On a CPU, pages that are not touched take no memory."""
    ids, tensors = cases.make(3, d=16, f=8, dtype=torch.float16, device=device)
    room, far = torch.empty(2**31 + 4096, dtype=torch.float16, device=device), 2**30
    for offset, name in enumerate(["x", "up", "down"]):
        tensor = tensors[name]
        tensors[name] = room.as_strided(tensor.shape, (far, *tensor.stride()[1:]), 1024 * offset).copy_(tensor)
    cases.check(torch.full_like(ids, 2), tensors, backend="triton")


def test_a_dense_layer_matches_torch(device):
    tensors = {"x": torch.randn(70, 24), "weight": torch.randn(40, 24), "bias": torch.randn(40)}
    ours, reference = partial(functional.linear, backend="triton"), lambda x, weight, bias: x @ weight.T + bias
    oracle.assert_matches(ours, reference, {name: each.to(device) for name, each in tensors.items()}, torch.float32)


@pytest.mark.parametrize("name", ggml.NAMES)
@pytest.mark.parametrize("rows", [3, 20], ids=["in the matmul", "beforehand"])
def test_ggml_blocks_are_decoded_as_the_gguf_package_does(device, launches, name, rows):
    weight, numbers = ggml.random_weight(name, 37, 288 if FORMATS[name].block == 32 else 512)
    x, weight = torch.randn(rows, weight.shape[1]), weight.with_blocks(cases.laid_out(weight.blocks, "transposed"))
    out = functional.linear(x.to(device), weight.to(device), backend="triton")
    assert ggml.error(out.cpu(), x.double() @ numbers.T) < 1e-5
    assert [each["table"] is not None for name, each in launches if name == "multiply"] == [rows == 3]


@pytest.mark.parametrize(
    ("kind", "tokens", "dtype"),
    [
        ("int4", 3, torch.float32),
        ("int8", 3, torch.bfloat16),
        ("int4", 40, torch.bfloat16),
        ("int8", 40, torch.float32),
    ],
)
def test_lora_on_quantised_experts_matches_the_oracle_on_their_numbers(device, kind, tokens, dtype):
    ids, tensors = cases.make(tokens, d=160, f=32, e=2, dtype=dtype, bias=True, rank=2, device=device)
    stacks = {name: functional.quantize(tensors.pop(name), kind) for name in ("up", "down")}
    numbers = {name: functional.dequantize(stack).cpu().double() for name, stack in stacks.items()}
    reference = partial(oracle.experts, ids, oracle.ACTIVATIONS["swiglu"], **numbers)
    oracle.assert_matches(partial(cases.call, ids, backend="triton", **stacks), reference, tensors, dtype)


def test_fp32_is_true_fp32_unless_torch_is_told_otherwise(device, launches):
    ids, tensors = cases.make(2, device=device)
    cases.call(ids, **tensors, backend="triton")
    torch.set_float32_matmul_precision("high")
    try:
        cases.call(ids, **tensors, backend="triton")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert [each["PRECISION"] for name, each in launches if name == "multiply"] == ["ieee", "ieee", "tf32", "tf32"]


def test_the_trial_notices_a_wrong_gradient_and_a_failure(device, monkeypatch, caplog):
    def no_compiler(*arguments, **options):
        raise RuntimeError("Failed to find C compiler")

    def passes(rows=16, quantized=True):
        return trial._passes.__wrapped__(device, torch.float16, tiles.choose(device, 2, rows), quantized)

    seeded = torch.get_rng_state()
    assert passes()
    assert passes(32, quantized=False)
    assert torch.equal(torch.get_rng_state(), seeded)
    monkeypatch.setattr(groups.TritonGroups, "to_pairs", lambda self, values: values[:, None])
    assert not passes()
    monkeypatch.setattr(groups, "launch", no_compiler)
    assert not passes()
    assert "run on torch, which is slower: Failed to find C compiler" in caplog.text


def test_freed_storage_is_refused_before_it_is_read(device):
    ids, tensors = cases.make(device=device)
    tensors["up"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has had its storage freed"):
        cases.call(ids, **tensors, backend="triton")


def test_more_pairs_than_32_bits_count_are_refused(device):
    x = torch.zeros(1, 4, device=device).expand(2**30 + 1, 4)
    with pytest.raises(ValueError, match="split the tokens"):
        functional.linear(x, x[:2], backend="triton")
