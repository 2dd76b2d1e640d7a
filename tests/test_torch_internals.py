"""Each private part of torch that we use still does what we take it to do. A failure names the one that changed."""

import ctypes
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from sparsegate import torch_internals as internals

aten = torch.ops.aten


class Listing(internals.ThreadDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return internals.call_on_cpu(func, *args, **kwargs or {})


def test_library_file():
    assert ctypes.CDLL(internals.LIBRARY_FILE)


def test_thread_dispatch_mode_and_call_on_cpu():
    x = torch.ones(2)
    with Listing() as mode:
        doubled = x + x
    assert (mode.seen, doubled.tolist()) == ([aten.add.Tensor], [2, 2])


def test_dispatch_modes_their_count_and_their_popping():
    with FlopCounterMode(display=False):
        mode = Listing().__enter__()
        assert (internals.count_dispatch_modes(), internals.dispatch_modes()[-1]) == (2, mode)
        internals.pop_dispatch_modes(keep=1)
        assert internals.count_dispatch_modes() == 1


def test_without_dispatch_modes_and_are_dispatch_modes_hidden():
    assert not internals.are_dispatch_modes_hidden()
    with Listing() as mode, internals.without_dispatch_modes():
        torch.ones(2)
        assert internals.are_dispatch_modes_hidden()
    assert not mode.seen


def test_make_wrapper_subclass():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda cls, func, *_: NotImplemented)

    made = internals.make_wrapper_subclass(Wrapper, (2, 3), dtype=torch.float16, device="cpu")
    assert (type(made), made.shape, made.dtype, made.data_ptr()) == (Wrapper, (2, 3), torch.float16, 0)


def test_is_composite_and_is_view():
    operators = aten.linear.default, aten.mm.default, aten.view.default, aten._unsafe_view.default
    assert [internals.is_composite(each) for each in operators] == [True, False, False, False]
    assert [internals.is_view(each) for each in operators] == [False, False, True, True]


def test_is_transformed():
    seen = [internals.is_transformed()]
    torch.vmap(lambda x: seen.append(internals.is_transformed()) or x)(torch.ones(1))
    with torch.autograd.forward_ad.dual_level():
        seen.append(internals.is_transformed())
    assert seen == [False, True, True]


def test_is_traced(recwarn):
    seen = [internals.is_traced()]
    # `torch.jit.trace` is gone, but ONNX's older exporter still enters the tracer this way.
    torch.jit._get_trace_graph(lambda x: seen.append(internals.is_traced()) or x + 1, torch.ones(1))
    assert seen == [False, True]


def test_is_faked():
    with FakeTensorMode():
        assert internals.is_faked()
    assert not internals.is_faked()


def test_is_lazy():
    tensors = torch.ones(2), torch._neg_view(torch.ones(2)), torch._efficientzerotensor(2)
    assert list(map(internals.is_lazy, tensors)) == [False, True, True]


def test_versions():
    assert internals.versions([torch.ones(1), torch.ones(1).mul_(2)]) == [0, 1]


def test_hooks_registered_and_has_forward_hooks():
    module = torch.nn.Identity()
    for register in module.register_forward_pre_hook, torch.nn.modules.module.register_module_forward_hook:
        before = internals.hooks_registered()
        with register(print):
            assert internals.hooks_registered() > before
            assert internals.has_forward_hooks(module)
        assert not internals.has_forward_hooks(module)


def test_is_compiled():
    module = torch.nn.Identity()
    assert not internals.is_compiled(module)
    module.compile(backend="eager")
    assert internals.is_compiled(module)


def test_member_tables():
    tables = internals.member_tables(module := torch.nn.Module())
    module.child, module.weight = torch.nn.Identity(), torch.nn.Parameter(torch.ones(1))
    module.register_buffer("bias", torch.ones(1))
    assert list(map(list, tables)) == [["child"], ["weight"], ["bias"]]


def test_without_tracing_modes():
    with FlopCounterMode(display=False) as counter, internals.without_tracing_modes():
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 0


def test_eager():
    is_compiling = internals.eager(lambda: torch.compiler.is_compiling())
    compiled = torch.compile(lambda x: (x + 1, torch.compiler.is_compiling(), is_compiling()), backend="eager")
    assert compiled(torch.ones(1))[1:] == (True, False)


def test_tree_leaves_and_tree_map_only():
    assert internals.tree_leaves(internals.tree_map_only(int, abs, ([-1, "a"], {"b": -2}))) == [1, "a", 2]


def test_foreach_mul_and_foreach_norm():
    tensors = [torch.tensor([3.0, 4.0]), torch.ones(1)]
    internals.foreach_mul_(tensors, torch.tensor(2.0))
    assert [each.item() for each in internals.foreach_norm(tensors, dtype=torch.float64)] == [10, 2]


def test_convert_tensors_and_initializer():
    attention = torch.nn.MultiheadAttention(2, 1)
    internals.convert_tensors(attention, lambda each: torch.zeros_like(each, dtype=torch.float64), recurse=False)
    assert (attention.in_proj_weight.dtype, attention.out_proj.weight.dtype) == (torch.float64, torch.float32)
    internals.initializer(attention)()
    assert attention.in_proj_weight.all()


def test_stored_members_and_without_checkpoint_wrapper():
    module = torch.nn.Linear(1, 1, bias=False)
    module.tied, module.child = module.weight, torch.nn.Identity()
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert internals.stored_members(module).keys() == {"weight", "tied", "child"}
    assert internals.without_checkpoint_wrapper(checkpoint_wrapper(module)) is module


def test_assert_async():
    with pytest.raises(RuntimeError, match="the message"):
        internals.assert_async(torch.tensor(False), "the message")


def test_count_flops():
    torch.library.custom_op("counted::twice", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor")
    with FlopCounterMode(display=False) as counter:
        internals.count_flops(torch.ops.counted.twice, lambda x, out_val: x.numel())
        torch.ops.counted.twice(torch.ones(3))
    assert counter.get_total_flops() == 3


def test_is_data_parallel_replica():
    module = torch.nn.Identity()
    assert not internals.is_data_parallel_replica(module)
    assert internals.is_data_parallel_replica(module._replicate_for_data_parallel())


def test_float32_buffers():
    module = internals.Float32Buffers()
    module.register_buffer("bias", torch.tensor(1.001))
    assert torch.equal(module.bfloat16().bias, torch.tensor(1.001))
    module.load_state_dict({"bias": torch.tensor(2.0).half()}, assign=True)
    assert module.bias.dtype == torch.float32


def test_current_backward_current_node_next_node_number_and_after_backward():
    number, seen = internals.next_node_number(), []
    loss = torch.ones((), requires_grad=True).exp()

    def during(_):
        internals.after_backward(lambda: seen.append("ended"))
        seen.extend([type(internals.current_backward()), internals.current_node()])

    loss.register_hook(during)
    loss.backward()
    assert seen == [int, (loss.grad_fn, number), "ended"]
    assert internals.current_backward() is internals.current_node() is None


def test_saved_by():
    x = torch.ones(2, 3, requires_grad=True)
    summed = torch.nn.functional.mse_loss(x, x.detach(), reduction="sum")
    assert internals.saved_by(summed.grad_fn, "reduction") == 2
    assert internals.saved_by((x * 5).grad_fn, "other") == 5
    for reduced in x.sum(), x.sum(1), x.mean(), x.mean(1):
        assert internals.saved_by(reduced.grad_fn, "self_sym_sizes") == (2, 3)


def test_unpack_hook():
    hooks = []

    def checkpointed(x):
        hooks.append(weakref.ref(internals.unpack_hook()))
        return x.exp()

    assert internals.unpack_hook() is None
    y = checkpoint(checkpointed, torch.ones(1, requires_grad=True), use_reentrant=False)
    assert hooks[0]() is not None
    del y
    assert hooks[0]() is None


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_flattened(process_group):
    assert internals.flattened(init_device_mesh("cpu", (1, 1), mesh_dim_names=("data", "expert"))).shape == (1,)


def test_set_timeout(process_group):
    internals.set_timeout(None, timedelta(seconds=7))
    assert process_group._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=7)
