"""The command that shows what the experts do."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sparsegate.cli import display
from sparsegate.cli.arguments import DATA_HELP, Column, Device, Dtype, Json, Model, Quantize
from sparsegate.cli.formatting import table

if TYPE_CHECKING:
    from sparsegate.analysis.inspection import Inspection, Layer

_UNROUTED = "no\nexpert"
# Heading, format, and figure.
_COLUMNS: list[tuple[str, str, Callable[["Layer"], float | None]]] = [
    ("\nMaxVio", ".2f", lambda layer: layer.max_vio),
    ("\nentropy", ".2f", lambda layer: layer.entropy),
    ("\ndead", ".3g", lambda layer: layer.dead_experts),
    (_UNROUTED, ".1%", lambda layer: layer.unrouted),
    ("first choice\nrepeats", ".1%", lambda layer: layer.first_choice_repeat),
    ("by\nchance", ".1%", lambda layer: layer.first_choice_chance_observed),
    ("domains\ndiffer", ".1%", lambda layer: layer.domain_distance),
    ("halves\ndiffer", ".1%", lambda layer: layer.halves_distance),
    ("\nsaturation", ".1%", lambda layer: layer.saturation.share if layer.saturation else None),
]


def inspect(
    model: Model,
    data: Annotated[list[Path], Argument(metavar="DATA", help=f"{DATA_HELP} Each is a domain.")],
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write. Only an earlier page is replaced.")],
    column: Column = None,
    context: Annotated[int | None, Option(metavar="N", help="Tokens in a window, as in eval.")] = None,
    windows: Annotated[int | None, Option(metavar="N", help="Read only the first N windows of each domain.")] = None,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="Another checkpoint of the model, for router saturation.")
    ] = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Show what a model's experts do on text."""
    from sparsegate.analysis import inspection

    running: dict[str, Any] = {"dtype": dtype, "quantize": quantize, "device": device, "against": against}
    reading: dict[str, Any] = {"column": column, "context": context, "windows": windows}
    with display.status("Loading") as progress:
        on_batch = progress("Read {:,} of {:,} tokens")
        result = inspection.inspect(model, data, out, on_batch=on_batch, **reading, **running)
    if json:
        display.show_json({"out": str(out), **result.to_dict()})
    else:
        display.write(f"{_summary(result)}\nPage: {out}\n")


def _summary(result: "Inspection") -> str:
    from sparsegate.analysis.inspection.results import mean_of

    columns = [["", "layer", *(layer.name for layer in result.layers), "mean"]]
    for heading, form, figure in _COLUMNS:
        values = [figure(layer) for layer in result.layers]
        if any(values) if heading == _UNROUTED else mean_of(values) is not None:
            cells = ("-" if value is None else format(value, form) for value in [*values, mean_of(values)])
            columns.append([*heading.split("\n"), *cells])
    return "\n".join(
        [
            *(f"{tokens:>11,} tokens of {name}" for name, tokens in result.domains.items()),
            f"{result.layers[0].num_experts:>11,} experts a layer, {result.mean('experts_per_token'):.3g} a token",
            "",
            table(zip(*columns, strict=True), ">" * len(columns)),
            "",
        ]
    )
