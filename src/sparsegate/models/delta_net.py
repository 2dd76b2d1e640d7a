"""The gated delta net (arXiv:2412.06464): a mixer whose state has the same size after any number of tokens."""

import math
from typing import Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator
from torch import Tensor, nn

from sparsegate import functional
from sparsegate.functional.elementwise import gate
from sparsegate.functional.recurrent import gated_delta_rule, short_convolution, state_dtype
from sparsegate.kernels.paging import PagedState, RecurrentState, history_size, matrices_size
from sparsegate.models.mixer import Mixer, Positions, StateSpec
from sparsegate.models.norm import RMSNorm


class DeltaNetConfig(BaseModel):
    """Describes a `DeltaNet`.

    Attributes:
        num_heads: each has its own values, and a state of `key_dim` by `value_dim`.
        num_key_heads: of queries and keys. Each serves a run of consecutive heads.
        conv_taps: how many tokens the short convolution sees, the latest among them.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Literal["delta_net"] = "delta_net"
    num_heads: PositiveInt
    num_key_heads: PositiveInt
    key_dim: PositiveInt
    value_dim: PositiveInt
    conv_taps: PositiveInt = 4

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.num_heads * self.value_dim

    @property
    def conv_channels(self) -> int:
        """The queries, the keys and the values."""
        return 2 * self.key_width + self.value_width

    def build(self, d_model: int, norm_eps: float) -> Mixer:
        return DeltaNet(self, d_model, norm_eps)

    def count_parameters(self, d_model: int) -> int:
        projections = d_model * (self.conv_channels + 2 * self.value_width + 2 * self.num_heads)
        return projections + self.conv_taps * self.conv_channels + 2 * self.num_heads + self.value_dim

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_heads % self.num_key_heads:
            raise ValueError(
                f"num_key_heads={self.num_key_heads} does not divide num_heads={self.num_heads}; use a divisor."
            )
        return self


class DeltaNet(Mixer):
    """`qkv` holds the query, key and value projections, and then the output gate's.

    `beta_dt` is a matrix of its own, so that it is never quantised: an error in a decay grows with every token.
    """

    def __init__(self, config: DeltaNetConfig, d_model: int, norm_eps: float) -> None:
        super().__init__()
        self.config, self._history_size = config, history_size(config.conv_taps, config.conv_channels)
        self.qkv = nn.Parameter(torch.empty(config.conv_channels + config.value_width, d_model))
        self.beta_dt = nn.Parameter(torch.empty(2 * config.num_heads, d_model))
        self.conv = nn.Parameter(torch.empty(config.conv_taps, config.conv_channels))
        self.a_log = nn.Parameter(torch.empty(config.num_heads))
        self.dt_bias = nn.Parameter(torch.empty(config.num_heads))
        self.norm = RMSNorm(config.value_dim, norm_eps)
        self.out = nn.Parameter(torch.empty(d_model, config.value_width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The decays start as Mamba-2's do: rates from 1 to 16, and steps from 0.001 to 0.1."""
        for weight in (self.qkv, self.beta_dt, self.out):
            nn.init.normal_(weight, std=math.sqrt(0.3 / weight.shape[1]))
        nn.init.normal_(self.conv, std=math.sqrt(0.3 / len(self.conv)))
        nn.init.uniform_(self.a_log, 0, math.log(16))
        nn.init.uniform_(self.dt_bias, math.log(0.001), math.log(0.1))

    def state_spec(self, dtype: torch.dtype, device: torch.device, narrow: bool) -> StateSpec:
        config = self.config
        size = self._history_size + matrices_size(config.num_heads, config.key_dim, config.value_dim)
        return StateSpec((size,), state_dtype(dtype), recurrent=True)

    def forward(self, x: Tensor, positions: Positions, state: PagedState | None = None) -> Tensor:
        config = self.config
        history, matrices = (RecurrentState(state, offset) if state else None for offset in (0, self._history_size))
        channels, gates = functional.linear(x, self.qkv).tensor_split([config.conv_channels], -1)
        channels = short_convolution(channels, self.conv, history)
        queries, keys, values = channels.split([config.key_width, config.key_width, config.value_width], -1)
        mixed = gated_delta_rule(
            queries.unflatten(-1, (-1, config.key_dim)),
            keys.unflatten(-1, (-1, config.key_dim)),
            values.unflatten(-1, (-1, config.value_dim)),
            functional.linear(x, self.beta_dt),
            self.a_log,
            self.dt_bias,
            matrices,
        )
        return functional.linear(gate(self.norm(mixed).flatten(2), gates, silu=True), self.out)
