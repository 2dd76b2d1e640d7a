"""Several routing methods and a dense baseline, on the same tokens at the same cost per token."""

import logging
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any

from sparsegate.data import Corpus, Paths
from sparsegate.models import Tokenizer
from sparsegate.models.storage import write_json
from sparsegate.parallel.world import World
from sparsegate.training.folders import COMPARISON_FILE, TOKENS_FOLDER, RunSpec, claim
from sparsegate.training.loop import Progress
from sparsegate.training.metrics import Record, final_mean, read_records, series
from sparsegate.training.run import check_environment, prepare_tokens, train
from sparsegate.training.settings import DENSE, PRESET_NAMES, Settings, overlay

log = logging.getLogger(__name__)

PLOT_FILE = "comparison.png"
RESULTS_FILE = "results.json"

# These decide which tokens a run reads and is scored on.
_SHARED = ("column", "context", "batch_size", "steps", "valid_tokens", "vocab_size", "tokenizer")
# Presets bring their papers' activations, which are no part of a routing method. The dense baseline has this one.
_COMMON_EXPERTS = {"moe": {"activation": "swiglu"}}
_RESULTS = "*/*.safetensors"
_NAME = re.compile(r"\w[\w.+=-]{0,63}")
_FIGURES = (
    *("valid_loss", "train_loss", "steps_to_dense_loss", "seconds_to_dense_loss", "tokens_per_second"),
    *("max_vio", "max_over_mean_load", "dead_experts", "dropped_share", "logit_rms"),
)


@dataclass(frozen=True)
class Comparison:
    """`runs` holds one dict for each run; docs/training.md describes the keys."""

    runs: list[dict[str, Any]]
    out: str
    plot: str


def compare(
    data: Paths,
    out: str | PathLike[str],
    presets: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    *,
    resume: bool = False,
    on_step: Callable[[Progress], None] = lambda progress: None,
) -> Comparison:
    """Train a dense baseline, each preset and each variant, one after another, into folders under `out`.

    Args:
        settings: as for `train`, for all runs. Under "variants", each name maps to the settings that its run overrides.
        resume: keep the finished runs and continue the rest. Presets and variants may be added.
    """
    if (ranks := World.launched_size()) > 1:
        raise ValueError(f"compare runs in one process, not {ranks}; start it without torchrun, or train each run.")
    folder = Path(out)
    spec = RunSpec.of(data, overlay({"variants": {name: {"preset": name} for name in presets}}, settings or {}))
    with claim(folder, COMPARISON_FILE, _RESULTS, resume=resume):
        if resume and (folder / COMPARISON_FILE).exists():
            spec = _continued(folder, spec)
        else:
            spec.settings = overlay(_COMMON_EXPERTS, spec.settings)
            shutil.rmtree(folder / TOKENS_FOLDER, ignore_errors=True)
        given = _runs(spec.settings)
        runs = {name: _checked(name, values) for name, values in given.items()}
        first = next(iter(runs.values()))
        for name, run in runs.items():
            _check_same_tokens(first, run, f"The run {name}")
        spec.write(folder / COMPARISON_FILE)
        prepare_tokens(folder / TOKENS_FOLDER, spec.data, first)

        errors = {}
        for number, (name, values) in enumerate(given.items(), start=1):
            log.info("Run %d of %d: %s", number, len(given), name)
            try:
                train(spec.data, folder / name, values, resume=resume, on_step=on_step, tokens=folder / TOKENS_FOLDER)
            except FloatingPointError as error:  # that a method diverges is a result
                log.warning("%s", error)
                errors[name] = str(error)

        finished = {name: read_records(folder / name) for name in runs if name not in errors}
        vocab_size = Tokenizer.load(folder / TOKENS_FOLDER).vocab_size
        rows = [
            _describe(name, run, vocab_size, errors.get(name))
            | _measure(finished.get(name), _target(run, runs, finished))
            for name, run in runs.items()
        ]
        if not finished:
            raise FloatingPointError("Every run diverged. Try a lower learning_rate.")
        from sparsegate.training.plots import plot_comparison  # Matplotlib takes a second to import

        plot_comparison(finished, folder / PLOT_FILE)
        write_json(folder / RESULTS_FILE, {"runs": rows})
        return Comparison(rows, str(folder), str(folder / PLOT_FILE))


def _runs(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Give each run's own settings, with a dense baseline first unless there is one."""
    common = {key: value for key, value in settings.items() if key != "variants"}
    variants = settings["variants"]
    if not isinstance(variants, Mapping) or not all(isinstance(each, Mapping) for each in variants.values()):
        raise ValueError("variants must hold a table of settings for each name, such as [variants.fine].")
    if not variants:
        raise ValueError("There is nothing to compare; give --presets A,B or [variants.NAME] tables in --config.")
    runs = {
        name: overlay(common | ({"preset": name} if name in PRESET_NAMES else {}), changes)
        for name, changes in variants.items()
    }
    if DENSE not in runs and all(run.get("preset") != DENSE for run in runs.values()):
        runs = {DENSE: common | {"preset": DENSE}} | runs
    taken = {TOKENS_FOLDER, PLOT_FILE, RESULTS_FILE, COMPARISON_FILE}
    for name, run in runs.items():
        if not _NAME.fullmatch(name) or name.lower() in taken:
            raise ValueError(f"{name!r} cannot name a run's folder; use another, of letters, digits and - _ . + =")
        taken.add(name.lower())
        if run.get("preset") == DENSE and "moe" not in variants.get(name, {}):
            run.pop("moe", None)
    return runs


def _checked(name: str, values: Mapping[str, Any]) -> Settings:
    try:
        settings = Settings.of(values)
    except ValueError as error:
        raise ValueError(f"In the run {name}: {error}") from None
    if settings.from_model is not None:
        raise ValueError("compare trains new models; to fine-tune one, use train --from.")
    check_environment(settings)
    return settings


def _check_same_tokens(first: Settings, other: Settings, who: str) -> None:
    for name in _SHARED:
        if getattr(other, name) != getattr(first, name):
            raise ValueError(
                f"{who} has {name}={getattr(other, name)!r}, not {getattr(first, name)!r}. All runs of a comparison "
                "read the same tokens; to change that, start another."
            )


def _continued(folder: Path, asked: RunSpec) -> RunSpec:
    stored = RunSpec.read(folder / COMPARISON_FILE)
    spec = stored.under(asked)
    if not (Corpus.exists(folder / TOKENS_FOLDER) or any(folder.glob(_RESULTS))):
        return spec
    spec.check_same_data(stored, folder)
    now = _runs(spec.settings)
    for name, values in _runs(stored.settings).items():
        if name in now:
            before, after = Settings.of(values), _checked(name, now[name])
            _check_same_tokens(before, after, "The resumed comparison")
            after.check_continues(before, folder / name)
    return spec


def _target(run: Settings, runs: Mapping[str, Settings], finished: Mapping[str, list[Record]]) -> float | None:
    """Return the final loss of the first dense run, or of the first with the same seed if there is one."""
    dense = sorted((name for name in finished if runs[name].preset == DENSE), key=lambda n: runs[n].seed != run.seed)
    return finished[dense[0]][-1]["valid_loss"] if dense else None


def _describe(name: str, settings: Settings, vocab_size: int, error: str | None) -> dict[str, Any]:
    config = settings.decoder_config(vocab_size, settings.context)
    return {
        "name": name,
        "preset": settings.preset,
        "seed": settings.seed,
        **{key: getattr(config.moe, key, None) for key in ("num_experts", "top_k", "d_expert", "sees_later_tokens")},
        "total_parameters": config.total_parameters,
        "active_parameters": config.active_parameters,
        "error": error,
    }


def _measure(records: list[Record] | None, target: float | None) -> dict[str, Any]:
    figures: dict[str, Any] = dict.fromkeys(_FIGURES)
    if records is None:
        return figures
    last = records[-1]
    figures |= {key: last[key] for key in ("valid_loss", "tokens_per_second")} | {
        "train_loss": final_mean(records, "loss")
    }
    if target is not None and (steps := steps_to_reach(*series(records, "valid_loss"), target)) is not None:
        seconds = steps / last["step"] * last["tokens"] / last["tokens_per_second"]
        figures |= {"steps_to_dense_loss": steps, "seconds_to_dense_loss": seconds}
    if layers := last.get("layers"):
        max_vio = fmean(layer["max_vio"] for layer in layers)
        figures |= {"max_vio": max_vio, "max_over_mean_load": max_vio + 1}
        figures |= {"dead_experts": sum(layer["dead_experts"] for layer in layers)}
        figures |= {key: final_mean(records, key) for key in ("dropped_share", "logit_rms")}
    return figures


def steps_to_reach(steps: Sequence[int], losses: Sequence[float], target: float) -> float | None:
    """Find where a curve first comes down to `target`, along straight lines between its points."""
    after = next((i for i, loss in enumerate(losses) if loss <= target), None)
    if not after:
        return None if after is None else steps[0]
    share = (losses[after - 1] - target) / (losses[after - 1] - losses[after])
    return steps[after - 1] + share * (steps[after] - steps[after - 1])
