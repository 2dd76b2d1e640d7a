"""The description of a decoder, which is also its folder's config.json."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from sparsegate.layers import MoEConfig
from sparsegate.models.attention import AttentionConfig
from sparsegate.models.rotary import RotaryConfig
from sparsegate.models.storage import FORMAT_VERSION

MAX_LAYERS = 1024


class DenseConfig(BaseModel):
    """A SwiGLU block of hidden width `d_ff`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    d_ff: PositiveInt


class LayerConfig(BaseModel):
    """A token mixer and a feed-forward block, each behind a norm and around a residual."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    mixer: AttentionConfig
    feed_forward: MoEConfig | DenseConfig


class DecoderConfig(BaseModel):
    """A pre-norm decoder with RMSNorm and rotary grouped-query attention, as Llama and Mixtral are.

    Attributes:
        max_length: the longest sequence that the model is trained on.
        d_ff: the hidden width of a dense SwiGLU block.
        moe: the sparse block. Without one, every layer is dense.
        dense_layers: the layers, counted from 0, that stay dense although there is a `moe`.
        qk_norm: an RMSNorm on queries and on keys, over each "head" (Qwen3) or over "all" heads at once (OLMoE).
        embedding_scale: multiplies the embeddings. This and the other three scales are Granite's.
        attention_scale: multiplies attention scores, in place of 1 / sqrt(head_dim).
        residual_scale: multiplies what each attention and feed-forward block adds.
        logit_divisor: divides the logits.
        transformers_config: the config.json of the checkpoint that the model comes from, which an export keeps.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    format_version: int = FORMAT_VERSION
    vocab_size: PositiveInt
    max_length: PositiveInt
    d_model: PositiveInt
    num_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    num_heads: PositiveInt
    num_kv_heads: PositiveInt = 1  # resolved: num_heads
    head_dim: PositiveInt = 2  # resolved: d_model // num_heads
    d_ff: PositiveInt
    moe: MoEConfig | None = None
    dense_layers: tuple[NonNegativeInt, ...] = ()
    rope_theta: PositiveFloat = 10_000.0
    norm_eps: PositiveFloat = 1e-5
    tie_embeddings: bool = False
    qkv_bias: bool = False
    qk_norm: Literal["head", "all"] | None = None
    embedding_scale: PositiveFloat = 1.0
    attention_scale: PositiveFloat | None = None
    residual_scale: PositiveFloat = 1.0
    logit_divisor: PositiveFloat = 1.0
    transformers_config: dict[str, Any] | None = Field(default=None, repr=False)

    def __hash__(self) -> int:
        return hash(self.model_dump_json(exclude={"transformers_config"}))

    @property
    def layers(self) -> tuple[LayerConfig, ...]:
        shared = {
            name: getattr(self, name) for name in ("num_heads", "num_kv_heads", "head_dim", "qkv_bias", "qk_norm")
        }
        mixer = AttentionConfig(**shared, scale=self.attention_scale, rotary=RotaryConfig(theta=self.rope_theta))
        blocks = (self.sparse_block(layer) or DenseConfig(d_ff=self.d_ff) for layer in range(self.num_layers))
        return tuple(LayerConfig(mixer=mixer, feed_forward=block) for block in blocks)

    def sparse_block(self, layer: int) -> MoEConfig | None:
        """Describe a layer's feed-forward block, if it is an MoE."""
        return None if layer in self.dense_layers else self.moe

    @property
    def total_parameters(self) -> int:
        return self._count("total_parameters")

    @property
    def active_parameters(self) -> int:
        """The total, less the routed experts that the average token does not use."""
        return self._count("active_parameters")

    def _count(self, which: str) -> int:
        width = self.d_model
        attention = 2 * width * self.head_dim * (self.num_heads + self.num_kv_heads)
        attention += self.qkv_bias * self.head_dim * (self.num_heads + 2 * self.num_kv_heads)
        attention += self.head_dim * {None: 0, "head": 2, "all": self.num_heads + self.num_kv_heads}[self.qk_norm]
        blocks = map(self.sparse_block, range(self.num_layers))
        feed_forward = sum(getattr(moe, which) if moe else 3 * width * self.d_ff for moe in blocks)
        embeddings = self.vocab_size * width * (1 if self.tie_embeddings else 2)
        return embeddings + self.num_layers * (attention + 2 * width) + feed_forward + width

    @model_validator(mode="before")
    @classmethod
    def _resolve_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        width, heads = given.get("d_model"), given.get("num_heads")
        if not (isinstance(width, int) and isinstance(heads, int) and heads > 0):
            return given
        if given.get("head_dim") is None and width % heads:
            raise ValueError(f"num_heads={heads} does not divide d_model={width}; use a divisor.")
        defaults = {"num_kv_heads": heads, "head_dim": width // heads}
        return given | {name: value for name, value in defaults.items() if given.get(name) is None}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_kv_heads={self.num_kv_heads} does not divide num_heads={self.num_heads}; use a divisor."
            )
        if self.head_dim % 2:
            raise ValueError(f"A head is {self.head_dim} wide, but rotary positions need pairs; change num_heads.")
        if any(layer >= self.num_layers for layer in self.dense_layers):
            raise ValueError(f"dense_layers={list(self.dense_layers)} goes past layer {self.num_layers - 1}, the last.")
        if self.moe and self.moe.d_model != self.d_model:
            raise ValueError(f"moe.d_model={self.moe.d_model} differs from d_model={self.d_model}; make them equal.")
        if self.moe and not self.moe.causal:
            raise ValueError("moe.causal=false would show a decoder the tokens that it must predict; leave it true.")
        return self
