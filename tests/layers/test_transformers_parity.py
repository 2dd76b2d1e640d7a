"""With the same weights, the presets give the outputs and gradients of transformers' own blocks."""

import pytest
import torch
from torch.testing import assert_close

from tests.layers.builders import WIDTH, balanced, batch, small

transformers = pytest.importorskip("transformers")

from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE  # noqa: E402
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock  # noqa: E402
from transformers.models.olmoe.modeling_olmoe import OlmoeSparseMoeBlock  # noqa: E402
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeSparseMoeBlock  # noqa: E402
from transformers.models.switch_transformers.modeling_switch_transformers import (  # noqa: E402
    SwitchTransformersSparseMLP,
)

NO_LOSSES = {"balance_loss": 0.0, "z_loss": 0.0}
COMMON = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_key_value_heads": 2, "experts_implementation": "eager"}


def routed(ours):
    return {
        "gate.weight": ours["router.weight"],
        "experts.gate_up_proj": ours["experts.up"],
        "experts.down_proj": ours["experts.down"],
    }


def shared(ours, prefix):
    parts = (*ours["shared.up"][0].chunk(2), ours["shared.down"][0])
    return {f"{prefix}.{name}_proj.weight": part for name, part in zip(("gate", "up", "down"), parts, strict=True)}


def assert_parity(moe, block, rename):
    """Run the block on the layer's own tensors, renamed, so that both give gradients to the same leaves."""
    x, _ = batch()
    direction, leaves = torch.randn_like(x), [x, *moe.parameters()]
    theirs = torch.func.functional_call(block, rename(moe.state_dict(keep_vars=True)), x, strict=True)
    ours = moe(x)
    assert_close(ours, theirs)
    assert_close(
        torch.autograd.grad(balanced(moe)[0].attach((ours * direction).sum()), leaves),
        torch.autograd.grad((theirs * direction).sum(), leaves),
        rtol=1e-4,
        atol=2e-5,
    )


def test_mixtral():
    config = transformers.MixtralConfig(**COMMON, intermediate_size=5, num_local_experts=16)
    assert_parity(small("mixtral", **NO_LOSSES), MixtralSparseMoeBlock(config), routed)


def test_olmoe():
    config = transformers.OlmoeConfig(**COMMON, intermediate_size=5, num_experts=16)
    assert_parity(small("olmoe", **NO_LOSSES), OlmoeSparseMoeBlock(config), routed)


def test_qwen2_moe():
    config = transformers.Qwen2MoeConfig(
        **COMMON, moe_intermediate_size=5, shared_expert_intermediate_size=7, num_experts=16, num_experts_per_tok=4
    )
    assert_parity(
        small("olmoe", **NO_LOSSES, top_k=4, shared_experts=1, d_shared=7, shared_gate=True),
        Qwen2MoeSparseMoeBlock(config),
        lambda ours: routed(ours) | shared(ours, "shared_expert") | {"shared_expert_gate.weight": ours["shared_gate"]},
    )


@pytest.mark.parametrize("offset", [0.0, -3.0], ids=["positive scores", "negative scores"])
def test_deepseek_v3(offset):
    config = transformers.DeepseekV3Config(**COMMON, moe_intermediate_size=5, n_routed_experts=32, n_shared_experts=2)
    moe = small("deepseek-v3", **NO_LOSSES, num_experts=32, shared_experts=2)
    moe.router.bias += offset
    assert_parity(
        moe,
        DeepseekV3MoE(config),
        lambda ours: (
            routed(ours) | shared(ours, "shared_experts") | {"gate.e_score_correction_bias": ours["router.bias"]}
        ),
    )


def test_switch_with_its_drops():
    config = transformers.SwitchTransformersConfig(
        d_model=WIDTH, d_ff=5, num_experts=5, expert_capacity=5, router_jitter_noise=0.0, dropout_rate=0.0
    )
    # transformers counts capacity per sequence: 1.25 * 20 tokens / 5 experts.
    moe = small("switch", **NO_LOSSES, num_experts=5, jitter=0.0, capacity_group=20)
    assert moe.route(batch()[0]).dropped > 0

    def rename(ours):
        return {"router.classifier.weight": ours["router.weight"]} | {
            f"experts.expert_{e}.{theirs}.weight": ours[f"experts.{name}"][e]
            for e in range(5)
            for name, theirs in (("up", "wi"), ("down", "wo"))
        }

    assert_parity(moe, SwitchTransformersSparseMLP(config), rename)
