"""Qwen3-Next and Qwen3.5 (published as Qwen3.6 too): gated delta nets in most layers, and attention in the rest."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from sparsegate.checkpoints.families.base import Family, Options, Weights, layer_types, require
from sparsegate.checkpoints.families.multimodal import Multimodal
from sparsegate.checkpoints.families.qwen import GatedSharedExpert, SomeLayersDense
from sparsegate.models import DecoderConfig, DeltaNetConfig
from sparsegate.models.tensors import LazyTensor


class _Hybrid(Family):
    unused: ClassVar = ("mtp.", "model.visual.")
    options: ClassVar = {
        "delta_net.num_heads": "linear_num_value_heads",
        "delta_net.num_key_heads": "linear_num_key_heads",
        "delta_net.key_dim": "linear_key_head_dim",
        "delta_net.value_dim": "linear_value_head_dim",
        "delta_net.conv_taps": "linear_conv_kernel_dim",
    }
    implied: ClassVar = {"delta_net.kind": "delta_net", "attention.qk_norm": "head", "attention.output_gate": True}
    defaults: ClassVar = {"head_dim": 256, "full_attention_interval": 4, "partial_rotary_factor": 0.25}
    only: ClassVar = {"attention_bias": False}
    weights: ClassVar = {
        "delta_net_norm.weight": ["input_layernorm.weight"],
        "delta_net.qkv": ["linear_attn.in_proj_{qkv,z}.weight"],
        "delta_net.beta_dt": ["linear_attn.in_proj_{b,a}.weight"],
        "delta_net.conv": ["linear_attn.conv1d.weight"],
        "delta_net.a_log": ["linear_attn.A_log"],
        "delta_net.dt_bias": ["linear_attn.dt_bias"],
        "delta_net.norm.weight": ["linear_attn.norm.weight"],
        "delta_net.out": ["linear_attn.out_proj.weight"],
    }

    def mixer(self, options: Options, layer: int) -> dict[str, Any]:
        kinds = options.get("layer_types")
        if kinds[layer] == "linear_attention" if kinds else (layer + 1) % options["full_attention_interval"]:
            require("hidden_act", options["hidden_act"], "silu")  # which follows the convolution too
            return self.settings("delta_net.", options)
        return super().mixer(options, layer)

    def write_config(self, config: DecoderConfig) -> dict[str, Any]:
        return super().write_config(config) | {"layer_types": layer_types(config)}

    def parts(
        self, name: str, shape: Sequence[int], config: DecoderConfig, layout: int = 0
    ) -> Iterator[tuple[str, tuple[int, ...]]]:
        for part, part_shape in super().parts(name, shape, config, layout):
            yield part, (shape[1], 1, shape[0]) if name.endswith(".conv") else part_shape

    def import_weights(self, weights: Weights, config: DecoderConfig) -> Weights:
        return self._converted(super().import_weights(weights, config), config, lambda order: order, 1)

    def export_weights(self, weights: Weights, config: DecoderConfig) -> Weights:
        return self._converted(super().export_weights(weights, config), config, Tensor.argsort, -1)

    def delta_net_orders(self, mixer: DeltaNetConfig) -> dict[str, Tensor]:
        """As `_orders`, by the names within the mixer."""
        return {"conv": torch.arange(mixer.conv_channels * mixer.conv_taps).view(-1, mixer.conv_taps).T.flatten()}

    def _orders(self, config: DecoderConfig) -> Iterator[tuple[str, Tensor]]:
        """For a weight that is stored in another order, the place there of each of our rows, or of our numbers."""
        for index, layer in enumerate(config.layers):
            if isinstance(mixer := layer.mixer, DeltaNetConfig):
                for name, order in self.delta_net_orders(mixer).items():
                    yield f"blocks.{index}.delta_net.{name}", order
            else:  # each head's gate follows its query
                queries, gates = _ungrouped(mixer.num_heads, mixer.head_dim, mixer.head_dim).chunk(2)
                keys_and_values = torch.arange(2 * len(queries), mixer.qkv_heads * mixer.head_dim)
                yield f"blocks.{index}.attention.qkv", torch.cat([queries, keys_and_values, gates])

    def _converted(
        self, weights: Weights, config: DecoderConfig, arrange: Callable[[Tensor], Tensor], shift: int
    ) -> Weights:
        """Every norm but the one within a delta net is stored less 1. The sum would lose most of its bits in bf16."""

        def shifted(weight: LazyTensor) -> LazyTensor:
            dtype = torch.promote_types(weight.spec.dtype, torch.float32)
            return weight.convert(weight.spec._replace(dtype=dtype), lambda piece: piece.to(dtype) + shift)

        norms = [name for name in weights if name.endswith("norm.weight") and ".delta_net." not in name]
        weights = weights | {name: shifted(weights[name]) for name in norms}
        for name, order in self._orders(config):
            shape = weights[name].spec.shape
            rows = weights[name].view((len(order), torch.Size(shape).numel() // len(order)))
            weights[name] = rows.select(0, arrange(order)).view(shape)
        return weights


def _ungrouped(groups: int, *sizes: int) -> Tensor:
    """Of groups of rows that each have runs of these sizes, every first run, then every second, and so on."""
    runs = torch.arange(groups * sum(sizes)).view(groups, -1).split(sizes, 1)
    return torch.cat([run.flatten() for run in runs])


class Qwen3Next(SomeLayersDense, GatedSharedExpert, _Hybrid):
    """Its delta net's projections are stored a key head at a time."""

    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    defaults: ClassVar = {"norm_topk_prob": True}
    weights: ClassVar = {
        "delta_net.qkv": ["linear_attn.in_proj_qkvz.weight"],
        "delta_net.beta_dt": ["linear_attn.in_proj_ba.weight"],
    }

    def delta_net_orders(self, mixer: DeltaNetConfig) -> dict[str, Tensor]:
        groups, heads = mixer.num_key_heads, mixer.num_heads // mixer.num_key_heads
        qkv = _ungrouped(groups, *[mixer.key_dim] * 2, *[heads * mixer.value_dim] * 2)
        return super().delta_net_orders(mixer) | {"qkv": qkv, "beta_dt": _ungrouped(groups, heads, heads)}


class Qwen35Text(_Hybrid):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"


class Qwen35MoeText(GatedSharedExpert, _Hybrid):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    options: ClassVar = {"moe.d_expert": "moe_intermediate_size"}
    implied: ClassVar = {"moe.renormalize": True}
    # The experts are published stacked, as they are held. transformers saves them one by one.
    weights: ClassVar = {
        name: [layouts[-1], *layouts] for name, layouts in GatedSharedExpert.weights.items() if ".experts." in name
    }


class Qwen35(Multimodal, Qwen35Text):
    model_type = "qwen3_5"
    architecture = "Qwen3_5ForConditionalGeneration"
    text = Qwen35Text()


class Qwen35Moe(Multimodal, Qwen35MoeText):
    model_type = "qwen3_5_moe"
    architecture = "Qwen3_5MoeForConditionalGeneration"
    text = Qwen35MoeText()
