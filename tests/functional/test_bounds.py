"""No backend reads or writes past a buffer: each lies between guard bytes, and ends or starts at a forbidden page."""

import ctypes
import math
import mmap
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsegate import functional
from sparsegate.functional.routing import fused_logits, fused_sigmoid_top_k, fused_top_k
from sparsegate.kernels.cpu import memory, workspace
from tests.functional import cases
from tests.functional.cases import laid_out
from tests.functional.test_attention import paged, sequence

PAGE, GUARD = mmap.PAGESIZE, 0xFF  # as any float, these bytes are NaN; as an id, -1


class Guarded:
    """Hands out memory, and remembers the bytes that surround it."""

    def __init__(self, at_end):
        self.at_end, self.guards, self.inputs = at_end, [], []

    def bytes(self, size):
        room = (size // PAGE + 1) * PAGE
        block = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE), np.uint8)
        block[:] = GUARD
        for start in 0, room + PAGE:
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + start), PAGE, 0) == 0
        inner = block[PAGE:-PAGE]
        self.guards.append(inner[: room - size] if self.at_end else inner[size:])
        return inner[room - size :] if self.at_end else inner[:size]

    def empty(self, shape, dtype):
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype)
        storage = torch.from_numpy(self.bytes(math.prod(shape) * dtype.itemsize)).untyped_storage()
        return torch.empty(0, dtype=dtype).set_(storage, 0, shape, ())

    def holding(self, tensor, layout="plain"):
        """The tensor's values in that layout, in memory that spans just its first number to its last."""
        strides = laid_out(tensor, layout).stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        room = self.empty((span,), tensor.dtype)
        placed = room.as_strided(tensor.shape, strides).copy_(tensor)
        self.inputs.append((room, room.clone()))
        return placed

    def __enter__(self):
        self.patch, threads = pytest.MonkeyPatch(), torch.get_num_threads()
        self.space = self.bytes(threads * workspace.SIZE)
        for i in range(threads):
            self.space[i * workspace.SIZE :][: workspace.EDGE] = 0
        self.patch.setattr(workspace, "_local", threading.local())
        vars(workspace._local).update(threads=threads, spaces=torch.from_numpy(self.space))
        self.patch.setattr(memory, "empty", self.empty)
        return self

    def __exit__(self, *error):
        self.patch.undo()
        assert all((guard == GUARD).all() for guard in self.guards)
        assert not self.space[: workspace.EDGE].any()
        assert all(torch.equal(now.view(torch.uint8), before.view(torch.uint8)) for now, before in self.inputs)


layouts = st.sampled_from(["plain", "transposed", "offset", "strided"])


@st.composite
def problems(draw, largest):
    sizes = [draw(st.integers(1, most)) for most in (largest, 2 * largest, 2 * largest, 5, 3)]
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    torch.manual_seed(draw(st.integers(0, 99)))
    ids, tensors = cases.make(*sizes, dtype=dtype, bias=draw(st.booleans()), rank=draw(st.sampled_from([0, 3])))
    return ids, tensors, {name: draw(layouts) for name in ("ids", *tensors)}, draw(st.booleans())


def check_between_guards(backend, ids, tensors, layouts, at_end):
    """The results are those from ordinary memory, but for sums whose order follows the alignment."""
    grad = torch.randn_like(tensors["x"])

    def results(ids, tensors, grad):
        leaves = {name: each.detach().requires_grad_() for name, each in tensors.items()}
        out = cases.call(ids, backend=backend, **leaves)
        return out, *torch.autograd.grad(out, list(leaves.values()), grad)

    expected = results(ids, {name: laid_out(each, layouts[name]) for name, each in tensors.items()}, grad)
    with Guarded(at_end) as guarded:
        placed = {name: guarded.holding(each, layouts[name]) for name, each in tensors.items()}
        got = results(guarded.holding(ids, layouts["ids"]), placed, guarded.holding(grad))
    for one, other in zip(got, expected, strict=True):
        assert (one - other).norm() <= 8 * torch.finfo(grad.dtype).eps * (other.norm() + other.numel() ** 0.5)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@settings(max_examples=50)
@given(problems(70))
def test_random_experts_stay_within_their_buffers(backend, problem):
    check_between_guards(backend, *problem)


@pytest.mark.usefixtures("triton_kernels")
@settings(max_examples=6)
@given(problems(20))
def test_random_experts_stay_within_their_buffers_in_triton(device, problem):
    if device.type != "cpu":
        pytest.skip("pages are guarded on the host")
    check_between_guards("triton", *problem)


@given(st.integers(1, 30), st.integers(1, 70), st.integers(1, 9), st.sampled_from(["int8", "int4"]), st.booleans())
def test_quantised_matmuls_and_lookups_stay_within_their_buffers(rows, columns, steps, kind, at_end):
    x, quantized = torch.randn(rows, 32 * steps), functional.quantize(torch.randn(columns, 32 * steps), kind)
    ids = torch.randint(columns, (rows,))
    with Guarded(at_end) as guarded:
        matmul = functional.linear(guarded.holding(x), quantized.with_blocks(guarded.holding(quantized.blocks)))
        looked_up = functional.embedding(guarded.holding(ids), quantized.with_blocks(guarded.holding(quantized.blocks)))
    assert torch.equal(matmul, functional.linear(x, quantized))
    assert torch.equal(looked_up, functional.embedding(ids, quantized))


@given(st.integers(1, 70), st.integers(1, 40), st.integers(1, 3), st.booleans())
def test_the_row_wise_steps_and_attention_stay_within_their_buffers(length, half, group, at_end):
    def results(heads, scale, cos, sin, head, targets):
        leaves = [each.detach().requires_grad_() for each in (heads, scale, head)]
        turned = functional.rotary(functional.rms_norm(*leaves[:2], 1e-5), cos, sin, group + 1)
        mixed = functional.packed_attention(turned, 1)
        loss = functional.linear_cross_entropy(mixed.flatten(2)[0], leaves[2], targets, "cpu")
        return loss, *torch.autograd.grad(loss, leaves)

    shapes = (1, length, group + 2, 2 * half), (2 * half,), (length, half), (length, half), (37, group * 2 * half)
    tensors = [*map(torch.randn, shapes), torch.randint(37, (length,))]
    with Guarded(at_end) as guarded:
        got = results(*map(guarded.holding, tensors))
    assert all(map(torch.equal, got, results(*tensors)))


@given(st.integers(1, 140), st.integers(1, 40), st.sampled_from([None, 3, 70]), st.booleans(), st.booleans())
def test_paged_attention_stays_within_its_pages(length, half, window, narrow, at_end):
    arguments = [sequence(length + 1, 2, 3, 2 * half)], [[length], [1]], 0.3, window, narrow
    with Guarded(at_end) as guarded:
        (got,) = paged(*arguments, empty=guarded.empty)
    assert torch.equal(got, *paged(*arguments))


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 11), st.booleans())
def test_routing_stays_within_its_buffers(tokens, width, size, at_end):
    def results(x, weight, bias):
        logits = fused_logits(x, weight)
        return *fused_top_k(logits, size, False), *fused_sigmoid_top_k(logits, size, True, bias, 3, 2)

    tensors = torch.randn(tokens, width), torch.randn(3 * size, width), torch.randn(3 * size)
    with Guarded(at_end) as guarded:
        got = results(*map(guarded.holding, tensors))
    assert all(map(torch.equal, got, results(*tensors)))
