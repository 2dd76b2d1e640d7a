"""What a run can be told, from Python, a TOML file or KEY=VALUE pairs. docs/training.md describes each setting."""

import math
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from sparsegate.data import MAX_CONTEXT
from sparsegate.kernels.quantization import format_named
from sparsegate.layers import PRESETS, Balancing, MoEConfig
from sparsegate.layers.presets import preset_settings
from sparsegate.layers.validation import validate
from sparsegate.models import DecoderConfig
from sparsegate.textfiles import open_text

DENSE = "dense"
TOP_K = "top-k"
"""The layer's own defaults, with eight experts for each token."""
PRESET_NAMES = (DENSE, TOP_K, *PRESETS)

_COLUMNS = (
    "d_model",
    "num_layers",
    "num_heads",
    "d_ff",
    "vocab_size",
    "context",
    "batch_size",
    "steps",
    "learning_rate",
)
# fmt: off
_SIZES = {
    "tiny":  (128,   3,  2,  512,  2048,  128,  16,    650, 6e-3),
    "small": (384,   6,  6, 1152,  8192,  256,  32,  2_000, 2e-3),
    "base":  (768,  12, 12, 2304, 32768, 1024,  64, 20_000, 8e-4),
    "large": (1280, 24, 20, 3456, 32768, 2048, 128, 40_000, 4e-4),
}
# fmt: on
SIZES = {name: dict(zip(_COLUMNS, row, strict=True)) for name, row in _SIZES.items()}

_DECODER_SETTINGS = {"d_model", "num_layers", "num_heads", "num_kv_heads", "d_ff", "dense_layers", "tie_embeddings"}
_FINE_TUNING = {
    "context": 512,
    "batch_size": 8,
    "steps": 200,
    "learning_rate": 2e-5,
    "weight_decay": 0.0,
    "valid_tokens": 4096,
}
# A paper's initialisation was tuned for its width, and at another it can outweigh the routing method.
_COMMON_INIT = {"init_std": None, "init_scale": None, "init_cutoff": None}
_LORA_LEARNING_RATE = 3e-4
_MICRO_BATCH_TOKENS = {"new": 16384, "pretrained": 1024}
_MAX_CONFIG_CHARACTERS = 1 << 20
# A resumed run may change these. With more `steps`, the schedule stretches to the new length.
_ADJUSTABLE = {"steps", "checkpoint_every", "tensorboard", "device", "micro_batch_size"}

Share = Annotated[float, Field(ge=0, le=1)]


class _Choices(BaseModel):
    top_k: PositiveInt | None = 8


class Architecture(BaseModel):
    """The settings of a new model."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    size: str = "tiny"
    preset: str = TOP_K
    d_model: PositiveInt
    num_layers: PositiveInt
    num_heads: PositiveInt
    num_kv_heads: PositiveInt | None = None
    d_ff: PositiveInt
    expansion: PositiveInt = 8
    dense_layers: tuple[NonNegativeInt, ...] = ()
    tie_embeddings: bool = False
    moe: dict[str, Any] = {}
    vocab_size: Annotated[int, Field(ge=257, le=1 << 20)]
    tokenizer: str | None = None

    def decoder_config(self, vocab_size: int, max_length: int) -> DecoderConfig:
        shared = self.model_dump(include=_DECODER_SETTINGS)
        return validate(
            DecoderConfig, shared | {"vocab_size": vocab_size, "max_length": max_length, "moe": self._moe()}
        )

    def _moe(self) -> MoEConfig | None:
        """Fit the preset to the dense block's cost per token, and to about `expansion` times its parameters."""
        if self.preset == DENSE:
            if self.moe:
                raise ValueError(f"moe.{next(iter(self.moe))} does not apply to preset='dense'; leave it out.")
            return None
        if self.preset not in PRESET_NAMES:
            raise ValueError(f"There is no preset {self.preset!r}; choose one of {', '.join(PRESET_NAMES)}.")

        def described(**sizes: int) -> MoEConfig:
            values = {"d_model": self.d_model, **_COMMON_INIT, **sizes, **self.moe, "top_k": top_k}
            return validate(MoEConfig, values if self.preset == TOP_K else preset_settings(self.preset, values))

        top_k = validate(_Choices, {**PRESETS.get(self.preset, {}), **self.moe}).top_k
        count = {"num_experts": self.expansion * (top_k or 1)}
        unit = described(d_expert=1, **count)
        # The dense block has three matrices; an expert has two or three.
        width = self.d_ff * 3 / (3 if unit.gated else 2)
        if "d_shared" in self.moe:
            d_expert = (width - unit.shared_experts * unit.d_shared) / unit.experts_per_token
        else:
            d_expert = width / (unit.experts_per_token + unit.shared_experts)
        return described(d_expert=max(round(d_expert), 1), **count)


_NEW_MODEL_ONLY = set(Architecture.model_fields) - {"moe"}


class Launch(BaseModel):
    """How the processes of one start share a run. The run's folder does not keep these."""

    model_config = Architecture.model_config

    expert_parallel: PositiveInt | None = None
    fsdp: bool = False
    timeout: Annotated[float, Field(ge=1, le=1e6)] = 600.0

    @classmethod
    def among(cls, given: Mapping[str, Any]) -> Self:
        return validate(cls, {name: given[name] for name in given.keys() & cls.model_fields.keys()})


class Settings(Launch, Architecture):
    """Everything that decides a run's result but its data. Build it with `Settings.of`."""

    from_model: str | None = None
    lora: Annotated[int, Field(gt=0, le=4096)] | None = None
    quantize: Annotated[str, AfterValidator(lambda name: format_named(name).name)] | None = None
    quantize_experts_only: bool = False
    freeze: tuple[Literal["router", "experts"], ...] = ()

    column: str | None = None
    context: Annotated[int, Field(gt=0, le=MAX_CONTEXT)]
    batch_size: Annotated[int, Field(gt=0, le=1 << 16)]
    micro_batch_size: PositiveInt | None = None
    steps: PositiveInt
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = 0
    learning_rate: PositiveFloat
    warmup: Share = 0.1
    decay: Share = 0.4
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: PositiveFloat = 1.0

    valid_tokens: PositiveInt = 16384
    checkpoint_every: PositiveInt | None = None
    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    tensorboard: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Complete the given settings from their size's, or from those for fine-tuning, and check them."""
        size = given.get("size", "tiny")
        if size not in list(SIZES):
            raise ValueError(f"There is no size {size!r}; choose one of {', '.join(SIZES)}.")
        if "variants" in given:
            raise ValueError("variants are for `compare`; one run takes one set of settings.")
        if misplaced := sorted(given.keys() & MoEConfig.model_fields.keys() - cls.model_fields.keys()):
            raise ValueError(f"{misplaced[0]} is a setting of the MoE layer; did you mean moe.{misplaced[0]}?")
        defaults = SIZES[size]
        if given.get("from_model") is not None:
            if unused := sorted(given.keys() & _NEW_MODEL_ONLY):
                raise ValueError(f"{unused[0]} describes a new model, but this run fine-tunes one; leave it out.")
            defaults = defaults | _FINE_TUNING | ({"learning_rate": _LORA_LEARNING_RATE} if given.get("lora") else {})
        elif given.get("lora") is not None:
            raise ValueError(f"lora={given['lora']} needs a model to adapt; name one with --from.")
        settings = validate(cls, defaults | dict(given))
        if settings.lora and "experts" in settings.freeze:
            raise ValueError("LoRA trains only the experts, so freezing them leaves nothing; choose one of the two.")
        if settings.quantize and not settings.lora:
            raise ValueError(f"quantize={settings.quantize!r} freezes the weights, so it needs --from and --lora.")
        if settings.from_model is None:
            settings.decoder_config(settings.vocab_size, settings.context)
        else:
            validate(Balancing, settings.moe)
        return settings

    def stated(self) -> dict[str, Any]:
        """List every setting that applies, so that no later change of a default can change this run."""
        return self.model_dump(
            mode="json", exclude={*Launch.model_fields, *(_NEW_MODEL_ONLY if self.from_model else ())}
        )

    def check_continues(self, earlier: Self, folder: Path) -> None:
        """Refuse what would make the run in `folder` another run."""
        for name, value in self:
            if name not in (*_ADJUSTABLE, *Launch.model_fields) and value != getattr(earlier, name):
                raise ValueError(
                    f"{folder} was started with {name}={getattr(earlier, name)!r}, not {value!r}; "
                    "resume it as it was, or choose another folder."
                )

    @property
    def rows_per_pass(self) -> int:
        """The rows of a micro-batch."""
        tokens = _MICRO_BATCH_TOKENS["pretrained" if self.from_model else "new"]
        return min(self.micro_batch_size or max(tokens // self.context, 1), self.batch_size)

    def rows_on_a_rank(self, ranks: int) -> int:
        """The rows of a micro-batch, when so many ranks share the batch."""
        return min(self.rows_per_pass, math.ceil(self.batch_size / ranks))

    def is_checkpoint(self, step: int) -> bool:
        """Whether to validate and save after a step, counted from 1."""
        every = self.checkpoint_every or min(max(math.ceil(self.steps / 6), 10), 500)
        return step % every == 0 or step == self.steps

    def learning_rate_at(self, step: int) -> float:
        """Rise linearly, hold, then fall linearly. Steps count from 1, and none has a rate of 0."""
        rising = step / max(self.warmup * self.steps, 1)
        falling = (self.steps - step + 1) / max(self.decay * self.steps, 1)
        return self.learning_rate * min(rising, 1, falling)


def read_settings(file: Path | None = None, assignments: Iterable[str] = ()) -> dict[str, Any]:
    """Read a TOML file, then KEY=VALUE pairs over it. A value is TOML, or else a plain string."""
    values: dict[str, Any] = {}
    if file is not None:
        try:
            with open_text(file) as handle:
                text = handle.read(_MAX_CONFIG_CHARACTERS)
            if len(text) == _MAX_CONFIG_CHARACTERS:
                raise ValueError(f"{file} is too large to be settings; give a TOML file under 1 MB.")
            values = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise ValueError(f"{file} is not valid TOML: {error}.") from None
    for assignment in assignments:
        values = overlay(values, _parse(assignment))
    return values


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lay `changes` over `base`, table by table."""
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = overlay(base[key], value) if nested else value
    return merged


def _parse(assignment: str) -> dict[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals:
        raise ValueError(f"{assignment!r} has no value; write KEY=VALUE, such as steps=100.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    for name in reversed(key.strip().split(".")):
        value = {name: value}
    return value
