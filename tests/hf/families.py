"""Tiny random models of transformers' MoE families, built from each family's default config."""

import copy
from functools import cache
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import sparsegate.hf  # noqa: F401

VOCAB, EXPERTS, TOP_K, LAYERS = 96, 8, 2, 4


def _uses_the_interface(family):
    folder = Path(transformers.__file__).parent / "models" / model_type_to_module_name(family)
    return any("@use_experts_implementation" in file.read_text("utf-8") for file in folder.glob("modeling_*.py"))


# A multimodal family is represented by its text model.
FAMILIES = [
    family
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if f"{family}_text" not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and _uses_the_interface(family)
]

_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    EXPERTS: "num_experts num_local_experts n_routed_experts moe_num_experts",
    TOP_K: "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts",
    LAYERS: "num_hidden_layers",
}
_OTHER_SIZES = {
    32: "hidden_size ple_embed_dim",
    24: "intermediate_size ffn_hidden_size dense_intermediate_size first_dense_intermediate_size "
    "mlp_only_intermediate_size",
    12: "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size "
    "shared_experts_intermediate_size moe_shared_expert_intermediate_size",
    16: "head_dim swa_head_dim global_head_dim q_lora_rank kv_lora_rank o_lora_rank index_head_dim v_head_dim "
    "linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim router_hidden_size "
    "rel_extent block_size chunk_size mamba_chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hc_lowrank hidden_size_per_layer_input mamba_d_state "
    "ssm_state_size mamba_dt_rank",
    4: "mamba_n_heads mamba_num_heads",
    2: "num_attention_heads num_key_value_heads swa_num_attention_heads swa_num_key_value_heads index_n_heads "
    "index_num_heads linear_num_heads linear_num_key_heads linear_num_value_heads n_group num_expert_group o_groups "
    "hc_sinkhorn_iters",
    1: "topk_group n_groups n_shared_experts first_k_dense_replace num_dense_layers",
    0: "pad_token_id",
    None: "bos_token_id eos_token_id",
}
_SMALL = {name: size for sizes in (_SIZES, _OTHER_SIZES) for size, names in sizes.items() for name in names.split()}

_LINEAR_THEN_FULL = ["linear_attention", "full_attention"] * 2
_PARTICULAR = {
    "axk1": {"head_dim": 8},
    "bailing_hybrid": {"layer_types": _LINEAR_THEN_FULL, "expert_swiglu_limit_list": [0, 4, 0, 7], "head_dim": 8},
    "deepseek_v3": {"head_dim": 8},
    "dots3_note_text": {"use_sliding_window": False},
    "gemma4_text": {"enable_moe_block": True, "moe_intermediate_size": 12},
    "granitemoehybrid": {"layer_types": _LINEAR_THEN_FULL},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": _LINEAR_THEN_FULL},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2, "zero_expert_num": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(family, **settings):
    default = AutoConfig.for_model(family).to_dict()
    small = {name: size for name, size in _SMALL.items() if name in default}
    return AutoConfig.for_model(family, **{**small, **_PARTICULAR.get(family, {}), **settings})


@cache
def _build(family, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **settings), experts_implementation="sparsegate")
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith(("e_score_correction_bias", "expert_bias")):
                tensor.normal_(std=0.1)
            elif name.endswith(("_proj", "_proj_bias", ".gate.weight", ".router.weight")):
                tensor.normal_(std=0.2)
            elif name.endswith("tid2eid"):
                tensor.copy_(torch.rand(VOCAB, EXPERTS).topk(TOP_K).indices)
    return model.eval()


def tiny_model(family="mixtral", implementation="sparsegate", **settings):
    """A fresh copy of the family's model, with the same weights every time."""
    with torch.random.fork_rng():
        model = copy.deepcopy(_build(family, **settings))
    model.set_experts_implementation(implementation)
    return model


def tiny_dense(family="llama", **settings):
    """A model outside the experts interface."""
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config(family, **settings)).eval()


_VISION = {
    "qwen3_5_moe": {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16},
    "gemma4": {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8, "position_embedding_size": 16},
}


def tiny_multimodal(family):
    """The class that the family is published as, with a vision tower beside its language model."""
    torch.manual_seed(0)
    vision = {"hidden_size": 16, "intermediate_size": 16, **_VISION[family]}
    config = AutoConfig.for_model(family, text_config=tiny_config(f"{family}_text").to_dict(), vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def tokens(batch=2, length=9, seed=0):
    return torch.randint(1, VOCAB, (batch, length), generator=torch.Generator().manual_seed(seed))


def padding(length=9, real=5):
    """A mask for two sequences, of which the second is padded on the right."""
    return (torch.arange(length) < torch.tensor([[length], [real]])).long()


def trainer(model, folder, batch, **arguments):
    """A quiet Trainer that takes one SGD step on the rows of `batch`."""
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    defaults = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "save_strategy": "no"}
    settings = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **{**defaults, **arguments})
    return transformers.Trainer(model, settings, train_dataset=rows)


def changes(model, before):
    return {name: each - before[name] for name, each in model.state_dict().items() if each.is_floating_point()}


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_near(got, wanted, tolerance=1e-4):
    """Each tensor is within `tolerance` of the wanted one, relative to its largest value."""
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys()
        assert wanted
    else:
        got, wanted = {"": got}, {"": wanted}
    # A gradient that is zero in theory holds only rounding noise, which is measured against the others.
    floor = 1e-4 * max(each.detach().abs().max() for each in wanted.values())
    for name, each in wanted.items():
        assert got[name].dtype == each.dtype, name
        assert (got[name] - each).abs().max() <= tolerance * max(each.detach().abs().max(), floor), name
