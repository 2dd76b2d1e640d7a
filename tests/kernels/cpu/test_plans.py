import errno
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from sparsegate import functional
from sparsegate.kernels.cpu import plans, workspace
from sparsegate.kernels.cpu.recording import Recording
from tests.functional import cases

pytestmark = pytest.mark.usefixtures("replays")


@pytest.fixture(scope="module")
def replays():
    """Plan at the first call. Gives the result of each replay."""
    results, real = [], plans._Plan.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "_WORTH_RECORDING", 0)
        patch.setattr(plans, "_known", plans._Known())
        patch.setattr(plans._Plan, "run", lambda *arguments: results.append(real(*arguments)) or results[-1])
        yield results


def unplanned(ids, tensors):
    """A call that wants gradients is never planned."""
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
        tensors |= {name: cases.laid_out(each, layout) for name, each in tensors.items() if each.is_floating_point()}
        with mode():
            outputs.append(cases.call(ids, **tensors))
        expected.append(unplanned(ids, tensors))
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
        assert torch.equal(cases.call(ids, max_rows=2, **tensors), unplanned(ids, tensors))


def test_threads_do_not_share_a_plan():
    problems = [cases.make(5, 200, 100) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda problem: cases.call(problem[0], **problem[1]), problems))
    assert all(torch.equal(result, unplanned(*problem)) for result, problem in zip(results, problems, strict=True))


def test_few_layouts_are_kept(monkeypatch):
    monkeypatch.setattr(plans, "_MOST_LAYOUTS", 3)
    monkeypatch.setattr(plans, "_known", plans._Known())
    for width in range(1, 9):
        functional.linear(torch.ones(1, width), torch.ones(2, width), backend="cpu")
    assert len(plans._known.plans) == 3


@pytest.fixture
def known(monkeypatch):
    monkeypatch.setattr(plans, "_known", plans._Known())
    return plans._known.plans


def test_arguments_that_were_one_tensor_may_later_be_two(known, replays):
    x, weight = torch.randint(-2, 3, (2, 4, 40)).float()
    functional.linear(x, x, backend="cpu")
    assert torch.equal(functional.linear(x, weight, backend="cpu"), x @ weight.T)
    assert replays[-1].shape == (4, 4)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_codes_that_must_be_copied_are_not_read_as_floats(kind):
    x, codes = torch.randn(1, 64), functional.quantize(torch.randn(8, 64), kind)
    apart = torch.stack([codes, codes], -1)[..., 0]
    for _ in range(3):
        assert torch.equal(functional.linear(x, apart), functional.linear(x, codes))


def test_a_call_works_on_where_the_system_refuses_its_blanks(known, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(plans.mmap, "mmap", refuse)
    ids, tensors = cases.make(1)
    assert all(torch.equal(cases.call(ids, **tensors), unplanned(ids, tensors)) for _ in range(3))
    assert list(known.values()) == [None]


def test_a_plan_keeps_neither_a_copy_of_large_weights_nor_a_workspace_of_its_own(known):
    x, weight = torch.ones(1, 512), torch.ones(600, 1024)
    functional.linear(x, weight[:, ::2], backend="cpu")
    functional.linear(x, weight[:, :512], backend="cpu")
    copying, plain = known.values()
    assert copying is None
    assert any(each is workspace.owner(1) for each in plain.recording._held)


def test_a_rehearsal_reads_nothing_until_it_is_replayed():
    ids, tensors = cases.make(2)
    later = ids.clone()
    ids.fill_(-1)
    tensors["weights"] = tensors["weights"].float()
    recording = Recording(lambda: cases.call(ids, **tensors), rehearsal=True)
    ids.copy_(later)
    assert torch.equal(recording.replay(), unplanned(ids, tensors))


def test_recordings_that_overlap_leave_torch_as_it_was():
    begun, ended = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        Recording(lambda: pool.submit(Recording, lambda: begun.set() or ended.wait(10)) and begun.wait(10))
        ended.set()
    assert not is_in_torch_dispatch_mode()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_tensor_without_strides_is_named():
    ids, tensors = cases.make(1)
    with pytest.raises(TypeError, match="x has layout"):
        cases.call(ids, **tensors | {"x": tensors["x"].to_sparse_csr()})
