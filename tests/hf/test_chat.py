import pytest
import torch
import transformers

from sparsegate import hf
from sparsegate.models import Engine
from tests.hf.families import tiny_dense, tiny_model
from tests.models.builders import assert_as_a_full_pass, finish, start

MODELS = pytest.mark.parametrize("make", [tiny_model, lambda: tiny_dense("mamba")], ids=["mixtral", "mamba"])


@MODELS
def test_a_turn_continues_the_cache_of_the_turns_before(make):
    engine = Engine(model := hf.CausalLM(make()).eval())
    first = start(engine, [3, 4, 5], 2)
    finish(engine)
    second = start(engine, [*first.prompt, *first.ids, 6, 7], 2)
    finish(engine)
    assert second.speed.prefill_tokens == 3
    assert_as_a_full_pass(model, second)


@MODELS
def test_unequal_prompts_get_the_logits_that_they_get_alone(make):
    engine = Engine(model := hf.CausalLM(make()).eval())
    requests = [start(engine, prompt, count) for prompt, count in (([3, 4, 5], 1), ([6], 3), ([7, 8, 9], 3))]
    finish(engine)
    for request in requests:
        assert_as_a_full_pass(model, request)


def test_longrope_reads_everything_again_where_its_frequencies_change():

    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Phi3Config(
        **sizes,
        vocab_size=50,
        pad_token_id=0,
        eos_token_id=0,
        initializer_range=0.3,
        original_max_position_embeddings=8,
        rope_parameters=rope | {"original_max_position_embeddings": 8},
    )
    model = hf.CausalLM(transformers.Phi3ForCausalLM(config)).eval()
    request = start(engine := Engine(model), 6, 6)
    finish(engine)
    for count, (token, got) in enumerate(zip(request.ids, request.logprobs, strict=True)):
        expected = model(torch.tensor([request.prompt + request.ids[:count]]))[0, -1].log_softmax(-1)[token]
        assert got.chosen == pytest.approx(expected.item(), abs=1e-4)
