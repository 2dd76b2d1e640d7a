"""PEFT's adapters on our decoder. The oracle is transformers with PEFT, in float32."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import sparsegate as sg
from sparsegate.models import Decoder
from tests.checkpoints.samples import IDS, SPARSE, distance, their_model, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ATTENTION = {"target_modules": ["q_proj", "v_proj", "o_proj"]}


def adapted(folder, family="mixtral", **options):
    """Save a base and a random adapter of it, and return PEFT's model."""
    their_model(family).save_pretrained(folder / "base")
    tokenizer().save(folder / "base")
    base = AutoModelForCausalLM.from_pretrained(folder / "base", experts_implementation="eager")
    config = LoraConfig(**{"r": 3, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | options)
    model = get_peft_model(base, config).eval()
    for name, weight in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, EXPERTS | ATTENTION) for family in SPARSE),
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "k_proj"]}),
        ("qwen3_5_text", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": "all-linear"}),
        ("qwen2_moe", {"target_modules": r".*\.(k_proj|shared_expert_gate)", "use_rslora": True}),
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj", "gate.weight"], "lora_alpha": 5}),
        ("granitemoe", ATTENTION | {"rank_pattern": {"v_proj": 5}, "lora_dropout": 0.1}),
    ],
)
def test_an_adapter_runs_on_our_decoder_with_pefts_logits(tmp_path, family, options):
    wanted = adapted(tmp_path, family, **options)(IDS).logits
    model = sg.load(tmp_path / "adapter")
    assert model.state_dict().keys() == sg.load(tmp_path / "base").state_dict().keys()
    assert distance(model(IDS), wanted) < 1e-5 < 0.01 < distance(sg.load(tmp_path / "base")(IDS), wanted)


@settings(max_examples=10)
@given(
    modules=st.sets(st.sampled_from(["q_proj", "k_proj", "v_proj", "o_proj", "shared_expert_gate"]), min_size=1),
    on_experts=st.booleans(),
    scaling=st.fixed_dictionaries(
        {"r": st.integers(1, 6), "lora_alpha": st.integers(1, 9), "use_rslora": st.booleans()}
    ),
)
def test_any_targets_rank_and_scale_give_pefts_logits(tmp_path_factory, modules, on_experts, scaling):
    folder, targets = (
        tmp_path_factory.mktemp("any"),
        (EXPERTS if on_experts else {}) | {"target_modules": sorted(modules)},
    )
    wanted = adapted(folder, "qwen2_moe", **targets, **scaling)(IDS).logits
    model = sg.load(folder / "adapter")
    assert isinstance(model, Decoder)
    assert distance(model(IDS), wanted) < 1e-5


def test_a_bfloat16_base_is_rounded_once_after_its_adapter_is_added(tmp_path):
    adapted(tmp_path, **EXPERTS | ATTENTION)
    AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.bfloat16).save_pretrained(tmp_path / "narrow")
    (tmp_path / "narrow/model.safetensors").replace(tmp_path / "base/model.safetensors")
    narrow, wide = (sg.load(tmp_path / "adapter", dtype).state_dict() for dtype in (None, "float32"))
    assert narrow["blocks.0.attention.qkv"].dtype == torch.bfloat16
    assert all(torch.equal(weight, wide[name].to(weight.dtype)) for name, weight in narrow.items())


def test_an_adapter_of_transformers_4_has_factors_for_each_expert(tmp_path):
    adapted(tmp_path, **ATTENTION)
    LoraConfig(
        r=2, lora_alpha=6, target_modules=["w3"], base_model_name_or_path=str(tmp_path / "base")
    ).save_pretrained(tmp_path / "adapter")
    a, b, key = torch.randn(2, 64), torch.randn(96, 2), "base_model.model.model.layers.1.block_sparse_moe.experts.3.w3"
    save_file({f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}, tmp_path / "adapter/adapter_model.safetensors")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    theirs.model.layers[1].mlp.experts.gate_up_proj.data[3, 96:] += 3 * b @ a
    assert distance(sg.load(tmp_path / "adapter")(IDS), theirs(IDS).logits) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        ATTENTION | {"use_dora": True},
        ATTENTION | {"alpha_pattern": {"v_proj": 20}},
        ATTENTION | {"modules_to_save": ["norm"]},
        ATTENTION | {"init_lora_weights": "pissa"},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]},
    ],
)
def test_what_the_decoder_cannot_honour_runs_in_transformers(tmp_path, options):
    wanted = adapted(tmp_path, **options)(IDS).logits
    model = sg.load(tmp_path / "adapter")
    assert not isinstance(model, Decoder)
    assert distance(model(IDS), wanted) < 1e-4


def test_an_adapter_stays_beside_quantised_experts(tmp_path):
    wanted = adapted(tmp_path, **EXPERTS, lora_alpha=5)(IDS).logits
    model, base = (sg.load(tmp_path / name, quantize="int8") for name in ("adapter", "base"))
    assert all(torch.equal(model.state_dict()[name], weight) for name, weight in base.state_dict().items())
    assert distance(model(IDS), wanted) < 0.2 * distance(base(IDS), wanted)


def test_an_adapter_with_a_tokenizer_of_its_own_still_stops_where_its_base_does(tmp_path):
    adapted(tmp_path, **ATTENTION)
    (tmp_path / "base/generation_config.json").write_text('{"eos_token_id": [0, 7], "top_k": 5}')
    (tmp_path / "adapter/tokenizer.json").write_text(tokenizer().backend.to_str())
    (tmp_path / "adapter/chat_template.jinja").write_text("its own")
    own = sg.load(tmp_path / "adapter").tokenizer
    assert own.render_chat([{"role": "user", "content": ""}]) == "its own"
    assert 7 in own.end_ids
    assert own.sampling["top_k"] == 5


def test_export_merges_an_adapter_and_quantize_stores_it(tmp_path):
    wanted = adapted(tmp_path, **EXPERTS)(IDS).logits
    merged = AutoModelForCausalLM.from_pretrained(sg.export(tmp_path / "adapter", tmp_path / "merged"))
    assert distance(merged(IDS).logits, wanted) < 1e-5
    stored = sg.load(sg.quantize(tmp_path / "adapter", tmp_path / "int8"))
    assert torch.equal(stored(IDS), sg.load(tmp_path / "adapter", quantize="int8")(IDS))
