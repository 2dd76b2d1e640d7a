"""Each private part of torch that we use still does what we take it to do. A failure names the one that changed."""

import ctypes

import torch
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
    torch.jit.trace(lambda x: seen.append(internals.is_traced()) or x + 1, torch.ones(1), check_trace=False)
    assert seen == [False, True]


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
