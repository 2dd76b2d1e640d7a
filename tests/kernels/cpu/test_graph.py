import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from sparsegate import functional
from sparsegate.kernels.cpu import graph
from sparsegate.kernels.cpu.graph import Graph, GraphBreak
from tests.functional import cases

pytestmark = pytest.mark.usefixtures("replays")


@pytest.fixture(scope="module")
def replays():
    """Capture at the first call. Gives the result of each replay."""
    results, real = [], Graph.replay
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph, "_WORTH_CAPTURING", 0)
        patch.setattr(graph, "_recurring", graph._Recurring())
        patch.setattr(Graph, "replay", lambda *arguments: results.append(real(*arguments)) or results[-1])
        yield results


def eagerly(ids, tensors):
    """A call that wants gradients is never captured."""
    return cases.call(ids, **tensors | {"x": tensors["x"].detach().requires_grad_()}).detach()


@given(
    tokens=st.integers(0, 16),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    extras=st.booleans(),
    layout=st.sampled_from(["plain", "transposed", "offset", "strided"]),
    quantized=st.booleans(),
    mode=st.sampled_from([nullcontext, torch.inference_mode, torch._C._DisableTorchDispatch]),
)
def test_other_tensors_of_the_same_layouts_give_the_bits_of_a_full_call(tokens, dtype, extras, layout, quantized, mode):
    outputs, expected = [], []
    for _ in range(3):
        ids, tensors = cases.make(tokens, 64, 32, dtype=dtype, bias=extras, rank=2 * extras)
        tensors["weights"] = tensors["weights"].to(dtype)
        for name in ("up", "down") if quantized else ():
            tensors[name] = functional.quantize(tensors[name], "int4")
        tensors |= {name: cases.laid_out(each, layout) for name, each in tensors.items() if type(each) is torch.Tensor}
        with mode():
            outputs.append(cases.call(ids, **tensors))
        expected.append(eagerly(ids, tensors))
    assert all(map(torch.equal, outputs, expected))


def test_a_recurring_call_is_replayed_and_sees_weights_change_in_place(replays):
    ids, tensors = cases.make(1, dtype=torch.bfloat16)
    tensors["weights"] = tensors["weights"].bfloat16()
    first = cases.call(ids, **tensors)
    tensors["down"] *= 2
    replays.clear()
    assert torch.equal(cases.call(ids, **tensors), 2 * first)
    assert len(replays) == 1


def test_dense_layers_are_replayed_too(replays):
    replays.clear()
    for _ in range(3):
        x, weight = torch.randint(-2, 3, (2, 40)), torch.randint(-2, 3, (9, 40))
        assert torch.equal(functional.linear(x.float(), weight.bfloat16()).long(), x @ weight.T)
    assert len(replays) == 2


def test_a_replay_refuses_what_a_full_call_does_and_then_works_again():
    ids, tensors = cases.make(3)
    expected = cases.call(ids, **tensors)
    with pytest.raises(ValueError, match=r"expert_ids\[0, 0\] is 10000000"):
        cases.call(torch.full_like(ids, 10**7), **tensors)
    freed = tensors["up"].clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage freed"):
        cases.call(ids, **tensors | {"up": freed})
    assert torch.equal(cases.call(ids, **tensors), expected)


def test_a_bound_on_the_rows_that_blank_ids_exceed_still_works():
    ids, tensors = cases.make(4)
    ids[1:] = 3
    for _ in range(3):
        assert torch.equal(cases.call(ids, max_rows=2, **tensors), eagerly(ids, tensors))


def test_threads_do_not_share_a_graph():
    problems = [cases.make(5, 200, 100) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda problem: cases.call(problem[0], **problem[1]), problems))
    assert all(torch.equal(result, eagerly(*problem)) for result, problem in zip(results, problems, strict=True))


def test_few_layouts_are_kept(monkeypatch):
    monkeypatch.setattr(graph, "_MOST_LAYOUTS", 3)
    monkeypatch.setattr(graph, "_recurring", graph._Recurring())
    for width in range(1, 9):
        functional.linear(torch.ones(1, width), torch.ones(2, width), backend="cpu")
    assert len(graph._recurring.graphs) == 3


@pytest.fixture
def known(monkeypatch):
    monkeypatch.setattr(graph, "_recurring", graph._Recurring())
    return graph._recurring.graphs


def test_arguments_that_were_one_tensor_may_later_be_two(known, replays):
    x, weight = torch.randint(-2, 3, (2, 4, 40)).float()
    functional.linear(x, x, backend="cpu")
    assert torch.equal(functional.linear(x, weight, backend="cpu"), x @ weight.T)
    assert replays[-1].shape == (4, 4)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_weights_that_must_be_copied_are_not_read_as_floats(kind):
    x, quantized = torch.randn(1, 64), functional.quantize(torch.randn(8, 64), kind)
    apart = quantized.with_blocks(torch.stack([quantized.blocks, quantized.blocks], -1)[..., 0])
    for _ in range(3):
        assert torch.equal(functional.linear(x, apart), functional.linear(x, quantized))


def test_a_call_works_on_where_the_system_refuses_its_blanks(known, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(torch, "empty_strided", refuse)
    ids, tensors = cases.make(1)
    assert all(torch.equal(cases.call(ids, **tensors), eagerly(ids, tensors)) for _ in range(3))
    assert list(known.values()) == [None]


def test_a_graph_keeps_no_copy_of_large_weights(known):
    x, weight = torch.ones(1, 512), torch.ones(600, 1024)
    functional.linear(x, weight[:, ::2], backend="cpu")
    functional.linear(x, weight[:, :512], backend="cpu")
    copying, plain = known.values()
    assert copying is None
    assert plain.scratch == 600 * 4


def test_a_graph_follows_its_inputs_on_any_thread():
    ids, tensors = cases.make(2)
    captured = Graph(lambda ids, x: cases.call(ids, **tensors | {"x": x}), [torch.full_like(ids, -1), tensors["x"]])
    with ThreadPoolExecutor(1) as thread:  # which has another workspace
        got = thread.submit(captured.replay, [ids, tensors["x"]]).result()
    assert torch.equal(got, eagerly(ids, tensors))


def test_an_operation_of_torch_is_a_graph_break_that_is_named():
    with pytest.raises(GraphBreak, match=r"aten\.cumsum"):
        Graph(lambda x: x.cumsum(0), [torch.ones(3)])


def test_captures_that_overlap_leave_torch_as_it_was():
    begun, ended = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        Graph(lambda: pool.submit(Graph, lambda: begun.set() or ended.wait(10), []) and begun.wait(10), [])
        ended.set()
    assert not is_in_torch_dispatch_mode()


def test_an_interrupt_that_skips_a_pop_leaves_no_dispatch_mode(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(graph._Capture, "__exit__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        Graph(lambda x: x, [torch.ones(3)])
    assert not torch._C._len_torch_dispatch_stack()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_tensor_without_strides_is_named():
    ids, tensors = cases.make(1)
    with pytest.raises(TypeError, match="x has layout"):
        cases.call(ids, **tensors | {"x": tensors["x"].to_sparse_csr()})
