"""Devices: a table of data sheets, and what a step of a model can draw from one."""

from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

LOCAL = "local"

Rate = Annotated[float, Field(ge=1e-6, le=1e12)]


class Achieved(NamedTuple):
    """What our decoder was measured to reach with one kind of weight.

    Attributes:
        read_share, compute_share: of the peaks. Integer matmuls can pass the peak of floating-point ones.
        layer_seconds: what a layer costs whatever its size.
        stalls: pairs of a matmul's rows, and its time over the longer of its reading and its arithmetic.
    """

    read_share: float = 1.0
    compute_share: float = 1.0
    layer_seconds: float = 0.0
    stalls: tuple[tuple[float, float], ...] = ((1.0, 1.0),)

    def stall(self, rows: float) -> float:
        measured, factors = zip(*self.stalls, strict=True)
        return float(np.interp(np.log(rows), np.log(measured), factors))


class Hardware(BaseModel):
    """One device.

    Attributes:
        tflops: its peak for dense bf16 matmuls. Quantised weights are taken to be multiplied at this rate too.
        bandwidth: of its memory, in GB/s.
        memory: in GiB.
        link: the GB/s at which it can send to the other devices of its node.
        network: the GB/s at which it can send to other nodes.
        price: US$ an hour. Always an assumption.
        achieved: by kind of weight. Without an entry the peaks are taken to be reached.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str
    tflops: Rate
    fp32_tflops: Rate
    bandwidth: Rate
    memory: Rate
    link: Rate = 50.0
    network: Rate = 50.0
    node_devices: PositiveInt = 8
    price: Annotated[float, Field(ge=0, le=1e12)] | None = None
    source: str = "given"
    achieved: dict[str, Achieved] = {}

    @property
    def memory_bytes(self) -> float:
        return self.memory * 2**30

    def peak_flops(self, precision: str) -> float:
        return 1e12 * (self.fp32_tflops if precision == "float32" else self.tflops)

    def exchange_seconds(self, nbytes: float, devices: int) -> float:
        """To send `nbytes` evenly to the other devices. The two kinds of link work at once."""
        near = (min(devices, self.node_devices) - 1) / max(devices - 1, 1)
        return nbytes * max(near / self.link, (1 - near) / self.network) / 1e9


_COLUMNS = ("name", "tflops", "fp32_tflops", "bandwidth", "memory", "link", "price", "source")
# NVIDIA prints its rates with 2:4 sparsity, and both vendors their links summed over both ways. These are the halves.
_ROWS = {
    "a100": ("A100 SXM", 312, 19.5, 2039, 80, 300, 1.5, "NVIDIA's A100 data sheet"),
    "h100": ("H100 SXM", 989.4, 67, 3350, 80, 450, 2.5, "NVIDIA's H100 data sheet"),
    "h800": ("H800 SXM", 989.4, 67, 3350, 80, 200, 2.0, "NVIDIA's H100 data sheet, with the H800's slower NVLink"),
    "h200": ("H200 SXM", 989.4, 67, 4800, 141, 450, 3.0, "NVIDIA's H200 data sheet"),
    "mi300x": ("MI300X", 1307.4, 163.4, 5300, 192, 448, 2.5, "AMD's MI300X data sheet"),
}
HARDWARE = {key: Hardware.model_validate(dict(zip(_COLUMNS, row, strict=True))) for key, row in _ROWS.items()}
