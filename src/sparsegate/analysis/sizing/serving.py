"""The time of decoding, by a roofline: each part of a step takes its reading or its arithmetic, whichever is longer."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from sparsegate.analysis.sizing.hardware import Achieved, Hardware
from sparsegate.models.outline import EvenRouting, Outline, precision_of

MAX_BATCH = 1 << 30
USABLE_MEMORY = 0.9
"""The rest of a device's memory is left to activations and the runtime."""


@dataclass(frozen=True)
class Decoding:
    """One batch size. docs/sizing.md describes the fields."""

    batch: int
    experts_hit: float | None
    tokens_per_second: float
    tokens_per_second_per_sequence: float
    speed_over_dense_total: float | None
    speed_over_dense_active: float | None
    bound_by: str
    price_per_million_tokens: float | None
    fits: bool | None


@dataclass(frozen=True)
class Serving:
    """docs/sizing.md describes the fields."""

    decode: list[Decoding]
    break_even_batch: int | None
    max_batch: int | None
    prefill_tokens_per_second: float
    prefill_price_per_million_tokens: float | None


class _Part(NamedTuple):
    """Weights that behave alike, as the seconds to read all of them, and to multiply one token by all of them."""

    routing: EvenRouting | None
    read: float
    multiply: float
    achieved: Achieved

    def seconds(self, read_share: float, tokens: float, rows: float) -> float:
        """To read a share of them and multiply `tokens` by all of them, in matmuls of so many `rows`."""
        return max(self.read * read_share, self.multiply * tokens) * self.achieved.stall(rows)


def spare_bytes(model: Outline, hardware: Hardware, precision: str, devices: int) -> float:
    """What a device has left for caches."""
    return USABLE_MEMORY * hardware.memory_bytes - model.weight_bytes(precision, devices)


@dataclass(frozen=True)
class Server:
    """Devices that share the routed experts. Each holds the rest of the model, and its own sequences.

    Attributes:
        efficiency: the share of the hardware's rates that is reached.
    """

    model: Outline
    hardware: Hardware
    precision: str
    context: int
    devices: int
    efficiency: float

    def report(self, batches: Sequence[int]) -> Serving:
        weights = sum(part.multiply * (part.routing.share if part.routing else 1) for part in self._parts)
        attention = self.model.mean_attention_flops(self.context) / self._rates(self.precision)[1]
        prefill = self.devices / (weights + attention + self._exchange)
        decode = [self._decoding(batch) for batch in batches]
        return Serving(decode, self.break_even_batch, self.max_batch, prefill, self._price(prefill))

    @cached_property
    def max_batch(self) -> int | None:
        """The most sequences whose caches fit beside the weights."""
        spare = spare_bytes(self.model, self.hardware, self.precision, self.devices)
        if spare < 0:
            return 0
        return self.devices * int(spare // self._cache) if self._cache else None

    @cached_property
    def break_even_batch(self) -> int | None:
        """The batch from which the experts' arithmetic outlasts their reading, so that idle experts cost no time."""

        def is_even(batch: int) -> bool:
            work = [(part, *self._work(part.routing, batch)) for part in self._parts if part.routing]
            return sum(part.multiply * tokens - part.read * share for part, share, tokens in work) >= 0

        batch = 1 + bisect_left(range(1, MAX_BATCH + 1), True, key=is_even)
        return batch if self.model.routings and batch <= MAX_BATCH else None

    def _decoding(self, batch: int) -> Decoding:
        local, routings = math.ceil(batch / self.devices), self.model.routings
        read, flops = self._rates(self.precision)
        others = {
            "shared weights": sum(part.seconds(1, local, local) for part in self._parts if not part.routing),
            "attention": local * max(self._cache / read, self.model.attention_flops(self.context) / flops),
            "all-to-all": local * self._exchange,
            "fixed costs": self.model.layers * self._achieved(self.precision).layer_seconds,
        }

        def step(experts: Callable[[_Part, EvenRouting], float]) -> float:
            return sum(others.values()) + sum(experts(part, part.routing) for part in self._parts if part.routing)

        seconds = step(lambda part, routing: part.seconds(*self._work(routing, batch), routing.rows(batch)))
        dense_total = step(lambda part, _: part.seconds(1, batch, batch) / self.devices)
        dense_active = step(lambda part, routing: part.seconds(1, batch, batch) * routing.share / self.devices)
        is_even = batch >= (self.break_even_batch or math.inf)
        parts = others | {"expert FLOPs" if is_even else "expert reads": seconds - sum(others.values())}
        return Decoding(
            batch,
            fmean(routing.experts_hit(batch) for routing in routings) if routings else None,
            batch / seconds,
            1 / seconds,
            dense_total / seconds if routings else None,
            dense_active / seconds if routings else None,
            max(parts, key=parts.__getitem__),
            self._price(batch / seconds),
            None if self.max_batch is None else batch <= self.max_batch,
        )

    def _work(self, routing: EvenRouting, batch: int) -> tuple[float, float]:
        """The share of a layer's experts that a device reads, and its arithmetic, in tokens through all of them."""
        hit = max(routing.experts_hit(batch) / self.devices, min(routing.top_k, 1))  # some device reads a whole one
        return hit / routing.experts, routing.share * batch / self.devices

    @cached_property
    def _parts(self) -> list[_Part]:
        nbytes, parameters = Counter[tuple[EvenRouting | None, str]](), Counter[tuple[EvenRouting | None, str]]()
        for weight in self.model.weights:
            spec = weight.specs[self.precision]
            # Norms and routers are wider than the matrices, and too small to have a rate of their own.
            kind = precision_of(spec) if precision_of(spec) in self.hardware.achieved else self.precision
            nbytes[weight.routing, kind] += weight.uses * spec.nbytes
            parameters[weight.routing, kind] += weight.uses * weight.parameters
        parts = []
        for routing, kind in nbytes:
            read, flops = self._rates(kind)
            times = nbytes[routing, kind] / read, 2 * parameters[routing, kind] / flops
            parts.append(_Part(routing, *times, self._achieved(kind)))
        return parts

    @cached_property
    def _cache(self) -> int:
        return self.model.cache_bytes(self.precision, self.context) or 0

    @cached_property
    def _exchange(self) -> float:
        """The seconds of all-to-all for each of a device's own tokens."""
        return self.hardware.exchange_seconds(self.model.exchanged_bytes(self.precision, self.devices), self.devices)

    def _achieved(self, kind: str) -> Achieved:
        return self.hardware.achieved.get(kind, Achieved())

    def _rates(self, kind: str) -> tuple[float, float]:
        """Bytes and FLOPs a second."""
        read, compute, *_ = self._achieved(kind)
        peaks = self.hardware.bandwidth * 1e9, self.hardware.peak_flops(kind)
        return peaks[0] * read * self.efficiency, peaks[1] * compute * self.efficiency

    def _price(self, tokens_per_second: float) -> float | None:
        price = self.hardware.price
        return None if price is None else price * self.devices / 3600 / tokens_per_second * 1e6
