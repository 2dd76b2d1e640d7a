"""Causal grouped-query attention with rotary positions."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from sparsegate import functional
from sparsegate.models.config import DecoderConfig
from sparsegate.models.norm import RMSNorm


class Rotation(NamedTuple):
    """Rotary positions (arXiv:2104.09864), pairing channel i with i + half as transformers does."""

    cos: Tensor  # [L, head_dim / 2], or [B, L, head_dim / 2]
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, config: DecoderConfig) -> Self:
        exponents = torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim
        angles = positions[:, None] * config.rope_theta**-exponents
        return cls(angles.cos(), angles.sin())


class LayerCache(NamedTuple):
    """One layer's keys and values so far, as `functional.attention` takes them."""

    store: Tensor
    starts: Tensor


class Attention(nn.Module):
    """`qkv` holds the query, key and value projections in that order, so that they are one product."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_dim = config.num_heads, config.num_kv_heads, config.head_dim
        self.qkv = nn.Parameter(torch.empty((self.heads + 2 * self.kv_heads) * self.head_dim, config.d_model))
        self.out = nn.Parameter(torch.empty(config.d_model, self.heads * self.head_dim))
        self.qkv_bias = nn.Parameter(torch.empty(len(self.qkv))) if config.qkv_bias else None
        self.scale, self.qk_norm = config.attention_scale, config.qk_norm
        if self.qk_norm:
            queries, keys = (self.heads, self.kv_heads) if self.qk_norm == "all" else (1, 1)
            self.query_norm = RMSNorm(queries * self.head_dim, config.norm_eps)
            self.key_norm = RMSNorm(keys * self.head_dim, config.norm_eps)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.qkv, self.out):
            nn.init.normal_(weight, std=math.sqrt(0.3 / weight.shape[1]))
        if self.qkv_bias is not None:
            nn.init.zeros_(self.qkv_bias)

    def forward(self, x: Tensor, rotation: Rotation, cache: LayerCache | None = None) -> Tensor:
        heads = functional.linear(x, self.qkv, self.qkv_bias).unflatten(-1, (-1, self.head_dim))
        if self.qk_norm:
            heads = self._normalized(heads)
        heads = functional.rotary(heads, *rotation, self.heads + self.kv_heads)
        mixed = functional.packed_attention(heads, self.kv_heads, self.scale, *cache or ())
        return functional.linear(mixed.flatten(2), self.out)

    def _normalized(self, heads: Tensor) -> Tensor:
        """Norm the queries and the keys among heads [B, L, H, head_dim], in spans as wide as each norm."""
        *parts, values = heads.split([self.heads, self.kv_heads, self.kv_heads], 2)
        normed = (
            norm(part.reshape(-1, len(norm.weight))).view(part.shape)
            for norm, part in zip((self.query_norm, self.key_norm), parts, strict=True)
        )
        return torch.cat([*normed, values], 2)
