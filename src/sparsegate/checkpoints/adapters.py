"""LoRA adapters in PEFT's format, into and out of our decoder. Neither way needs PEFT."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsegate.checkpoints.families import UnsupportedError, family_of
from sparsegate.checkpoints.families.multimodal import Multimodal
from sparsegate.checkpoints.precision import Precision
from sparsegate.checkpoints.reading import Checkpoint
from sparsegate.checkpoints.source import ADAPTER_WEIGHTS_FILE, Source
from sparsegate.layers.experts import LORA_SCALE
from sparsegate.models import DecoderConfig, Tokenizer
from sparsegate.models.lazy_checkpoint import LazyCheckpoint
from sparsegate.models.storage import ADAPTER_FILE
from sparsegate.models.tensors import LazyTensor
from sparsegate.models.tokenizer_files import GENERATION_FILE

KEY_PREFIX = "base_model.model."
"""What PEFT puts before the name of a module of the base."""

_EXPERTS = (".experts.up", ".experts.down")
# The decoder honours these options, or they change no logit. Any other must be off, or have one of its `_PLAIN` values.
_HONOURED = (
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "target_modules", "target_parameters", "revision"),
    *("peft_type", "peft_version", "base_model_name_or_path", "auto_mapping", "inference_mode", "lora_dropout"),
    *("megatron_core", "qalora_group_size"),
)
_PLAIN = {"bias": ("none",), "task_type": ("CAUSAL_LM",), "init_lora_weights": (True, "gaussian")}


class _Update(NamedTuple):
    """What an adapter adds to some rows of one of our weights: scale * B @ A, for each of E experts or for E = 1."""

    weight: str
    first_row: int
    a: Tensor  # [E, rank, in]
    b: Tensor  # [E, out, rank]
    scale: float


def _updated(weight: LazyTensor, updates: list[_Update]) -> Iterator[Tensor]:
    total = weight.read()
    for _, first_row, a, b, scale in updates:
        experts = total.flatten(0, -2)[first_row:].split(b.shape[1])
        for rows, first, second in zip(experts, a, b, strict=False):
            rows.add_(second @ first, alpha=scale)  # which rounds once
    yield total


class Adapter:
    """An adapter, here or on the hub.

    Attributes:
        options: its adapter_config.json, which holds the fields of `peft.LoraConfig`.
    """

    def __init__(self, source: Source) -> None:
        self._source, self.name, self.folder, self.options = source, source.name, source.folder, source.config
        if source.is_adapter and not source.has_weights:
            source.fetch([ADAPTER_WEIGHTS_FILE])
        if self.options.get("peft_type") != "LORA" or not source.has_weights:
            raise ValueError(
                f"{self.name} is not a LoRA adapter in {ADAPTER_WEIGHTS_FILE}; "
                "merge it into its base with PEFT, and give the result."
            )

    @cached_property
    def base(self) -> Source:
        """The model that it adapts."""
        base = self.options.get("base_model_name_or_path")
        if not (base and isinstance(base, str)) or (Path(base).is_absolute() and not Path(base).is_dir()):
            raise ValueError(
                f"The base model of {self.name}, {base!r}, is not there; "
                f"set base_model_name_or_path in its {ADAPTER_FILE}."
            )
        return Source(base, self.options.get("revision"))

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor.read() for name, tensor in self._source.tensors().items()}


def open_checkpoint(source: Source, *, trainable: bool = False) -> Checkpoint:
    """Any stored model, or adapter, that our decoder holds. A `trainable` adapter is to go on training."""
    return _AdaptedCheckpoint(source, trainable) if source.is_adapter else Checkpoint(source)


class _AdaptedCheckpoint(Checkpoint):
    """A base with its adapter.

    The adapter is added into the weights, and then costs no time. Its factors stay beside experts that are quantised,
    where the sum would round differently than in training, and if it is `trainable`.
    """

    def __init__(self, source: Source, trainable: bool) -> None:
        self._adapter, self._trainable = Adapter(source), trainable
        for name, value in source.config.items():
            if value and name not in _HONOURED and value not in _PLAIN.get(name, ()):
                raise UnsupportedError(f"it has {name}={value!r:.60}, which needs PEFT")
        super().__init__(self._adapter.base)
        self.family = family_of(self.source.config)
        self._check_tokenizer(source.folder)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The adapter's own, if it has one. Its end tokens and sampling are the base's, unless it states them."""
        own, base = self._read_tokenizer(self._adapter.folder), self._read_tokenizer(self.source.folder)
        if not (own and base) or (self._adapter.folder / GENERATION_FILE).exists():
            return own or base
        return replace(own, sampling=base.sampling).with_end_ids(base.end_ids)

    def weights(self, precision: Precision | None = None) -> dict[str, LazyTensor]:
        updates = list(self._updates(shapes := self._shapes()))
        factors = self._factors(updates, shapes) if self._trainable or (precision and precision.quantize) else {}
        weights = super().weights(precision)
        theirs = dict(self.family.export_weights(weights, self.config))  # whose rows are those that the adapter means
        if any(theirs[name] is not weights[name] for name in weights if name.endswith(_EXPERTS)):
            raise UnsupportedError("the decoder rearranges the experts of its base's family")
        if factors:
            return factors | weights
        for name, own in groupby(updates, lambda update: update.weight):
            theirs[name] = LazyTensor(theirs[name].spec, partial(_updated, theirs[name], list(own)))
        updated = self.family.import_weights(theirs, self.config)
        return weights | {update.weight: updated[update.weight] for update in updates}

    def _updates(self, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[_Update]:
        options, left = self._adapter.options, {}
        for key, tensor in self._adapter.tensors.items():
            left[key.replace(name := key.removeprefix(KEY_PREFIX), self.family.renamed(name))] = tensor
        for name, shape in shapes.items():
            for first_row, part, part_shape in _parts(name, shape, self.config) if len(shape) > 1 else ():
                keys = _keys(part)
                if not (left.keys() >= set(keys) and self._targets(part)):
                    continue
                a, b = (left.pop(key).float() for key in keys)
                count, outputs, inputs = (1, *part_shape)[-3:]
                rank = len(a) // count if options.get("rank_pattern") else options.get("r", 8)
                if a.shape != (count * rank, inputs) or b.shape != (outputs, count * rank):
                    raise UnsupportedError(f"its {keys[0]} has shape {list(a.shape)}, which does not fit {part}")
                scale = options.get("lora_alpha", 8) / (rank**0.5 if options.get("use_rslora") else rank)
                # In PEFT's A the expert is the slow index, and in its B the fast one.
                yield _Update(name, first_row, a.view(count, rank, -1), b.view(-1, rank, count).permute(2, 0, 1), scale)
        if left:
            raise UnsupportedError(f"it has a weight, {min(left)}, that the decoder has no place for")

    def _targets(self, part: str) -> bool:
        """Whether the adapter's options name a weight of transformers, by its module or as a parameter."""
        modules, parameters = (self._adapter.options.get(f"target_{kind}") or [] for kind in ("modules", "parameters"))
        module = part.removesuffix(".weight")
        if isinstance(modules, str) and (modules == "all-linear" or re.fullmatch(modules, module)):
            return True
        ends = [*parameters, *(f"{each}.weight" for each in ([] if isinstance(modules, str) else modules))]
        return any(f".{part}".endswith(f".{end}") for end in ends)

    def _factors(self, updates: list[_Update], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, LazyTensor]:
        """The adapter as the weights of `LoraExperts`."""
        whole_stacks = {name: (shape[0], self._adapter.options.get("r")) for name, shape in shapes.items()}
        wanted = [(name, stack) for name, stack in whole_stacks.items() if name.endswith(_EXPERTS)]
        if [(each.weight, each.a.shape[:2]) for each in updates] != wanted:
            raise UnsupportedError("the decoder keeps an adapter apart from its base only on all experts, at one rank")
        if self._trainable and any(each.scale != LORA_SCALE for each in updates):
            raise UnsupportedError(f"the decoder trains only adapters whose alpha is {LORA_SCALE} times their rank")
        firsts = {f"{each.weight}_a": LazyTensor.of(each.a * (each.scale / LORA_SCALE)) for each in updates}
        return firsts | {f"{each.weight}_b": LazyTensor.of(each.b.contiguous()) for each in updates}


def to_peft(
    base: Source, config: DecoderConfig, weights: Mapping[str, LazyTensor], tokenizer: Tokenizer | None
) -> LazyCheckpoint:
    """The factors among a decoder's weights, as an adapter of `base`, or as the next state of that adapter."""

    def flattened(factor: LazyTensor, order: tuple[int, ...], shape: tuple[int, int]) -> LazyTensor:
        return LazyTensor(factor.spec._replace(shape=shape), lambda: [factor.read().permute(order).reshape(shape)])

    tensors, targets = dict[str, LazyTensor](), set()
    for name in (name for name in weights if f"{name}_a" in weights):
        a, b = weights[f"{name}_a"], weights[f"{name}_b"]
        (count, rank, inputs), outputs = a.spec.shape, b.spec.shape[1]
        *_, (_, part, _) = _parts(name, (count, outputs, inputs), config)
        factors = flattened(a, (0, 1, 2), (count * rank, inputs)), flattened(b, (1, 2, 0), (outputs, rank * count))
        tensors |= dict(zip(_keys(part), factors, strict=True))
        targets.add(".".join(part.split(".")[-2:]))
    options = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "r": rank,
        "lora_alpha": LORA_SCALE * rank,
        "target_modules": [],
        "target_parameters": sorted(targets),
    }
    stated = base.config if base.is_adapter else options
    if isinstance(family := family_of(config.transformers_config or {}), Multimodal):
        stated = stated | naming_class(family.architecture)
    return LazyCheckpoint(stated, tensors, tokenizer, ADAPTER_FILE, ADAPTER_WEIGHTS_FILE)


def naming_class(architecture: str) -> dict[str, Any]:
    """The options by which `AutoPeftModelForCausalLM` builds a whole multimodal model, and not just its text model."""
    return {"task_type": None, "auto_mapping": {"base_model_class": architecture, "parent_library": "transformers"}}


def _parts(name: str, shape: tuple[int, ...], config: DecoderConfig) -> Iterator[tuple[int, str, tuple[int, ...]]]:
    """The first row, name and shape of transformers' tensors in a weight of ours: as published, then in memory."""
    family = family_of(config.transformers_config or {})
    for layout in dict.fromkeys((0, len(family.layouts(name)) - 1)):
        row = 0
        for part, part_shape in family.parts(name, shape, config, layout):
            yield row, part, part_shape
            row += torch.Size(part_shape[:-1]).numel()


def _keys(part: str) -> tuple[str, str]:
    """The names of a weight's A and B. PEFT wraps the experts once for each parameter, the first innermost."""
    module, _, parameter = part.rpartition(".")
    prefix = KEY_PREFIX + module + (".base_layer" if parameter == "gate_up_proj" else "")
    return f"{prefix}.lora_A.weight", f"{prefix}.lora_B.weight"
