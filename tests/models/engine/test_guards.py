import copy
import gc
import pickle
import weakref

import pytest
import torch

from sparsegate.models import Engine
from tests.models.builders import Opaque, assert_as_a_full_pass, decoder, finish, start


@torch.no_grad()
def in_place(model):
    model.blocks[0].attention.qkv[20, 3] += 1


def moved(model):
    for weight in model.parameters():
        weight.data = weight.data * 0.9


def through_data(model):
    model.blocks[0].attention.qkv.data.mul_(-2)


def other_top_k(model):
    router = model.blocks[0].feed_forward.router
    router.config = router.config.model_copy(update={"top_k": 1})


AT_ANY_STEP = {
    "in place": in_place,
    "moved": moved,
    "shared": lambda model: model.share_memory(),
    "cast": lambda model: model.double(),
    "assigned": lambda model: model.load_state_dict(decoder().state_dict(), assign=True),
    "a layer replaced": lambda model: setattr(model.blocks[0], "attention", decoder().blocks[0].attention),
    "hooked": lambda model: model.blocks[0].register_forward_hook(lambda _, __, out: out * 2),
}
BETWEEN_REQUESTS = {
    "through data": through_data,
    "an attribute": lambda model: setattr(model.blocks[0], "residual_scale", 0.5),
    "a config": other_top_k,
}


def litter():
    gc.collect(0)
    return [torch.full((size,), torch.nan) for size in range(1, 13000, 37)]


@pytest.mark.parametrize("change", AT_ANY_STEP.values(), ids=AT_ANY_STEP)
def test_a_running_request_goes_on_with_the_changed_model(change):
    engine = Engine(model := decoder())
    request = start(engine, 70)
    for _ in range(3):
        engine.step()
    change(model)
    freed = litter()
    finish(engine)
    assert_as_a_full_pass(model, request, since=3)
    assert all(each.isnan().all() for each in freed)


@pytest.mark.parametrize("wrap", [lambda model: model, Opaque], ids=["decoder", "opaque"])
@pytest.mark.parametrize("name", AT_ANY_STEP | BETWEEN_REQUESTS)
def test_a_later_request_gets_nothing_stale(name, wrap):
    engine = Engine(wrap(model := decoder()))
    first = start(engine, 70)
    finish(engine)
    (AT_ANY_STEP | BETWEEN_REQUESTS)[name](model)
    second = start(engine, [*first.prompt, *first.ids, 1])
    finish(engine)
    assert_as_a_full_pass(model, second)


def test_what_a_hook_has_touched_is_not_reused():
    engine, strength = Engine(model := decoder()), [1]
    model.blocks[0].register_forward_hook(lambda _, __, out: out * strength[0])
    first = start(engine, 70)
    finish(engine)
    strength[0] = 3
    second = start(engine, first.prompt)
    finish(engine)
    assert_as_a_full_pass(model, second)


def test_a_model_that_has_generated_can_be_copied_and_is_freed_at_once():
    model, ids = decoder(), torch.tensor([[1, 2, 3]])
    expected = model.generate(ids, 4)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(other.generate(ids, 4), expected)
    watched = [weakref.ref(each) for each in (model, model.blocks[0].attention.qkv.untyped_storage(), Engine.of(model))]
    gc.disable()
    try:
        del model
        assert [each() for each in watched] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("change", [in_place, moved])
def test_under_a_hook_a_changed_weight_is_noticed_but_not_what_the_hook_keeps(change):
    def count(block, inputs, _):
        block.seen += inputs[0].shape[1]

    engine = Engine(model := decoder())
    model.blocks[0].register_buffer("seen", torch.zeros(()))
    model.blocks[0].register_forward_hook(count)
    request = start(engine, 70)
    for _ in range(3):
        engine.step()
    assert model.blocks[0].seen == 72
    change(model)
    finish(engine)
    assert_as_a_full_pass(model, request, since=3)
