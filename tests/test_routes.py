import pytest
import torch
from torch.utils.checkpoint import checkpoint

from sparsegate import hf
from sparsegate.layers import MoE, MoEConfig, Routes, record_routes, replay_routes
from sparsegate.models import Decoder, DecoderConfig
from sparsegate.routes import routed_layers, watch_routes
from tests.hf.families import EXPERTS, VOCAB, tiny_dense, tiny_model, tokens


def decoder(preset="deepseek-v3"):
    moe = preset and MoEConfig.preset(preset, d_model=24, d_expert=10, num_experts=16)
    sizes = {"max_length": 32, "d_model": 24, "num_layers": 3, "num_heads": 4, "d_ff": 20}
    return Decoder(DecoderConfig(**sizes, vocab_size=VOCAB, moe=moe, dense_layers=(1,))).eval()


def watched(model):
    calls = []
    with torch.no_grad(), watch_routes(model, lambda *call: calls.append(call)) as layers:
        model(tokens())
    model(tokens())  # no longer watched
    return layers, calls


def test_our_decoder_shows_its_routed_experts_alone_and_numbers_them_by_block():
    model = decoder()
    layers, calls = watched(model)
    with record_routes(model) as routes:
        model(tokens())
    assert [(layer.depth, layer.num_experts) for layer in layers] == [(0, 16), (2, 16)]
    assert [(index, x.shape, weights.shape) for index, x, _, weights in calls] == [
        (index, (18, 24), (18, 8)) for index in (0, 1)
    ]
    assert [call[2].tolist() for call in calls] == [track.expert_ids.flatten(0, 1).tolist() for track in routes.layers]


@pytest.mark.parametrize("lora", [None, 2])
def test_a_transformers_model_is_watched_with_or_without_adapters(lora):
    model = hf.CausalLM(tiny_model("deepseek_v3"))
    model.prepare(lora)
    layers, calls = watched(model.eval())
    assert [(layer.depth, layer.num_experts) for layer in layers] == [(1, EXPERTS), (2, EXPERTS), (3, EXPERTS)]
    assert [call[0] for call in calls] == [0, 1, 2]


def test_a_model_of_ones_own_is_watched():
    model, seen = torch.nn.Sequential(torch.nn.Linear(4, 16), MoE(16, 8, 4, 2)).eval(), []
    with watch_routes(model, lambda index, x, ids, weights: seen.append((index, ids.shape))) as layers:
        model(torch.randn(2, 8, 4))
    assert seen == [(0, (16, 2))]
    assert layers[0].depth == 1


def test_our_layer_in_a_transformers_model_is_watched_and_recorded_beside_its_own():
    model = tiny_model()
    model.model.layers[0].mlp = MoE(model.config.hidden_size, 8, 3, 2).eval()
    with hf.record_routes(model) as routes:
        model(tokens())
    layers, calls = watched(model)
    assert [(layer.depth, layer.num_experts) for layer in layers[:2]] == [(0, 3), (1, EXPERTS)]
    assert [call[2].tolist() for call in calls] == [track.expert_ids.flatten(0, 1).tolist() for track in routes.layers]


def test_a_skipped_choice_is_no_expert():
    _, calls = watched(hf.CausalLM(tiny_model("longcat_flash")))
    _, _, expert_ids, weights = calls[0]
    assert (weights == 0).any()
    assert torch.equal(expert_ids == EXPERTS, weights == 0)


@pytest.mark.parametrize("build", [decoder, lambda: tiny_model(num_hidden_layers=2)])
def test_the_callback_may_run_the_experts(build):
    model, outputs = build(), []
    with watch_routes(model, lambda index, *routes: outputs.append(layers[index].experts(*routes))) as layers:
        model(tokens())
    assert len(outputs) == 2


def test_observers_see_a_checkpointed_pass_once_and_its_replayed_routes():
    moe, x, seen = MoE(8, 4, 4, 1, balance_loss=0, z_loss=0), torch.randn(1, 5, 8, requires_grad=True), []
    with (
        replay_routes(moe, Routes.from_ids([torch.full((1, 5, 1), 3)])),
        watch_routes(moe, lambda index, x, ids, weights: seen.append(ids.flatten().tolist())),
        record_routes(moe) as routes,
    ):
        checkpoint(moe, x, use_reentrant=True).sum().backward()
    assert seen == [[3] * 5] == routes.layers[0].expert_ids[..., 0].tolist()
    assert not moe.tape.running


def test_a_transformers_model_is_watched_under_a_mask_that_hides_its_padding():
    model, seen = tiny_model(), []
    with watch_routes(model, lambda index, x, *_: seen.append(len(x))):
        model.generate(tokens(), max_new_tokens=2, min_new_tokens=2, cache_implementation="static")
    assert set(seen) == {18, 2}


def test_dense_models_are_refused():
    for model in (decoder(None), torch.nn.Linear(2, 2), hf.CausalLM(tiny_dense())):
        with pytest.raises(ValueError, match="is dense"):
            routed_layers(model)
