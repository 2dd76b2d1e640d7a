"""The commands and their arguments."""

import atexit
import gc
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sparsegate.cli import convert, display
from sparsegate.cli.arguments import DATA_HELP, Column, Device, Dtype, Json, Model, OptionalData, Out, Quantize, Seed
from sparsegate.cli.generate import generate
from sparsegate.cli.inspect import inspect
from sparsegate.cli.scaling import scaling
from sparsegate.cli.size import size

app = typer.Typer(
    help="Train, run, inspect and size Mixture-of-Experts language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Size = Annotated[str | None, Option(metavar="NAME", help="tiny (the default), small, base or large.")]
Steps = Annotated[int | None, Option(metavar="N", help="Optimiser steps.")]
Config = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of settings. Options override it.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, as in --set moe.top_k=2. Repeatable.")
]
Resume = Annotated[bool, Option("--resume", help="Continue from the last checkpoint in DIR, if there is one.")]


@app.callback()
def _before_any_command() -> None:
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    """Python ends by searching all of torch's objects for cycles, which takes most of a second.

    A library bound with nanobind, as Triton is, needs that search: it would report each of its objects as a leak.
    """
    if not any(kind.__module__ == "nanobind" for kind in object.__subclasses__()):
        gc.freeze()


@app.command()
def train(
    out: Out,
    data: OptionalData = None,
    column: Column = None,
    preset: Annotated[str | None, Option(metavar="P", help="A routing method, such as deepseek-v3, or dense.")] = None,
    size: Size = None,
    steps: Steps = None,
    seed: Seed = None,
    config: Config = None,
    assignments: Assignments = None,
    tokenizer: Annotated[str | None, Option(metavar="FILE", help="Use this tokenizer.json; do not train one.")] = None,
    from_model: Annotated[str | None, Option("--from", metavar="MODEL", help="Fine-tune this model.")] = None,
    lora: Annotated[int | None, Option(metavar="RANK", help="With --from, train LoRA adapters only.")] = None,
    quantize: Annotated[str | None, Option(metavar="Q", help="With --lora, hold the base in int8 or int4.")] = None,
    freeze: Annotated[list[str] | None, Option(metavar="PART", help="router or experts. Repeatable.")] = None,
    tensorboard: Annotated[bool | None, Option("--tensorboard", help="Also write TensorBoard events.")] = None,
    expert_parallel: Annotated[
        int | None, Option(metavar="N", help="Under torchrun, spread the experts over N ranks. Default: the most.")
    ] = None,
    resume: Resume = False,
    json: Json = False,
) -> None:
    """Train a language model, or fine-tune one."""
    from sparsegate import training
    from sparsegate.parallel.world import World

    options = {"preset": preset, "size": size, "steps": steps, "seed": seed, "tokenizer": tokenizer, "column": column}
    tuning = {"from_model": from_model, "lora": lora, "quantize": quantize, "freeze": freeze}
    settings = _settings(
        config, assignments, **options, **tuning, tensorboard=tensorboard, expert_parallel=expert_parallel
    )
    if World.launched_rank():  # rank 0 speaks for all
        with display.notes(shown=False):
            training.train(data or [], out, settings, resume=resume)
        return
    with display.training_progress() as on_step:
        result = training.train(data or [], out, settings, resume=resume, on_step=on_step)
    display.show_json(asdict(result)) if json else display.show_run(result)


@app.command()
def compare(
    out: Out,
    data: OptionalData = None,
    column: Column = None,
    presets: Annotated[str, Option(metavar="A,B", help="The presets to train, beside a dense baseline.")] = "",
    size: Size = None,
    steps: Steps = None,
    seed: Seed = None,
    config: Config = None,
    assignments: Assignments = None,
    resume: Resume = False,
    json: Json = False,
) -> None:
    """Train several presets on the same tokens at equal active FLOPs."""
    from sparsegate import training

    settings = _settings(config, assignments, size=size, steps=steps, seed=seed, column=column)
    names = presets.replace(",", " ").split()
    with display.training_progress() as on_step:
        result = training.compare(data or [], out, names, settings, resume=resume, on_step=on_step)
    display.show_json(asdict(result)) if json else display.show_comparison(result)


app.command()(generate)


@app.command("eval")
def evaluate(
    model: Model,
    data: Annotated[list[Path], Argument(metavar="DATA", help=DATA_HELP)],
    column: Column = None,
    context: Annotated[
        int | None, Option(metavar="N", help="Tokens in a window. Default: the model's, to 1024.")
    ] = None,
    windows: Annotated[int | None, Option(metavar="N", help="Score only the first N windows.")] = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Measure a model's loss on text."""
    from sparsegate import training
    from sparsegate.data import check_paths, check_windows
    from sparsegate.loading import load

    check_paths(data)  # before a download that may take minutes
    check_windows(context, windows)
    with display.status("Loading") as progress:
        loaded = load(model, dtype, quantize, device=device)
        result = training.evaluate(loaded, data, context, windows, progress("Scored {:,} tokens"), column=column)
    display.show_json(asdict(result)) if json else display.show_evaluation(result)


app.command()(inspect)
app.command()(size)
app.command()(scaling)
app.command()(convert.quantize)
app.command()(convert.export)
app.command()(convert.upcycle)
app.command()(convert.prune)


def _settings(config: Path | None, assignments: list[str] | None, **options: Any) -> dict[str, Any]:
    from sparsegate.training import read_settings

    return read_settings(config, assignments or []) | {
        key: value for key, value in options.items() if value is not None
    }
