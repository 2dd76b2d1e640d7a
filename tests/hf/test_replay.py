import copy

import pytest
import torch

from sparsegate import hf
from sparsegate.hf.introspection import find_blocks
from tests.hf.families import EXPERTS, FAMILIES, assert_near, gradients, padding, tiny_model, tokens

UNREADABLE = {"inkling_text", "longcat_flash", "phimoe", "zaya"}


def record(model, *args, **kwargs):
    with hf.record_routes(model) as routes:
        out = model(*args, **kwargs)
    return routes, out


def same_routes(first, second):
    return all(torch.equal(a.expert_ids, b.expert_ids) for a, b in zip(first.layers, second.layers, strict=True))


def perturb_routers(model):
    for block in find_blocks(model):
        block.router.weight.data.normal_(std=0.2)
    return model


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - UNREADABLE))
def test_replaying_a_familys_own_routes_changes_nothing(family):
    model = tiny_model(family)
    with torch.no_grad():
        routes, wanted = record(model, tokens())
        with hf.replay_routes(model, routes):
            assert_near(model(tokens()).logits, wanted.logits)
    assert len(routes.layers) == len(find_blocks(model))


@pytest.mark.parametrize("family", sorted(UNREADABLE))
def test_a_router_that_cannot_be_read_is_recorded_but_not_replayed(family):
    model = tiny_model(family)
    routes, _ = record(model, tokens())
    assert routes.layers[0].expert_ids.shape[:2] == (2, 9)
    with pytest.raises(ValueError, match="cannot be read exactly"):
        hf.replay_routes(model, routes)


def test_a_looped_model_is_refused():
    with pytest.raises(ValueError, match="times a pass"):
        hf.record_routes(
            tiny_model(
                "inkling2_loop_text", loop_layer_index_start=1, loop_layer_index_end=3, n_layers_per_attn_res_block=1
            )
        )


def test_routes_of_generation_are_those_of_the_whole_sequence():
    model, mask = tiny_model(), padding().flip(1)
    with hf.record_routes(model) as routes:
        ids = model.generate(tokens(), attention_mask=mask, max_new_tokens=4)
    mask = torch.nn.functional.pad(mask, (0, 3), value=1)
    whole, _ = record(model, ids[:, :-1], attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    assert same_routes(routes, whole)
    assert (routes.layers[0].expert_ids[1, :4] == EXPERTS).all()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_changed_router_weighs_the_recorded_experts_and_learns(checkpointing):
    model = tiny_model("granitemoe").train()
    routes, _ = record(model, tokens())
    reference = tiny_model("granitemoe", "eager")
    reference.load_state_dict(perturb_routers(model).state_dict())
    assert not same_routes(routes, record(model, tokens())[0])
    for block, track in zip(find_blocks(reference), routes.layers, strict=True):
        ids = track.expert_ids.flatten(0, 1).long()
        block.router.register_forward_hook(lambda _, __, out, ids=ids: (out[0], out[0].gather(1, ids).softmax(1), ids))
    reference(tokens(), labels=tokens()).loss.backward()

    if checkpointing:
        model.activation_checkpointing_enable()
    with hf.replay_routes(model, routes):
        loss = model(tokens(), labels=tokens()).loss
    loss.backward()
    assert_near(gradients(model), gradients(reference))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_passes_with_one_backward_keep_their_own_routes_and_masks(reentrant):
    model = tiny_model().train()
    batches = [{"input_ids": tokens(seed=real), "attention_mask": padding(real=real)} for real in (3, 7)]
    recorded = [record(model, **batch)[0] for batch in batches]
    reference = copy.deepcopy(perturb_routers(model))
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    for each in (model, reference):
        loss = 0
        for batch, routes in zip(batches, recorded, strict=True):
            with hf.replay_routes(each, routes):
                loss = loss + each(**batch, labels=batch["input_ids"]).loss
        (loss + each(tokens(3), labels=tokens(3)).loss).backward()
    assert_near(gradients(model), gradients(reference))


def test_padded_routes_replay_packed_under_adapters_and_a_balancer():
    model = hf.add_lora(tiny_model()).train()
    routes, _ = record(model, tokens(), attention_mask=padding())
    perturb_routers(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    balancer = hf.Balancer(model, optimizer)
    packed = tokens()[padding() == 1][None]
    with hf.replay_routes(model, routes):
        balancer.attach(model(packed, labels=packed).loss).backward()
    optimizer.step()
    for layer, track in zip(balancer.metrics(), routes.layers, strict=True):
        assert layer["load"] == track.expert_ids[track.mask].flatten().bincount(minlength=EXPERTS).tolist()
