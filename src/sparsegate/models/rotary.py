"""Rotary positions (arXiv:2104.09864), and the published ways to stretch them over a longer context."""

import math
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from sparsegate import functional


class LinearScaling(BaseModel):
    """Every frequency is divided by `factor` (arXiv:2306.15595). The other scalings spare the high ones."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    kind: Literal["linear"] = "linear"
    factor: PositiveFloat

    def spared(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        """The share of each frequency that is not divided."""
        return np.zeros_like(frequencies)


class Llama3Scaling(LinearScaling):
    """By how often a channel turns in the original context: from `low_turns` to `high_turns` it is spared more."""

    kind: Literal["llama3"] = "llama3"  # type: ignore[assignment]
    original_length: PositiveInt
    low_turns: PositiveFloat = 1.0
    high_turns: PositiveFloat = 4.0

    def spared(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        return _ramp(self.original_length * frequencies / math.tau, self.low_turns, self.high_turns)


class YarnScaling(LinearScaling):
    """YaRN (arXiv:2309.00071) as it is implemented everywhere, with a ramp that is linear in the channel's number.

    Attributes:
        low_turns: the paper's alpha, and `beta_slow` in transformers. `high_turns` is its beta, `beta_fast`.
        truncate: whether the ramp begins and ends on whole channels.
        magnitude: multiplies queries and keys; by default 1 + ln(factor) / 10.
    """

    kind: Literal["yarn"] = "yarn"  # type: ignore[assignment]
    original_length: PositiveInt
    low_turns: PositiveFloat = 1.0
    high_turns: PositiveFloat = 32.0
    truncate: bool = True
    magnitude: PositiveFloat | None = None

    def spared(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        half, turns = len(frequencies), (self.high_turns, self.low_turns)
        first, last = (half * math.log(self.original_length / (each * math.tau), theta) for each in turns)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        return 1 - _ramp(np.arange(half), max(first, 0), min(last, 2 * half - 1))


def _ramp(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return ((values - low) / (high - low or 1e-3)).clip(0, 1)


class RotaryConfig(BaseModel):
    """The first `fraction` of a head's channels turn, each with the one half that width away, as in transformers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    theta: PositiveFloat = 10_000.0
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    scaling: Annotated[LinearScaling | Llama3Scaling | YarnScaling, Field(discriminator="kind")] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if isinstance(self.scaling, YarnScaling) and self.theta <= 1:
            raise ValueError(f"theta={self.theta} gives YaRN no falling frequencies to ramp over; choose more than 1.")
        return self

    def width(self, head_dim: int) -> int:
        """How many channels turn."""
        return int(head_dim * self.fraction)

    def frequencies(self, head_dim: int) -> tuple[float, ...]:
        width = self.width(head_dim)
        frequencies = self.theta ** -(np.arange(0, width, 2) / width)
        if self.scaling:
            spared = self.scaling.spared(frequencies, self.theta)
            frequencies *= spared + (1 - spared) / self.scaling.factor
        return tuple(frequencies.tolist())

    @property
    def magnitude(self) -> float:
        if not isinstance(self.scaling, YarnScaling):
            return 1.0
        return self.scaling.magnitude or 1 + math.log(max(self.scaling.factor, 1)) / 10


class Rotation(NamedTuple):
    """The cosines and the sines of some positions' angles, with a column for each pair of channels."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, frequencies: tuple[float, ...], magnitude: float) -> Self:
        return cls(*functional.rotary_angles(positions, frequencies, magnitude))
