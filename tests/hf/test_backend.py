import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.activations import ACT2FN

from sparsegate.functional import Activation
from sparsegate.hf.gates import activation_of
from sparsegate.hf.introspection import find_blocks
from tests.hf.families import EXPERTS, FAMILIES, assert_near, gradients, tiny_config, tiny_model, tokens


def experts_of(family, **settings):
    return find_blocks(tiny_model(family, **settings))[-1].experts


def run_experts(experts, implementation, count=11, scale=10.0, call=None):
    """Outputs and gradients, on inputs large enough to reach every clamp."""
    experts.config._experts_implementation = implementation
    experts.zero_grad()
    generator = torch.Generator().manual_seed(1)
    width = experts.down_proj.shape[2 if experts.is_transposed else 1]
    x = (torch.randn(count, width, generator=generator) * scale).requires_grad_()
    weights, ids = torch.rand(count, len(experts.down_proj), generator=generator).topk(2)
    out = (call or experts)(x, ids, weights.requires_grad_())
    out.backward(torch.randn(out.shape, generator=generator))
    return {"out": out, "x": x.grad, "weights": weights.grad, **gradients(experts)}


def assert_matches_eager(experts, **options):
    got = run_experts(experts, "sparsegate", **options)
    options.pop("call", None)
    assert_near(got, run_experts(experts, "eager", **options))


def test_the_families_are_found():
    assert len(FAMILIES) >= 59


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_eagers_outputs_and_gradients(family):
    results = []
    for implementation in ("sparsegate", "eager"):
        model = tiny_model(family, implementation)
        out = model(tokens(), labels=tokens())
        out.loss.backward()
        results.append((out.logits, gradients(model)))
    assert_near(results[0][0], results[1][0])
    assert_near(results[0][1], results[1][1], 1e-3)
    for block in find_blocks(model):
        assert isinstance(activation_of(block.experts), Activation)
        assert_matches_eager(block.experts)


@pytest.mark.parametrize("family", ["openai_privacy_filter", "muse_spark"])
def test_layouts_that_no_causal_model_has_match_eager(family):
    config = AutoConfig.for_model(family).get_text_config()
    config.update({"hidden_size": 13, "intermediate_size": 7, "moe_intermediate_size": 7, "num_local_experts": 3})
    modeling = __import__(type(config).__module__.replace("configuration_", "modeling_"), fromlist=["*"])
    name = {"openai_privacy_filter": "OpenAIPrivacyFilterExperts", "muse_spark": "MuseSparkExperts"}[family]
    experts = getattr(modeling, name)(config)
    for each in experts.parameters():
        nn.init.normal_(each, std=0.3)
    assert_matches_eager(experts)


@pytest.mark.parametrize(
    ("name", "fused"),
    [("gelu", "gelu"), ("gelu_new", "gelu_tanh"), ("relu", "relu"), ("gelu_10", None), ("mish", None), ("prelu", None)],
)
def test_a_gate_is_fused_only_if_it_is_exactly_a_known_form(name, fused):
    experts = experts_of("mixtral")
    assert activation_of(experts) == Activation("silu")
    experts.act_fn = ACT2FN[name]
    assert getattr(activation_of(experts), "function", None) == fused
    assert_matches_eager(experts)


def test_a_changed_limit_or_a_replaced_gate_is_followed():
    experts = experts_of("gpt_oss")
    assert activation_of(experts).gate_limit == 7
    experts.limit = 3
    assert activation_of(experts).gate_limit == 3
    experts._apply_gate = lambda pre: pre[:, ::2].sin() * pre[:, 1::2]
    assert_matches_eager(experts)


def test_a_gate_with_dropout_is_fused_only_in_eval_mode_and_the_probe_draws_nothing():
    experts = experts_of("mixtral")
    experts.act_fn = nn.Sequential(nn.SiLU(), nn.Dropout(0.1))
    state = torch.get_rng_state()
    assert not isinstance(activation_of(experts.train()), Activation)
    assert isinstance(activation_of(experts.eval()), Activation)
    assert torch.equal(torch.get_rng_state(), state)


@given(count=st.integers(1, 40), width=st.sampled_from([1, 7, 13]), inner=st.sampled_from([1, 5, 17]))
def test_odd_widths_match_eager(count, width, inner):
    config = tiny_config("mixtral", hidden_size=width, intermediate_size=inner)
    experts = type(experts_of("mixtral"))(config)
    for each in experts.parameters():
        nn.init.normal_(each, std=0.3)
    assert_matches_eager(experts, count=count, scale=1.0)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "ergo"])
def test_zero_tokens_give_an_empty_output_and_zero_gradients(family):
    result = run_experts(experts_of(family), "sparsegate", count=0)
    assert result["out"].shape == (0, 32)
    assert not result["down_proj"].any()


def test_under_expert_parallelism_any_id_past_the_local_experts_adds_nothing():
    experts = experts_of("gpt_oss")
    x, weights = torch.randn(2, 32), torch.rand(2, 2)
    wanted = experts(x, torch.tensor([[0], [3]]), weights[:, :1])
    experts._is_expert_parallel = True
    assert_near(experts(x, torch.tensor([[0, EXPERTS], [3, EXPERTS + 5]]), weights), wanted)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.compiles
def test_compiled_layers_share_a_graph_unless_their_gates_differ(dynamic):
    torch.compiler.reset()
    graphs = []
    first = experts_of("gpt_oss")
    same, other = copy.deepcopy(first), copy.deepcopy(first)
    other.limit = 2.5
    compiled = torch.compile(
        lambda experts, *inputs: experts(*inputs),
        backend=lambda graph, inputs: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=dynamic,
    )
    for experts, count in [(first, 1), (same, 1), (other, 2), (first, 2)]:
        assert_matches_eager(experts, call=lambda *inputs, experts=experts: compiled(experts, *inputs))
        assert len(graphs) == count


@pytest.mark.compiles
def test_one_graph_keeps_different_gates_apart():
    torch.compiler.reset()
    first, second = experts_of("gpt_oss"), experts_of("gpt_oss")
    second.limit = 2.5

    def both(*inputs):
        return first(*inputs) + 2 * second(*inputs)

    inputs = torch.randn(5, 32) * 10, torch.randint(EXPERTS, (5, 2)), torch.rand(5, 2)
    assert_near(torch.compile(both, backend="eager", fullgraph=True)(*inputs), both(*inputs))


@pytest.mark.parametrize("family", ["llama4_text", "jetmoe", "llama"])
def test_a_model_outside_the_interface_is_refused(family):
    with torch.device("meta"):
        with pytest.raises(ValueError, match="has no experts behind transformers' experts interface"):
            AutoModelForCausalLM.from_config(tiny_config(family), experts_implementation="sparsegate")
        model = AutoModelForCausalLM.from_config(tiny_config(family))
    with pytest.raises(ValueError, match="has no experts behind"):
        model.set_experts_implementation("sparsegate")


def test_a_composite_model_is_accepted_if_one_part_has_the_interface():
    def build(family):
        vision = {"model_type": "clip_vision_model", "num_hidden_layers": 1}
        config = AutoConfig.for_model("llava", text_config=tiny_config(family), vision_config=vision)
        with torch.device("meta"):
            return AutoModelForImageTextToText.from_config(config, experts_implementation="sparsegate")

    assert find_blocks(build("mixtral"))[0].experts.config._experts_implementation == "sparsegate"
    with pytest.raises(ValueError, match="LlavaForConditionalGeneration has no experts"):
        build("llama")
