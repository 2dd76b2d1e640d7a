"""The runs that a scaling law is fitted to: read from `compare` or a CSV file, and narrowed to one router."""

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from sparsegate.textfiles import open_text

MAX_CHARACTERS = 64 << 20
MAX_RUNS = 10_000
_RESULTS_FILE = "results.json"
_NEAR = 1.25  # a run of `compare` is this close in active parameters to its dense baseline

# Each column by its names, of which the first that a file has is taken. The last ones are those of Clark et al.
_COLUMNS = {
    "parameters": ("parameters", "dense_parameters", "dense_parameter_count", "active_parameters"),
    "experts": ("experts", "num_experts"),
    "loss": ("loss", "valid_loss", "loss_validation"),
    "router": ("router", "preset", "router_type"),
    "top_k": ("top_k", "k"),
    "frequency": ("routing_frequency",),
    "run": ("run", "hyper_id"),
    "step": ("step",),
}
_REQUIRED = ("parameters", "experts", "loss")


@dataclass(frozen=True)
class Run:
    """One trained model.

    Attributes:
        parameters: of the dense model that costs as much for a token.
        experts: for each one that a token uses, so E / K. A dense model has 1.
        top_k, frequency: K, and the share of the layers that are routed. The law holds them fixed.
    """

    parameters: float
    experts: float
    loss: float
    router: str = "runs"
    top_k: float = 1
    frequency: float = 1

    def __post_init__(self) -> None:
        for name, low, high in (("parameters", 1e3, 1e15), ("experts", 1, 1e9), ("loss", 1e-6, 1e6)):
            if not low <= (value := getattr(self, name)) <= high:
                raise ValueError(f"{name}={value:g} is outside {low:g} to {high:g}")


def plain_name(name: str) -> str:
    """So that S-Base, s_base and sbase are one."""
    return re.sub(r"[\W_]", "", name).lower()


def read_runs(source: str | PathLike[str]) -> list[Run]:
    """Read a folder of `compare`, its results.json or its `--json` output; or a CSV file, which may be gzipped."""
    file = Path(source) / _RESULTS_FILE if Path(source).is_dir() else Path(source)
    if not file.exists():
        raise FileNotFoundError(f"{file} does not exist; give the folder of a finished `compare`, or a CSV file.")
    try:
        with open_text(file) as handle:
            text = handle.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"it is over {MAX_CHARACTERS >> 20} MiB; keep the last row of each run")
        return _from_comparison(json.loads(text)) if text.lstrip().startswith("{") else list(_from_csv(text))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{file} cannot be read as runs: {error}.") from error


def select(runs: Sequence[Run], router: str | None) -> tuple[str, list[Run], list[str]]:
    """One router's name, those of its runs and the dense ones that differ only in size and experts, and notes."""
    if len(runs) > MAX_RUNS:
        raise ValueError(f"There are {len(runs):,} runs, past the limit of {MAX_RUNS:,}; give one row for each run.")
    names = {plain_name(run.router): run.router for run in runs if run.experts > 1}
    if not names:
        raise ValueError("No run with a loss has more experts than a token uses; add some to the dense ones.")
    if (router is None and len(names) > 1) or (router is not None and plain_name(router) not in names):
        raise ValueError(f"The law is for one router; choose router among {', '.join(sorted(names.values()))}.")
    key = plain_name(router) if router else next(iter(names))
    routed = [run for run in runs if run.experts > 1 and plain_name(run.router) == key]
    (top_k, frequency), _ = Counter((run.top_k, run.frequency) for run in routed).most_common(1)[0]
    kept = [run for run in routed if (run.top_k, run.frequency) == (top_k, frequency)]
    # Clark et al. give a top_k above 1 to dense models that they have widened.
    dense = [run for run in runs if run.experts == 1 and run.top_k in (1, top_k)]
    notes = []
    if left := len(routed) - len(kept):
        layers = f" and {frequency:.0%} of the layers routed" if len({run.frequency for run in routed}) > 1 else ""
        notes.append(f"The fit takes the runs with top_k={top_k:g}{layers}, as most have, and leaves out {left}.")
    return names[key], dense + kept, notes


def _from_comparison(results: Mapping[str, Any]) -> list[Run]:
    try:
        rows = [row for row in results["runs"] if row["valid_loss"] is not None]  # the others diverged
        dense = [row["active_parameters"] for row in rows if row["num_experts"] is None]
        runs = []
        for row in rows:
            # Active parameters grow with the router. The law wants those of the dense model.
            active, top_k = row["active_parameters"], row["top_k"] or 1
            near = [size for size in dense if 1 / _NEAR < active / size < _NEAR]
            size = min(near, key=lambda size: abs(size - active), default=active)
            runs.append(Run(size, (row["num_experts"] or 1) / top_k, row["valid_loss"], str(row["preset"]), top_k))
    except (KeyError, TypeError, ZeroDivisionError):
        raise ValueError("it is JSON, but not the results of `compare`") from None
    return runs


def _from_csv(text: str) -> Iterator[Run]:
    lines = text.strip().splitlines()
    header = lines[0] if lines else ""
    reader = csv.DictReader(lines, delimiter=max(",;\t", key=header.count), skipinitialspace=True)
    found = {plain_name(name): name for name in reader.fieldnames or ()}
    columns = {
        role: found[name] for role, names in _COLUMNS.items() for name in map(plain_name, names[::-1]) if name in found
    }
    if missing := [role for role in _REQUIRED if role not in columns]:
        raise ValueError(f"it has no column of {missing[0]}; its first line must name {', '.join(_REQUIRED)}")
    if "step" in columns and "run" not in columns:
        raise ValueError("it has a column of steps and none of runs; add one named run, or drop the steps")
    last: dict[Any, tuple[float, Run]] = {}
    for row in reader:
        cells = {role: cell for role, name in columns.items() if (cell := (row[name] or "").strip())}
        try:
            if None in row:
                raise ValueError("there are more cells than columns; quote any that holds a comma")
            if "loss" not in cells or math.isnan(_number(cells, "loss")):  # not scored, or diverged
                continue
            step, key = _number(cells, "step", 0), cells.get("run") if "step" in columns else reader.line_num
            if key not in last or step >= last[key][0]:
                last[key] = step, _run(cells)
        except ValueError as error:
            raise ValueError(f"in line {reader.line_num}, {error}") from None
    yield from (run for _, run in last.values())


def _run(cells: Mapping[str, str]) -> Run:
    experts, top_k = _number(cells, "experts", 1) or 1, _number(cells, "top_k", 1) or 1
    if top_k < 1 or top_k > experts > 1:
        raise ValueError(f"top_k={top_k:g} is not between 1 and the {experts:g} experts")
    return Run(
        _number(cells, "parameters"),
        experts / top_k if experts > 1 else experts,
        _number(cells, "loss"),
        cells.get("router", Run.router),
        top_k,
        _number(cells, "frequency", 1),
    )


def _number(cells: Mapping[str, str], role: str, default: float | None = None) -> float:
    if role not in cells and default is not None:
        return default
    try:
        return float(cells.get(role, ""))
    except ValueError:
        raise ValueError(f"{role}={cells.get(role, '')!r:.40} is not a number such as 2.5, 64 or 1.3e9") from None
