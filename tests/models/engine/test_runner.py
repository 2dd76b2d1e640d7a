import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from sparsegate import functional
from sparsegate.kernels.cpu.graph import Graph
from sparsegate.layers import record_routes
from sparsegate.layers.experts import LoraExperts
from sparsegate.models import Decoder, Engine
from tests.models.builders import VOCAB, assert_as_a_full_pass, decoder, finish, start

GRANITE = {"embedding_scale": 12, "attention_scale": 0.1, "residual_scale": 0.22, "logit_divisor": 6}
FAMILIES = {
    "mixtral": ({}, {}),
    "granite": (GRANITE | {"tie_embeddings": True}, {}),
    "qwen2": (
        {"qkv_bias": True, "dense_layers": (0,)},
        {"shared_experts": 1, "shared_gate": True, "renormalize": False},
    ),
    "qwen3": ({"qk_norm": "head"}, {"routed_scale": 2.5}),
    "olmoe": ({"qk_norm": "all"}, {}),
    "deepseek-v3": ({}, {"score": "sigmoid", "selection_bias": True, "num_groups": 3, "top_groups": 2}),
    "noisy": ({}, {"router": "noisy"}),
    "sinkhorn": ({}, {"router": "sinkhorn"}),
}


@pytest.fixture
def captures(monkeypatch):
    """The graphs that were captured."""
    graphs, capture = [], Graph.__init__
    monkeypatch.setattr(Graph, "__init__", lambda *given: capture(*given) or graphs.append(given[0]))
    return graphs


def check(model, lengths=(1, 5, 70), tolerance=1e-4, reference=None):
    engine = Engine(model, max_batch_tokens=50)
    requests = [start(engine, length, 4 + i) for i, length in enumerate(lengths)]
    finish(engine)
    for request in requests:
        assert_as_a_full_pass(reference or model, request, tolerance=tolerance)
    return engine.runner


@pytest.mark.parametrize("family", FAMILIES)
def test_every_pass_of_every_family_is_captured_whole(family):
    runner = check(decoder(*FAMILIES[family], mixers=(None, 9)))
    assert runner.graph_break is None
    assert len(runner.graphs) > 1


@pytest.mark.parametrize("qk_norm", [None, "head"])
def test_an_output_gate_and_partial_rotary_positions_are_captured_whole(qk_norm):
    attention = {"output_gate": True, "rotary": {"fraction": 0.5}, "qk_norm": qk_norm, "qkv_bias": True}
    model = decoder(attention=attention)
    assert model.config.total_parameters == sum(weight.numel() for weight in model.parameters())
    assert check(model).graph_break is None


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_narrow_weights_are_captured_whole_and_keep_their_state_in_fp16(precision):
    model = decoder(*FAMILIES["qwen2"], width=256)

    def narrow(name, weight):
        if precision == "bfloat16" or weight.dim() == 1 or name.endswith(("router.weight", "shared_gate")):
            return weight.bfloat16()
        return functional.quantize(weight, precision)

    model = Decoder.of_weights(model.config, {k: narrow(k, v) for k, v in model.state_dict().items()}, None, "test")
    eager, replies = copy.deepcopy(model), []
    eager.register_forward_hook(lambda *_: None)
    for each in eager, model:
        request = start(engine := Engine(each), [1, 2, 3])
        finish(engine)
        replies.append(torch.tensor([logprobs.chosen for logprobs in request.logprobs]))
    torch.testing.assert_close(*replies, rtol=0, atol=2e-3)
    assert engine.runner.graph_break is None
    assert {spec.dtype for spec in model.state_specs()} == {torch.float16}


def test_adapters_on_the_experts_are_captured_too():
    model = decoder()
    layer = model.blocks[0].feed_forward
    layer.experts = LoraExperts(layer.experts, 2, merged=False).eval()
    torch.nn.init.normal_(layer.experts.up_b)
    assert check(model).graph_break is None


def test_one_captured_step_serves_every_length_and_later_requests(captures):
    engine = Engine(model := decoder())
    first = start(engine, [1], 530)
    finish(engine)
    second = start(engine, [2])
    finish(engine)
    assert len(captures) == 1
    assert_as_a_full_pass(model, first)
    assert_as_a_full_pass(model, second)


@pytest.mark.parametrize("moe", [{"selection_bias": True}, {"router": "hash", "top_k": 1}])
def test_a_router_without_kernels_runs_in_python_and_says_so_once(moe, caplog):
    caplog.set_level("INFO")
    assert "aten." in check(decoder(moe=moe)).graph_break
    assert caplog.text.count("run in Python") == 1


def test_a_module_of_ones_own_sees_real_numbers():
    class Keeping(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.seen = inner, []

        def forward(self, x):
            self.seen.append(self.inner(x))
            return self.seen[-1]

    model = decoder()
    model.norm = Keeping(model.norm)
    assert check(model, [3]).graph_break == "norm has code of its own"
    torch.testing.assert_close(torch.cat(model.norm.seen[:-1], 1), model.norm.seen[-1][:, 2:-1])


def test_float64_and_autocast_run_in_python():
    assert check(decoder(mixers=(None, 9)).double()).graph_break
    with torch.autocast("cpu", torch.bfloat16):
        assert check(decoder(moe={"top_k": 6}), tolerance=0.05).graph_break == "autocast is on"


def test_a_model_made_or_run_in_inference_mode_is_captured():
    with torch.inference_mode():
        engine = Engine(model := decoder(*FAMILIES["qwen3"]))
        request = start(engine, 5)
        engine.step()
    finish(engine)
    assert_as_a_full_pass(model, request)
    assert engine.runner.graph_break is None


def test_a_hook_added_between_steps_sees_every_later_step():
    engine, seen = Engine(model := decoder()), []
    start(engine, 4)
    engine.step(), engine.step()
    model.blocks[1].feed_forward.register_forward_hook(lambda *_: seen.append(1))
    finish(engine)
    assert len(seen) == 6


def test_recorded_routes_cover_every_token_of_a_batch_that_was_cached():
    model, ids = decoder(), torch.randint(VOCAB, (3, 700))
    model.generate(ids, 2)
    with record_routes(model) as routes:
        whole = model.generate(ids, 4)
    with record_routes(model) as expected, torch.no_grad():
        model(whole[:, :-1])
    torch.testing.assert_close(*([layer.expert_ids for layer in each.layers] for each in (routes, expected)))


def test_a_dispatch_mode_entered_between_steps_sees_them():
    engine = Engine(model := decoder())
    request = start(engine, 4)
    engine.step(), engine.step()
    with FlopCounterMode(display=False) as counter:
        engine.step()
    finish(engine)
    assert counter.get_total_flops()
    assert_as_a_full_pass(model, request)


def test_another_count_of_threads_gets_another_graph(monkeypatch):
    engine, threads = Engine(model := decoder()), torch.get_num_threads()
    request = start(engine, 4)
    engine.step(), engine.step()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 if threads > 1 else 2)
    finish(engine)
    assert len(engine.runner.graphs) == 2
    assert_as_a_full_pass(model, request)


def test_a_large_batch_that_thins_out_leaves_only_its_small_graphs():
    engine = Engine(decoder(mixers=(None,)))
    for count in range(1, 21):
        start(engine, 1, count)
    finish(engine)
    assert max(size for size, _ in engine.runner.graphs) == 16
