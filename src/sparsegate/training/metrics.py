"""A run's log: one JSON object for each step."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from sparsegate.layers.config import LOSSES
from sparsegate.models.storage import reading

METRICS_FILE = "metrics.jsonl"
TENSORBOARD_FOLDER = "tensorboard"

Record = dict[str, Any]


class MetricsLog:
    """Appends to metrics.jsonl and, if asked, to TensorBoard's events.

    Args:
        step: the step of the checkpoint that the run starts from. Later records are dropped: they will be made again.
        size: the bytes that the log had at that checkpoint.
    """

    def __init__(self, folder: Path, step: int, size: int, *, tensorboard: bool) -> None:
        self._path = folder / METRICS_FILE
        self._file = self._path.open("ab", buffering=0)
        self._file.truncate(size)
        self._digest = hashlib.sha256(self._path.read_bytes())
        self._events = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._events = SummaryWriter(str(folder / TENSORBOARD_FOLDER), purge_step=step + 1)

    def write(self, record: Record) -> None:
        line = json.dumps(record).encode() + b"\n"
        self._digest.update(line)
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise OSError(f"Could not write {self._path}: {error}") from error
        if self._events is not None:
            for name, value in record.items():
                if name != "step" and isinstance(value, int | float):
                    self._events.add_scalar(name, value, record["step"])

    def sync(self) -> tuple[int, str]:
        """Put the log on disk, and return its size and its digest."""
        if self._events is not None:
            self._events.flush()
        os.fsync(self._file.fileno())
        return self._path.stat().st_size, self._digest.hexdigest()

    def close(self) -> None:
        self._file.close()
        if self._events is not None:
            self._events.close()


def check_log(folder: Path, size: int, digest: str | None) -> None:
    """Refuse a log whose first `size` bytes are not those that it had at a checkpoint."""
    file = folder / METRICS_FILE
    kept = file.read_bytes()[:size]
    if len(kept) < size:
        raise ValueError(f"{file} is shorter than it was at the checkpoint; restore it to resume.")
    with reading(file):
        if digest not in (None, hashlib.sha256(kept).hexdigest()):
            raise ValueError("it is not the log that the checkpoint was saved with")
        for line in kept.splitlines():
            json.loads(line)


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise ImportError("TensorBoard is not installed; run: pip install 'sparsegate[tensorboard]'")


def read_records(folder: Path) -> list[Record]:
    with (folder / METRICS_FILE).open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def series(records: Iterable[Record], key: str) -> tuple[list[int], list[float]]:
    """Return the steps that have `key`, and its values there."""
    having = [record for record in records if key in record]
    return [record["step"] for record in having], [record[key] for record in having]


def final_mean(records: Sequence[Record], key: str) -> float:
    """Average a figure over the last tenth of a run."""
    return fmean(record[key] for record in records[-max(len(records) // 10, 1) :])


def summarize_step(layers: list[dict[str, Any]]) -> Record:
    """Reduce `Balancer.metrics()` to a few figures: dead experts are summed over layers, and the rest averaged."""
    if not layers:
        return {}
    names = {"dropped": "dropped_share", "unrouted": "unrouted_share"}
    averaged = (
        "max_vio",
        "entropy",
        "dropped",
        "unrouted",
        "logit_rms",
        *(name for name in LOSSES if name in layers[0]),
    )
    means = {names.get(name, name): fmean(layer[name] for layer in layers) for name in averaged}
    return means | {"dead_experts": sum(layer["dead_experts"] for layer in layers)}
