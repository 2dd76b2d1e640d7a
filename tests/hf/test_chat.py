import pytest
import torch

from sparsegate import hf
from sparsegate.models.batches import Batch
from tests.hf.families import assert_near, tiny_dense, tiny_model, tokens

MODELS = pytest.mark.parametrize("make", [tiny_model, lambda: tiny_dense("mamba")], ids=["mixtral", "mamba"])


@MODELS
def test_a_turn_continues_the_cache_of_the_turns_before(make):
    model, ids = hf.CausalLM(make()).eval(), tokens(1, 14)
    batch, (prompt,) = Batch.of(model, 1), ids.tolist()
    batch.begin({0: prompt[:6]})
    batch.advance({0: prompt[6]})
    assert batch.unread({0: prompt}) == 7
    assert_near(batch.begin({0: prompt}), model(ids)[:, -1], 1e-5)


@MODELS
def test_unequal_prompts_get_the_logits_that_they_get_alone(make):
    model = hf.CausalLM(make()).eval()
    batch, prompts = Batch.of(model, 3), {0: [3, 4, 5], 1: [6], 2: [7, 8, 9]}
    batch.begin(prompts)
    logits = batch.advance({1: 2, 2: 2})
    assert sorted(batch.rows) == [1, 2]
    for row, got in zip(batch.rows, logits, strict=True):
        assert_near(got, model(torch.tensor([[*prompts[row], 2]]))[0, -1], 1e-5)
