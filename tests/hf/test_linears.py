import copy
import pickle

import pytest
import torch

from sparsegate import functional, hf
from tests.hf.families import assert_near, changes, gradients, padding, tiny_dense, tiny_model, tokens, trainer

MODELS = {
    "plain": (lambda: tiny_model("gpt_oss"), True),
    "scaled and tied": (lambda: tiny_model("granitemoe", logits_scaling=6.0, tie_word_embeddings=True), True),
    "dense": (tiny_dense, True),
    "soft-capped": (lambda: tiny_model("gemma4_text", final_logit_softcapping=30.0), False),
    "with transformers' auxiliary loss": (lambda: tiny_model(output_router_logits=True), False),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_its_gradients_stay_the_same(name):
    build, fused = MODELS[name]
    ours, theirs = build().train(), build().train()
    hf.use_fast_linears(ours)
    results = []
    for model in (ours, theirs):
        out = model(tokens(), attention_mask=padding(), labels=tokens().where(padding() == 1, -100))
        out.loss.backward()
        assert (out.logits is None) == (fused and model is ours)
        results.append({"loss": out.loss, **gradients(model)})
    assert_near(*results)
    assert_near(ours.eval()(tokens(), labels=tokens()).logits, theirs.eval()(tokens()).logits)


def test_every_linear_layer_runs_on_our_op_and_only_when_asked(monkeypatch):
    calls, linear = [], functional.linear
    monkeypatch.setattr(functional, "linear", lambda *args: calls.append(1) or linear(*args))
    model = tiny_model().train()
    model(tokens())
    assert not calls
    hf.use_fast_linears(model, loss=False)
    assert model(tokens(), labels=tokens()).logits is not None
    assert len(calls) == sum(isinstance(module, torch.nn.Linear) for module in model.modules())


def test_trainer_weighs_accumulated_batches_by_their_targets(tmp_path):
    labels = tokens(3).masked_fill(torch.arange(9) >= torch.tensor([[9], [3], [0]]), -100)
    results = []
    for fast in (True, False):
        model = hf.add_lora(tiny_model("granitemoe"), init_lora_weights="gaussian")
        for name, each in model.named_parameters():
            if "lora_" in name:
                each.data.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
        if fast:
            hf.use_fast_linears(model)
        before = copy.deepcopy(model.state_dict())
        batch = {"input_ids": tokens(3), "labels": labels}
        trainer(model, tmp_path, batch, per_device_train_batch_size=1, gradient_accumulation_steps=3).train()
        results.append(changes(model, before))
    assert_near(*results, 1e-3)


def test_a_call_that_selects_logits_gets_them():
    model = tiny_model().train()
    hf.use_fast_linears(model)
    out = model(tokens(), labels=tokens()[:, :3], logits_to_keep=torch.arange(3))
    assert out.logits.shape[:2] == (2, 3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_its_own_weights(duplicate):
    model = tiny_model().train()
    hf.use_fast_linears(model)
    twin = duplicate(model)
    out = twin(tokens(), labels=tokens())
    out.loss.backward()
    assert out.logits is None
    assert gradients(twin)
    assert not gradients(model)


def test_a_replica_of_data_parallel_runs_on_its_own_modules():
    model, other = tiny_model().train(), tiny_model().train()
    for each in (model, other):
        hf.use_fast_linears(each)
    replica = model._replicate_for_data_parallel()
    replica._modules.update(other._modules)  # as `replicate` gives it modules on its own device
    replica(tokens(), labels=tokens()).loss.backward()
    assert gradients(other)
    assert not gradients(model)
