"""Tiny checkpoints that transformers wrote, and tiny models of ours."""

import json
from functools import cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from sparsegate.layers import MoEConfig
from sparsegate.models import Decoder, DecoderConfig, Tokenizer

IDS = torch.randint(260, (2, 9), generator=torch.Generator().manual_seed(0))

_SIZES = {"vocab_size": 260, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
_QWEN = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SCALES = {"embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 2.5}
# As in the published models: a quarter of each head turns, and a key head serves several value heads.
_HYBRID = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
HYBRIDS = {
    "qwen3_next": {**_HYBRID, **_QWEN, "shared_expert_intermediate_size": 64, "mlp_only_layers": [1]},
    "qwen3_5_text": {**_HYBRID, "tie_word_embeddings": True, "linear_conv_kernel_dim": 3},
    "qwen3_5_moe_text": {**_HYBRID, **_QWEN, "shared_expert_intermediate_size": 64},
}
FAMILIES = {
    "llama": {"head_dim": 8, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "mixtral": {"num_local_experts": 5, "head_dim": 24},
    "granitemoe": {"num_local_experts": 5, "tie_word_embeddings": True, **_SCALES},
    "olmoe": {"num_experts": 5, "num_experts_per_tok": 3, "eos_token_id": 0},
    "qwen2_moe": {**_QWEN, "shared_expert_intermediate_size": 160, "decoder_sparse_step": 2},
    "qwen3_moe": {**_QWEN, "head_dim": 24, "norm_topk_prob": True, "mlp_only_layers": [1], "rope_theta": 500.0},
    "qwen3": {"head_dim": 24},
    **HYBRIDS,
}
SPARSE = [family for family, options in FAMILIES.items() if options.keys() & {"num_experts", "num_local_experts"}]


def randomized(model):
    """Norms and biases too, which start at values that would hide a mix-up."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_offset = name.endswith("norm.weight") and not weight.any()  # a norm that multiplies by 1 + w
            weight.normal_(mean=weight.ndim == 1 and not is_offset, std=0.15)
            if name.lower().endswith("a_log"):  # from a head that remembers a whole prompt to one that forgets at once
                weight += torch.linspace(-8, 1, len(weight))
    return model.eval()


def their_model(family, **options):
    config = AutoConfig.for_model(family, **_SIZES | _HEADS | FAMILIES[family] | options)
    return randomized(AutoModelForCausalLM.from_config(config, experts_implementation="eager"))


def multimodal(family):
    """The class that a family is published as, with a vision tower beside its text model."""
    text = their_model(f"{family}_text").config
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 16}
    parts = {"text_config": text.to_dict(), "vision_config": vision | {"out_hidden_size": 64, "patch_size": 2}}
    config = AutoConfig.for_model(family, **parts, tie_word_embeddings=text.tie_word_embeddings)
    return randomized(AutoModelForImageTextToText.from_config(config, experts_implementation="eager"))


@cache
def tokenizer():
    return Tokenizer.train(["the cat sat on the mat"], 260)


def our_model(preset="mixtral", moe=(), **settings):
    sizes = {"d_model": 64, "d_expert": 32, "num_experts": 16}
    block = preset and MoEConfig.preset(preset, **sizes | dict(moe))
    shape = {"vocab_size": 260, "max_length": 32, "d_model": 64, "num_layers": 2, "num_heads": 4, "d_ff": 96}
    return randomized(Decoder(DecoderConfig(**shape | {"num_kv_heads": 2, "moe": block} | settings), tokenizer()))


def edit_config(folder, without=(), **options):
    stated = json.loads((folder / "config.json").read_text()) | options
    (folder / "config.json").write_text(json.dumps({key: stated[key] for key in stated if key not in without}))


def distance(got, wanted):
    return float((got - wanted).detach().norm() / wanted.detach().norm())
