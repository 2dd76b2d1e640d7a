"""How a family's config.json and weights map to our decoder's, both ways.

A "setting" is ours, and an "option" is a key of transformers' config.json.
"""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from sparsegate.checkpoints.families.rotary import context_length, read_rotary, write_rotary
from sparsegate.layers.validation import validate
from sparsegate.models import AttentionConfig, DecoderConfig, DeltaNetConfig, RotaryConfig
from sparsegate.models.tensors import LazyTensor

Options = Mapping[str, Any]
Weights = dict[str, LazyTensor]

_TABLES = ("options", "implied", "defaults", "only", "weights")
_EXPERT_COUNTS = ("num_experts", "num_local_experts")  # transformers saves either
_MAY_BE_NULL = ("head_dim", "num_key_value_heads", "sliding_window")
_ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu"}


class UnsupportedError(ValueError):
    """Our decoder cannot hold this model exactly. transformers may."""


class Family:
    """What the families share. A subclass's tables add to its parents', and it overrides a method for all else.

    Attributes:
        options: the option that states each setting. One of a layer begins with its mixer's kind, "dense." or "moe.".
        implied: settings that the family's code fixes.
        defaults: transformers' values for options that a file may leave out.
        only: options that change the logits, unless they have this value or `options` has them. Any option in none of
            these tables is passed over, as transformers passes it over.
        weights: for each weight of ours, the ways to store it: first as published, and last as transformers holds it in
            memory. Tensors are laid end to end by rows, in the order of `{a,b}`, and `{e}` runs over the experts.
        unused: how the names begin of tensors that the text model has no use for, such as those of a vision tower.
    """

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    layer_prefix: ClassVar = "model.layers.{layer}."
    unused: ClassVar[tuple[str, ...]] = ()

    options: ClassVar[dict[str, str]] = {
        "vocab_size": "vocab_size",
        "d_model": "hidden_size",
        "norm_eps": "rms_norm_eps",
        "tie_embeddings": "tie_word_embeddings",
        "attention.num_heads": "num_attention_heads",
        "attention.num_kv_heads": "num_key_value_heads",
        "attention.head_dim": "head_dim",
        "dense.d_ff": "intermediate_size",
    }
    implied: ClassVar[dict[str, Any]] = {}
    defaults: ClassVar[dict[str, Any]] = {
        "head_dim": None,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": False,
    }
    # The code that all of transformers' families share acts on these.
    only: ClassVar[dict[str, Any]] = {
        "is_causal": True,
        **dict.fromkeys(("sliding_window", "attention_chunk_size", "num_kv_shared_layers", "kv_sharing_modes")),
        **dict.fromkeys(("quantization_config", "per_layer_config", "text_config", "transformers_weights")),
        **dict.fromkeys(_EXPERT_COUNTS),
    }
    weights: ClassVar[dict[str, list[str]]] = {
        "embedding": ["model.embed_tokens.weight"],
        "head": ["lm_head.weight"],
        "norm.weight": ["model.norm.weight"],
        # The rest are within a layer.
        "attention_norm.weight": ["input_layernorm.weight"],
        "attention.qkv": ["self_attn.{q,k,v}_proj.weight"],
        "attention.qkv_bias": ["self_attn.{q,k,v}_proj.bias"],
        "attention.query_norm.weight": ["self_attn.q_norm.weight"],
        "attention.key_norm.weight": ["self_attn.k_norm.weight"],
        "attention.out": ["self_attn.o_proj.weight"],
        "feed_forward_norm.weight": ["post_attention_layernorm.weight"],
        "feed_forward.up": ["mlp.{gate,up}_proj.weight"],
        "feed_forward.down": ["mlp.down_proj.weight"],
    }

    _own_tables: ClassVar[dict[str, dict[str, Any]]]

    def __init_subclass__(cls) -> None:
        cls._own_tables = {table: vars(cls).get(table, {}) for table in _TABLES}
        for table in _TABLES:
            stated = (vars(each).get("_own_tables", vars(each)).get(table, {}) for each in cls.__mro__)
            setattr(cls, table, dict(ChainMap(*stated)))

    def read_config(self, config: Options) -> DecoderConfig:
        """Translate a config.json. Every option that changes its logits is honoured or refused."""
        options = {**self.defaults, **config}
        for name, wanted in {**self.only, "architectures": [self.architecture]}.items():
            if name not in self.options.values() and options.get(name) is not None:
                require(name, options[name], wanted)
        try:
            layers = [
                {"mixer": self.mixer(options, layer), "feed_forward": self.feed_forward(options, layer)}
                for layer in range(options["num_hidden_layers"])
            ]
            settings = self.settings("", options) | {"max_length": context_length(options), "layers": layers}
            result = validate(DecoderConfig, settings)
        except UnsupportedError:
            raise
        except KeyError as error:
            raise UnsupportedError(f"it does not state {error.args[0]}") from None
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            raise UnsupportedError(f"the decoder refuses its settings ({str(error).rstrip('.')})") from None
        # transformers' cache follows these even where the family's attention does not.
        require("layer_types", options.get("layer_types") or layer_types(result), layer_types(result))
        return result

    def mixer(self, options: Options, layer: int) -> dict[str, Any]:
        """The settings of one layer's token mixer."""
        settings = self.settings("attention.", options) | {"rotary": read_rotary(options, partial=self._turns_a_part)}
        settings["num_kv_heads"] = settings["num_kv_heads"] or settings["num_heads"]
        settings["head_dim"] = settings["head_dim"] or options["hidden_size"] // settings["num_heads"]
        return settings

    def feed_forward(self, options: Options, layer: int) -> dict[str, Any]:
        """The settings of one layer's feed-forward block."""
        require("hidden_act", options["hidden_act"], "silu")
        return self.settings("dense.", options)

    def settings(self, prefix: str, options: Options) -> dict[str, Any]:
        """What the tables give for one part of a layer or, with no prefix, for the whole model."""
        found = {}
        for setting in (*self.options, *self.implied):
            if setting.startswith(prefix) and "." not in (key := setting.removeprefix(prefix)):
                found[key] = self.implied[setting] if setting in self.implied else options[self.options[setting]]
                # Our settings take None as "work it out", which is not what transformers makes of it.
                if found[key] is None and self.options[setting] not in _MAY_BE_NULL:
                    raise UnsupportedError(f"it has {self.options[setting]}=None")
        return found

    def write_config(self, config: DecoderConfig) -> dict[str, Any]:
        """State as much of `config` as the family can. Reading it back tells how much that is."""
        settings, rotary = settings_of(config), config.attention.rotary if config.attention else RotaryConfig()
        return {
            "architectures": [self.architecture],
            "model_type": self.model_type,
            "num_hidden_layers": config.num_layers,
            "hidden_act": "silu",
            **{
                option: next((value for value in settings[setting] if value is not None), None)
                for setting, option in self.options.items()
                if setting in settings
            },
            **write_rotary(rotary, config.max_length, partial=self._turns_a_part),
        }

    def revise_config(self, base: Options, config: DecoderConfig) -> dict[str, Any]:
        """A config.json with all its keys, and new values only where `config` differs from it."""
        before, after = self.write_config(self.read_config(base)), self.write_config(config)
        return {**base, **{name: value for name, value in after.items() if value != before.get(name)}}

    def import_weights(self, weights: Weights, config: DecoderConfig) -> Weights:
        """Turn the family's numbers into ours, where they differ by more than their names. Both have our names."""
        return weights

    def export_weights(self, weights: Weights, config: DecoderConfig) -> Weights:
        """The inverse of `import_weights`."""
        return weights

    def renamed(self, name: str) -> str:
        """A tensor's name as `layouts` has it. A text model is stored with or without a multimodal model's prefix."""
        root = self.layer_prefix.removesuffix("layers.{layer}.")
        return re.sub(r"^model\.(language_model\.)?(?=(layers|embed_tokens|norm)\.)", root, name)

    def layouts(self, name: str) -> list[list[str]]:
        """For each way to store our weight `name`, the names of its tensors, with `{e}` left in."""
        in_layer = re.fullmatch(r"blocks\.(\d+)\.(.+)", name)
        prefix, key = (self.layer_prefix.format(layer=in_layer[1]), in_layer[2]) if in_layer else ("", name)
        return [_expand(prefix + pattern) for pattern in self.weights[key]]

    def parts(
        self, name: str, shape: Sequence[int], config: DecoderConfig, layout: int = 0
    ) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The names and shapes of the tensors that make up our weight `name`, in order."""
        names = self.layouts(name)[layout]
        # We hold a dense block or a shared expert as a stack of one.
        is_unstacked = len(shape) == 3 and ("{e}" in names[0] or ".experts." not in name)
        count, rows, *rest = shape if is_unstacked else (1, *shape)
        shares = [1] * len(names)
        if ".qkv" in name and len(names) > 1:
            shares = _shares_of_qkv(config.layers[int(name.split(".")[1])].mixer)
        for expert in range(count):
            for part, share in zip(names, shares, strict=True):
                yield part.format(e=expert), (rows * share // sum(shares), *rest)

    @property
    def _turns_a_part(self) -> bool:
        """Whether its attention can give rotary positions to a part of each head. Others' code fails or ignores it."""
        return "partial_rotary_factor" in self.defaults


class SparseFamily(Family):
    """A family with softmax top-k routing over gated experts."""

    options: ClassVar = {
        "moe.d_model": "hidden_size",
        "moe.d_expert": "intermediate_size",
        "moe.num_experts": "num_experts",
        "moe.top_k": "num_experts_per_tok",
    }
    weights: ClassVar = {
        "feed_forward.router.weight": ["mlp.gate.weight"],
        "feed_forward.experts.up": ["mlp.experts.{e}.{gate,up}_proj.weight", "mlp.experts.gate_up_proj"],
        "feed_forward.experts.down": ["mlp.experts.{e}.down_proj.weight", "mlp.experts.down_proj"],
    }

    def read_config(self, config: Options) -> DecoderConfig:
        options = dict(config)
        if counts := [options.pop(name) for name in _EXPERT_COUNTS if name in options]:
            require("num_experts", counts[0], counts[-1])
            options[self.options["moe.num_experts"]] = counts[0]
        return super().read_config(options)

    def feed_forward(self, options: Options, layer: int) -> dict[str, Any]:
        if not self.is_sparse(options, layer):
            return super().feed_forward(options, layer)
        if options["hidden_act"] not in _ACTIVATIONS:
            raise ValueError(f"hidden_act={options['hidden_act']!r} is not {' or '.join(_ACTIVATIONS)}")
        return self.settings("moe.", options) | {"activation": _ACTIVATIONS[options["hidden_act"]]}

    def is_sparse(self, options: Options, layer: int) -> bool:
        return True

    def write_config(self, config: DecoderConfig) -> dict[str, Any]:
        is_gelu = config.moe and config.moe.activation == "geglu" and len(config.sparse_layers) == config.num_layers
        return super().write_config(config) | {"hidden_act": "gelu" if is_gelu else "silu"}

    def revise_config(self, base: Options, config: DecoderConfig) -> dict[str, Any]:
        revised = super().revise_config(base, config)
        if config.moe:
            revised |= dict.fromkeys(revised.keys() & _EXPERT_COUNTS, config.moe.num_experts)
        return revised


def require(name: str, value: Any, wanted: Any) -> None:
    if value != wanted:
        raise UnsupportedError(f"it has {name}={value!r:.60}, where the decoder takes only {wanted!r:.60}")


def layer_types(config: DecoderConfig) -> list[str]:
    def kind(mixer: AttentionConfig | DeltaNetConfig) -> str:
        if isinstance(mixer, DeltaNetConfig):
            return "linear_attention"
        return "sliding_attention" if mixer.window else "full_attention"

    return [kind(layer.mixer) for layer in config.layers]


def settings_of(config: DecoderConfig) -> dict[str, list[Any]]:
    """A config as one flat table, with a setting's value in each layer that has it, and none left to imply another."""
    settings = {name: [value] for name, value in config.model_dump(exclude={"layers"}).items()}
    for index, layer in enumerate(config.layers):
        mixer, block = layer.mixer.model_dump(), layer.feed_forward.model_dump()
        settings.setdefault("mixer", []).append(mixer.pop("kind"))
        if isinstance(layer.mixer, AttentionConfig):
            mixer["scale"] = mixer["scale"] or mixer["head_dim"] ** -0.5
        for part, values in (
            (layer.mixer.kind, mixer),
            ("moe" if index in config.sparse_layers else "dense", block),
        ):
            for name, value in values.items():
                settings.setdefault(f"{part}.{name}", []).append(value)
    return settings


def _shares_of_qkv(mixer: AttentionConfig | DeltaNetConfig) -> list[int]:
    """Of its rows, for each stored tensor. Attention's output gate is stored with its queries."""
    if isinstance(mixer, DeltaNetConfig):
        return [mixer.conv_channels, mixer.value_width]
    return [mixer.num_heads * (1 + mixer.output_gate), mixer.num_kv_heads, mixer.num_kv_heads]


def _expand(pattern: str) -> list[str]:
    """As a shell expands `{a,b}`."""
    choices = re.search(r"\{(\w+(,\w+)+)\}", pattern)
    return [pattern.replace(choices[0], choice) for choice in choices[1].split(",")] if choices else [pattern]
