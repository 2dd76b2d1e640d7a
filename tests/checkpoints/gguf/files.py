"""Tiny GGUF files of transformers' models, laid out as llama.cpp's converter does it."""

import json
from functools import cache

import gguf
import numpy as np
import torch

from tests.checkpoints.samples import their_model, tokenizer

ARCHITECTURES = {
    "llama": "llama",
    "mixtral": "llama",
    "granitemoe": "granitemoe",
    "olmoe": "olmoe",
    "qwen2_moe": "qwen2moe",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
}
TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}{{ eos_token }}{% endfor %}"
# As in a Q4_K_M file, values are finer than queries and keys. Each further format would compile a matmul of its own.
MIXED = {"attn_v": "F16", "": "Q8_0"}

_ALL_SPARSE = {"qwen2_moe": {"decoder_sparse_step": 1}, "qwen3_moe": {"mlp_only_layers": []}}
_OPTIONS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def model_and_file(path, family="mixtral", types=None, *, options=(), keys=(), tensors=(), **splitting):
    """Write a random model, and give it with the numbers that the file holds.

    Args:
        types: the type of the matrices whose names hold each word. The first that matches counts.
        keys, tensors: to add, to replace or, with None, to leave out.
    """
    model = their_model(family, **_ALL_SPARSE.get(family, {}) | dict(options))
    writer = gguf.GGUFWriter(path, architecture := ARCHITECTURES[family], **splitting)
    stated = {"num_experts": getattr(model.config, "num_local_experts", None)} | model.config.to_dict()
    metadata = {f"{architecture}.{key}": stated.get(option) for key, option in _OPTIONS.items()}
    metadata[f"{architecture}.rope.freq_base"] = float(stated["rope_parameters"]["rope_theta"])
    for key, value in (metadata | vocabulary() | dict(keys)).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, weight in (dict(_tensors(model)) | dict(tensors)).items():
        if weight is not None:
            is_matrix = weight.ndim > 1 and "gate_inp" not in name
            kind = next((kind for word, kind in (types or {}).items() if is_matrix and word in name), "F32")
            data = _rounded(weight, kind := gguf.GGMLQuantizationType[kind])
            if architecture in ("llama", "granitemoe") and name.split(".")[-2] in ("attn_q", "attn_k"):
                heads = stated["num_attention_heads" if "attn_q" in name else "num_key_value_heads"]
                data = data.reshape(heads, 2, -1, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


@cache
def vocabulary():
    stored = json.loads(tokenizer().backend.to_str())["model"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(stored["vocab"], key=stored["vocab"].get),
        "tokenizer.ggml.token_type": [3] + [1] * (len(stored["vocab"]) - 1),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in stored["merges"]],
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": TEMPLATE,
    }


def _tensors(model):
    """Views of the model's weights, under the names that the gguf package has for them."""
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2MOE, 2), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    for name, weight in model.named_parameters():
        name, weight = name.replace("block_sparse_moe", "mlp").replace(".router.", ".gate."), weight.detach()
        if name.endswith("gate_up_proj"):
            gate, up = weight.chunk(2, 1)
            parts = {name.replace("gate_up", "gate") + ".weight": gate, name.replace("gate_up", "up") + ".weight": up}
        else:
            parts = {name + ".weight" * name.endswith("down_proj"): weight}
        for part, view in parts.items():
            yield next(filter(None, (names.get_name(part, (".weight", ".bias")) for names in known))), view


def _rounded(weight, kind):
    """A weight's blocks. The weight becomes what they stand for."""
    try:
        data = gguf.quantize(weight.contiguous().numpy(), kind)
    except NotImplementedError:  # these bytes keep every scale finite
        shape = gguf.quant_shape_to_byte_shape(weight.shape, kind)
        data = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8) & 0x9F
    weight.copy_(torch.tensor(gguf.dequantize(data, kind)))
    return data
