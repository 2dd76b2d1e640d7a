"""The attention mixer: causal and grouped-query, with rotary positions and perhaps a sliding window."""

import math
from typing import Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from sparsegate import functional
from sparsegate.functional.elementwise import concatenate, gate
from sparsegate.kernels.paging import PagedState
from sparsegate.models.mixer import Mixer, Positions, StateSpec
from sparsegate.models.norm import RMSNorm
from sparsegate.models.rotary import RotaryConfig, Rotation


class AttentionConfig(BaseModel):
    """Describes an `Attention`.

    Attributes:
        window: a token sees only the latest so many, itself among them.
        qk_norm: an RMSNorm on queries and on keys, over each "head" (Qwen3) or over "all" heads at once (OLMoE).
        scale: multiplies the scores, in place of 1 / sqrt(head_dim).
        output_gate: multiplies the heads' outputs by a sigmoid of the token (arXiv:2505.06708).
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    kind: Literal["attention"] = "attention"
    num_heads: PositiveInt
    num_kv_heads: PositiveInt
    head_dim: PositiveInt
    window: PositiveInt | None = None
    qkv_bias: bool = False
    qk_norm: Literal["head", "all"] | None = None
    scale: PositiveFloat | None = None
    rotary: RotaryConfig = RotaryConfig()
    output_gate: bool = False

    @property
    def qkv_heads(self) -> int:
        """How many runs of `head_dim` rows there are in `qkv`."""
        return self.num_heads * (1 + self.output_gate) + 2 * self.num_kv_heads

    def build(self, d_model: int, norm_eps: float) -> Mixer:
        return Attention(self, d_model, norm_eps)

    def count_parameters(self, d_model: int) -> int:
        heads, kv_heads = self.num_heads, self.num_kv_heads
        norms = {None: 0, "head": 2, "all": heads + kv_heads}[self.qk_norm]
        return self.head_dim * (d_model * (self.qkv_heads + heads) + self.qkv_bias * self.qkv_heads + norms)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_kv_heads={self.num_kv_heads} does not divide num_heads={self.num_heads}; use a divisor."
            )
        if self.head_dim % 2:
            raise ValueError(f"A head is {self.head_dim} wide, but rotary positions need pairs; change num_heads.")
        if not (width := self.rotary.width(self.head_dim)) or width % 2:
            raise ValueError(f"fraction={self.rotary.fraction} turns {width} channels of a head; make it whole pairs.")
        return self


class Attention(Mixer):
    """`qkv` holds the query, key and value projections, and then any output gate's, so that they are one matmul."""

    def __init__(self, config: AttentionConfig, d_model: int, norm_eps: float) -> None:
        super().__init__()
        self.config, self._frequencies = config, config.rotary.frequencies(config.head_dim)
        heads, kv_heads, head_dim = config.num_heads, config.num_kv_heads, config.head_dim
        self.qkv = nn.Parameter(torch.empty(config.qkv_heads * head_dim, d_model))
        self.out = nn.Parameter(torch.empty(d_model, heads * head_dim))
        self.qkv_bias = nn.Parameter(torch.empty(len(self.qkv))) if config.qkv_bias else None
        if config.qk_norm:
            queries, keys = (heads, kv_heads) if config.qk_norm == "all" else (1, 1)
            self.query_norm = RMSNorm(queries * head_dim, norm_eps)
            self.key_norm = RMSNorm(keys * head_dim, norm_eps)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.qkv, self.out):
            nn.init.normal_(weight, std=math.sqrt(0.3 / weight.shape[1]))
        if self.qkv_bias is not None:
            nn.init.zeros_(self.qkv_bias)

    def state_spec(self, dtype: torch.dtype, device: torch.device, narrow: bool) -> StateSpec:
        config = self.config
        page = functional.attention_page(config.num_kv_heads, config.head_dim, dtype, device, narrow)
        return StateSpec(*page, config.window)

    def forward(self, x: Tensor, positions: Positions, state: PagedState | None = None) -> Tensor:
        config = self.config
        heads = functional.linear(x, self.qkv, self.qkv_bias)
        if config.output_gate:
            heads, gates = heads.tensor_split([-config.num_heads * config.head_dim], -1)
        if config.qk_norm:
            heads = self._normalized(heads)
        cos, sin = positions.derive(Rotation, self._frequencies, config.rotary.magnitude)
        heads = heads.unflatten(-1, (-1, config.head_dim))
        heads = functional.rotary(heads, cos, sin, config.num_heads + config.num_kv_heads)
        mixed = functional.packed_attention(heads, config.num_kv_heads, config.scale, window=config.window, state=state)
        mixed = gate(mixed.flatten(2), gates) if config.output_gate else mixed.flatten(2)
        return functional.linear(mixed, self.out)

    def _normalized(self, heads: Tensor) -> Tensor:
        """Norm the queries and the keys among heads [B, L, width], in runs as wide as each norm."""
        width = self.config.num_kv_heads * self.config.head_dim
        *parts, values = heads.split([heads.shape[-1] - 2 * width, width, width], -1)
        normed = (
            norm(part.unflatten(-1, (-1, len(norm.weight)))).flatten(-2)
            for norm, part in zip((self.query_norm, self.key_norm), parts, strict=True)
        )
        return concatenate([*normed, values])
