"""The commands that write a model in another form."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sparsegate.cli.arguments import Dtype, Json, Model, Out


def quantize(
    model: Model,
    out: Out,
    kind: Annotated[str, Option("--quantize", metavar="Q", help="int8 or int4.")] = "int8",
    json: Json = False,
) -> None:
    """Store a model in 8 or 4 bits."""
    from sparsegate import checkpoints
    from sparsegate.cli import display

    with display.notes(), display.writing_progress() as on_progress:
        checkpoints.quantize(model, out, kind, on_progress=on_progress)
    _show(out, json=json)


def export(model: Model, out: Out, dtype: Dtype = None, json: Json = False) -> None:
    """Write a model as a checkpoint of transformers."""
    from sparsegate import checkpoints
    from sparsegate.cli import display

    with display.notes(), display.writing_progress() as on_progress:
        checkpoints.export(model, out, dtype, on_progress=on_progress)
    _show(out, json=json)


def _show(out: Path, *, json: bool) -> None:
    from sparsegate.cli import display

    size = sum(file.stat().st_size for file in out.iterdir() if file.is_file())
    if json:
        display.show_json({"out": str(out), "bytes": size})
    else:
        display.write(f"Model: {out} ({size / 2**20:,.1f} MiB)\n")
