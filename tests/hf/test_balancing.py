import copy

import pytest
import torch

from sparsegate import hf
from sparsegate.hf.introspection import find_blocks
from tests.hf.families import (
    EXPERTS,
    LAYERS,
    TOP_K,
    assert_near,
    changes,
    gradients,
    padding,
    tiny_dense,
    tiny_model,
    tokens,
    trainer,
)

BATCH = {"input_ids": tokens(), "attention_mask": padding(), "labels": tokens().where(padding() == 1, -100)}
REAL = int(padding().sum())


def balanced(model, **settings):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.0)
    return hf.Balancer(model, optimizer, **settings), optimizer


def take_step(model, **settings):
    balancer, optimizer = balanced(model, **settings)
    balancer.attach(model(**BATCH).loss).backward()
    optimizer.step()
    return balancer


def biases(model):
    return [each.flatten().clone() for name, each in model.state_dict().items() if name.endswith(("n_bias", "t_bias"))]


def reference_loss(model, batch, scores, coefficient):
    """The task loss plus each layer's balance loss, over the real tokens and the routes that were taken."""
    outputs, real = [], batch["attention_mask"].flatten().bool()
    hooks = [block.router.register_forward_hook(lambda _, __, out: outputs.append(out)) for block in find_blocks(model)]
    loss = model(**batch).loss
    for first, _, ids in outputs:
        shares = ids[real].flatten().bincount(minlength=EXPERTS) / ids[real].numel()
        probs = scores(first[real]) / scores(first[real]).sum(-1, keepdim=True)
        loss = loss + coefficient * EXPERTS * (shares * probs.mean(0)).sum()
    for hook in hooks:
        hook.remove()
    return loss


@pytest.mark.parametrize(
    ("family", "scores"),
    [("granitemoe", torch.exp), ("deepseek_v3", torch.sigmoid), ("gemma4_text", torch.clone)],
)
def test_gradients_are_those_of_a_per_layer_loss_without_padding(family, scores):
    model, reference = tiny_model(family), tiny_model(family, "eager").train()
    balancer = take_step(model, balance_loss=0.5, balance_scope="micro-batch")
    reference_loss(reference, BATCH, scores, 0.5).backward()
    assert_near(gradients(model), gradients(reference))
    assert {sum(layer["load"]) for layer in balancer.metrics()} == {REAL * TOP_K}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_passes_are_counted_once_and_keep_their_own_masks(reentrant):
    model, reference = tiny_model(), tiny_model(implementation="eager").train()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    balancer, optimizer = balanced(model, balance_loss=0.5)
    other = {**BATCH, "attention_mask": padding(real=7).flip(0)}
    balancer.attach(model(**BATCH).loss + model(**other).loss).backward()
    optimizer.step()
    sum(reference_loss(reference, batch, torch.exp, 0.5) for batch in (BATCH, other)).backward()
    assert_near(gradients(model), gradients(reference))
    assert [layer["tokens"] for layer in balancer.metrics()] == [2 * REAL + 2] * LAYERS


@pytest.mark.compiles
def test_a_compiled_model_balances_alike():
    torch.compiler.reset()
    model, reference = tiny_model(num_hidden_layers=1), tiny_model(num_hidden_layers=1)
    balancer, optimizer = balanced(model, balance_loss=0.5)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    balancer.attach(compiled(**BATCH, use_cache=False).loss).backward()
    optimizer.step()
    assert balancer.metrics()[0]["load"] == take_step(reference, balance_loss=0.5).metrics()[0]["load"]
    assert_near(gradients(model), gradients(reference))


def test_a_copy_has_routes_of_its_own():
    model = tiny_model()
    take_step(model)
    twin = copy.deepcopy(model).eval()
    with hf.record_routes(twin) as routes:
        twin(tokens(3))
        model(tokens())
    assert routes.layers[0].expert_ids.shape == (3, 9, TOP_K)


def test_a_square_mask_shows_the_padding_too():
    model = tiny_model()
    balancer, optimizer = balanced(model)
    allowed = torch.ones(9, 9, dtype=torch.bool).tril() & padding().bool()[:, None, None]
    balancer.attach(model(**{**BATCH, "attention_mask": allowed}).loss).backward()
    optimizer.step()
    assert balancer.metrics()[0]["tokens"] == REAL


def test_a_closed_balancer_keeps_its_metrics():
    balancer, optimizer = balanced(model := tiny_model())
    balancer.attach(model(**BATCH).loss).backward()
    optimizer.step()
    metrics = balancer.metrics()
    balancer.close()
    assert balancer.metrics() == metrics


def test_transformers_own_loss_is_off_until_the_balancer_closes():
    model = tiny_model(output_router_logits=True, router_aux_loss_coef=1.0)
    with_theirs = model(**BATCH).loss
    replaced, _ = balanced(model)
    balancer, _ = balanced(model)
    replaced.close()
    assert_near(model(**BATCH).loss, tiny_model()(**BATCH).loss)
    assert model.config.router_aux_loss_coef == 1.0
    with pytest.raises(RuntimeError, match="attach"):
        model(**BATCH).loss.backward()
    balancer.close()
    assert_near(model(**BATCH).loss, with_theirs)
    model(**BATCH).loss.backward()
    with pytest.raises(RuntimeError, match="was closed"):
        balancer.attach(with_theirs)


@pytest.mark.parametrize("family", ["deepseek_v3", "afmoe", "ernie4_5_moe", "minimax_m2"])
def test_routing_biases_move_against_the_load(family):
    model = tiny_model(family)
    before = biases(model)
    metrics = take_step(model).metrics()
    for old, new, layer in zip(before, biases(model), metrics, strict=True):
        load = torch.tensor(layer["load"]).float()
        assert_near(new - old, 1e-3 * (load.mean() - load).sign())


def test_the_bias_of_a_model_cast_to_bfloat16_still_takes_small_steps():
    model = tiny_model("minimax_m2", num_hidden_layers=1).bfloat16()
    before = biases(model)[0].float()
    take_step(model, bias_rate=1e-5)
    assert (biases(model)[0] - before).abs().max() == pytest.approx(1e-5, rel=1e-2)


def test_a_hash_layer_is_counted_but_has_no_loss():
    metrics = take_step(tiny_model("deepseek_v4")).metrics()
    assert ["balance_loss" in layer for layer in metrics] == [False, False, False, True]
    assert {layer["tokens"] for layer in metrics} == {REAL}


@pytest.mark.parametrize("how", ["frozen", "adapted", "router adapted"])
def test_biases_stay_if_the_router_is_frozen_or_they_could_not_be_saved(how):
    model = tiny_model("deepseek_v3")
    if how == "frozen":
        hf.freeze(model, "router")
    else:
        targets = {"target_parameters": ["gate.weight", "experts.down_proj"]} if how == "router adapted" else {}
        model = hf.add_lora(model, **targets)
    before = biases(model)
    assert {layer["tokens"] for layer in take_step(model).metrics()} == {REAL}
    assert all(map(torch.equal, before, biases(model)))
    with pytest.raises(ValueError, match="would move nothing"):
        balanced(model, bias_rate=0.1)


@pytest.mark.parametrize(("part", "mark"), [("router", ".mlp.gate."), ("experts", ".mlp.experts.")])
def test_freezing_stops_that_part_alone(part, mark):
    model = tiny_model("qwen2_moe")
    hf.freeze(model, part)
    take_step(model)
    assert gradients(model).keys() == {name for name, _ in model.named_parameters() if mark not in name}


@pytest.mark.parametrize(
    ("batch_size", "accumulation", "smoothing"), [(4, 1, 0.0), (1, 4, 0.0), (1, 8, 0.0), (2, 2, 1e-9)]
)
def test_trainer_takes_the_plain_loops_step_however_the_batch_is_split(tmp_path, batch_size, accumulation, smoothing):
    model, reference = tiny_model("deepseek_v3"), tiny_model("deepseek_v3").train()
    before, batch = copy.deepcopy(model.state_dict()), {"input_ids": tokens(4), "labels": tokens(4)}
    sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    runner = trainer(model, tmp_path, batch, label_smoothing_factor=smoothing, **sizes)
    report = hf.balance(runner, balance_loss=0.5)
    runner.train()

    optimizer = torch.optim.SGD(reference.parameters(), lr=1.0)
    balancer = hf.Balancer(reference, optimizer, balance_loss=0.5)
    balancer.attach(reference(**batch).loss).backward()
    optimizer.step()
    assert_near(changes(model, before), changes(reference, before), 2e-3)
    assert report.metrics()[0]["load"] == balancer.metrics()[0]["load"]
    model(**batch).loss.backward()  # the model is free again


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"router of .* cannot be read exactly"):
        balanced(tiny_model("phimoe"))
    with pytest.raises(ValueError, match="has no experts"):
        balanced(tiny_dense())
    with pytest.raises(ValueError, match="did you mean balance_loss"):
        balanced(tiny_model(), balance_los=0.1)
    with pytest.raises(ValueError, match="name 'router', 'experts' or both"):
        hf.freeze(tiny_model(), "gate")
