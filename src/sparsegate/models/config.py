"""The description of a decoder, layer by layer, which is also its folder's config.json."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from sparsegate.layers import MoEConfig
from sparsegate.layers.validation import validate
from sparsegate.models.attention import AttentionConfig
from sparsegate.models.delta_net import DeltaNetConfig
from sparsegate.models.rotary import RotaryConfig
from sparsegate.models.storage import FORMAT_VERSION

MAX_LAYERS = 1024
_STRICT = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class DenseConfig(BaseModel):
    """A SwiGLU block of hidden width `d_ff`."""

    model_config = _STRICT

    d_ff: PositiveInt


def _mixer_kind(mixer: Any) -> str:
    return str(mixer.get("kind", "attention") if isinstance(mixer, dict) else getattr(mixer, "kind", "attention"))


def _block_kind(block: Any) -> str:
    return "dense" if isinstance(block, DenseConfig) or (isinstance(block, dict) and "d_ff" in block) else "moe"


class LayerConfig(BaseModel):
    """A token mixer and a feed-forward block, each behind a norm and around a residual."""

    model_config = _STRICT

    mixer: Annotated[
        Annotated[AttentionConfig, Tag("attention")] | Annotated[DeltaNetConfig, Tag("delta_net")],
        Discriminator(_mixer_kind),
    ]
    feed_forward: Annotated[
        Annotated[MoEConfig, Tag("moe")] | Annotated[DenseConfig, Tag("dense")], Discriminator(_block_kind)
    ]


class _UniformLayers(BaseModel):
    """Layers that are all alike, but for those that stay dense. Version 1 of the format stored these fields."""

    d_model: PositiveInt
    num_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    num_heads: PositiveInt
    num_kv_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    d_ff: PositiveInt
    moe: MoEConfig | None = None
    dense_layers: tuple[NonNegativeInt, ...] = ()
    rope_theta: PositiveFloat = 10_000.0
    qkv_bias: bool = False
    qk_norm: Literal["head", "all"] | None = None
    attention_scale: PositiveFloat | None = None

    def layers(self) -> list[LayerConfig]:
        if self.head_dim is None and self.d_model % self.num_heads:
            raise ValueError(f"num_heads={self.num_heads} does not divide d_model={self.d_model}; use a divisor.")
        if any(layer >= self.num_layers for layer in self.dense_layers):
            raise ValueError(f"dense_layers={list(self.dense_layers)} goes past layer {self.num_layers - 1}, the last.")
        attention = AttentionConfig(
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads or self.num_heads,
            head_dim=self.head_dim or self.d_model // self.num_heads,
            qkv_bias=self.qkv_bias,
            qk_norm=self.qk_norm,
            scale=self.attention_scale,
            rotary=RotaryConfig(theta=self.rope_theta),
        )
        dense = DenseConfig(d_ff=self.d_ff)
        blocks = (dense if layer in self.dense_layers else self.moe or dense for layer in range(self.num_layers))
        return [LayerConfig(mixer=attention, feed_forward=block) for block in blocks]


class DecoderConfig(BaseModel):
    """A pre-norm decoder with RMSNorm.

    In place of `layers`, a model whose layers are alike may give `num_layers`, `num_heads` and `d_ff`, and any of
    `moe`, `dense_layers`, `num_kv_heads`, `head_dim`, `rope_theta`, `qkv_bias`, `qk_norm` and `attention_scale`.

    Attributes:
        max_length: the longest sequence that the model is made for.
        embedding_scale: multiplies the embeddings. This and the next two are Granite's.
        residual_scale: multiplies what each mixer and feed-forward block adds.
        logit_divisor: divides the logits.
        transformers_config: the config.json of the checkpoint that the model comes from, which an export keeps.
    """

    model_config = _STRICT

    format_version: int = FORMAT_VERSION
    vocab_size: PositiveInt
    max_length: PositiveInt
    d_model: PositiveInt
    norm_eps: PositiveFloat = 1e-5
    tie_embeddings: bool = False
    embedding_scale: PositiveFloat = 1.0
    residual_scale: PositiveFloat = 1.0
    logit_divisor: PositiveFloat = 1.0
    layers: Annotated[tuple[LayerConfig, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    transformers_config: dict[str, Any] | None = Field(default=None, repr=False)

    if TYPE_CHECKING:

        def __init__(self, **settings: Any) -> None: ...

    def __hash__(self) -> int:
        return hash(self.layers)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def sparse_layers(self) -> dict[int, MoEConfig]:
        """The MoE blocks, by the numbers of their layers."""
        blocks = enumerate(layer.feed_forward for layer in self.layers)
        return {index: block for index, block in blocks if isinstance(block, MoEConfig)}

    @property
    def moe(self) -> MoEConfig | None:
        """The first MoE block, which in every published model is like the others."""
        return next(iter(self.sparse_layers.values()), None)

    @property
    def attention(self) -> AttentionConfig | None:
        """The first mixer that is attention."""
        return next((layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionConfig)), None)

    def with_blocks(self, blocks: dict[int, MoEConfig]) -> Self:
        """A copy in which these layers have these feed-forward blocks."""
        layers = [
            LayerConfig(mixer=layer.mixer, feed_forward=blocks.get(index, layer.feed_forward))
            for index, layer in enumerate(self.layers)
        ]
        return validate(type(self), dict(self) | {"layers": layers})

    @property
    def total_parameters(self) -> int:
        width = self.d_model
        total = self.vocab_size * width * (1 if self.tie_embeddings else 2) + width
        for layer in self.layers:
            block = layer.feed_forward
            total += layer.mixer.count_parameters(width) + 2 * width
            total += block.total_parameters if isinstance(block, MoEConfig) else 3 * width * block.d_ff
        return total

    @property
    def active_parameters(self) -> int:
        """The total, less the routed experts that the average token does not use."""
        idle = sum(moe.total_parameters - moe.active_parameters for moe in self.sparse_layers.values())
        return self.total_parameters - idle

    @model_validator(mode="before")
    @classmethod
    def _expand_uniform_layers(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "layers" in given:
            return given
        uniform = _UniformLayers.model_validate(given)
        rest = {name: value for name, value in given.items() if name not in _UniformLayers.model_fields}
        return rest | {"format_version": FORMAT_VERSION, "d_model": uniform.d_model, "layers": uniform.layers()}

    @model_validator(mode="after")
    def _check(self) -> Self:
        for moe in self.sparse_layers.values():
            if moe.d_model != self.d_model:
                raise ValueError(f"moe.d_model={moe.d_model} differs from d_model={self.d_model}; make them equal.")
            if not moe.causal:
                raise ValueError(
                    "moe.causal=false would show a decoder the tokens that it must predict; leave it true."
                )
        return self
