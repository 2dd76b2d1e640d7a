"""The commands that write a model in another form."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from sparsegate.cli import display
from sparsegate.cli.arguments import Column, Device, Dtype, Json, Model, OptionalData, Out, Quantize
from sparsegate.cli.formatting import nbytes

if TYPE_CHECKING:
    from sparsegate.surgery import Pruning

Native = Annotated[bool, Option("--native", help="Keep a model of ours in our format, and not that of transformers.")]

_NAMED_EXPERTS = 16
_WROTE = "Wrote {:,} of {:,} bytes"


def quantize(
    model: Model,
    out: Out,
    kind: Annotated[str, Option("--quantize", metavar="Q", help="int8 or int4.")] = "int8",
    json: Json = False,
) -> None:
    """Store a model in 8 or 4 bits."""
    from sparsegate import checkpoints

    with display.status("Reading") as progress:
        checkpoints.quantize(model, out, kind, on_progress=progress(_WROTE))
    _show(out, json=json)


def export(model: Model, out: Out, dtype: Dtype = None, json: Json = False) -> None:
    """Write a model as a checkpoint of transformers."""
    from sparsegate import checkpoints

    with display.status("Reading") as progress:
        checkpoints.export(model, out, dtype, on_progress=progress(_WROTE))
    _show(out, json=json)


def upcycle(
    model: Model,
    out: Out,
    experts: Annotated[int | None, Option(metavar="E", help="Experts in a layer. Default: 8 x G.")] = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Experts for a token. Default: 2 x G.")] = None,
    every: Annotated[int, Option(metavar="N", help="Make only every N-th layer sparse.")] = 1,
    granularity: Annotated[int, Option(metavar="G", help="Cut each copy of a block into G experts.")] = 1,
    seed: Annotated[int, Option(metavar="S", help="Of the routers' weights.")] = 0,
    native: Native = False,
    json: Json = False,
) -> None:
    """Turn a dense model into an MoE with the same logits."""
    from sparsegate import surgery

    shape: dict[str, Any] = {"experts": experts, "top_k": top_k, "every": every, "granularity": granularity}
    with display.status("Reading") as progress:
        result = surgery.upcycle(model, out, **shape, seed=seed, native=native, on_progress=progress(_WROTE))
    summary = (
        f"{len(result.sparse_layers)} layers of {result.experts} experts, {result.top_k} for a token: "
        f"{result.total_parameters:,} parameters, {result.active_parameters:,} active\n"
    )
    _show(out, summary, asdict(result), json=json)


def prune(
    model: Model,
    out: Out,
    data: OptionalData = None,
    column: Column = None,
    remove: Annotated[float | None, Option(metavar="X", help="The share of experts to remove. Default: 0.25.")] = None,
    keep: Annotated[int | None, Option(metavar="E", help="Instead, the experts to keep in a layer.")] = None,
    by: Annotated[str, Option(metavar="NAME", help="energy, contribution, mean or frequency.")] = "energy",
    tokens: Annotated[int, Option(metavar="N", help="Tokens to draw from DATA; a quarter are held out.")] = 32_768,
    context: Annotated[
        int | None, Option(metavar="N", help="Tokens in a window. Default: the model's, to 512.")
    ] = None,
    seed: Annotated[int, Option(metavar="S", help="Of the draw.")] = 0,
    dtype: Dtype = None,
    quantize: Quantize = None,
    device: Device = "auto",
    native: Native = False,
    json: Json = False,
) -> None:
    """Remove the experts that contribute least on some text."""
    from sparsegate import surgery

    choice: dict[str, Any] = {"remove": remove, "keep": keep, "by": by, "tokens": tokens, "context": context}
    running: dict[str, Any] = {"dtype": dtype, "quantize": quantize, "device": device}
    with display.status("Loading") as progress:
        running |= {"on_tokens": progress("Read {:,} of {:,} tokens"), "on_progress": progress(_WROTE)}
        result = surgery.prune(model, out, data or [], **choice, column=column, seed=seed, native=native, **running)
    _show(out, _describe(result), asdict(result), json=json)


def _describe(result: "Pruning") -> str:
    text = f"{result.held_out_tokens:,} held-out tokens" if result.held_out_tokens else "the same text"
    lines = [
        f"Kept {result.experts} of {result.experts_before} experts in each of {len(result.layers)} layers, "
        f"{result.top_k} for a token, scored on {result.scoring_tokens:,} tokens",
        f"Loss on {text}: {result.loss_before:.4f} before, {result.loss_after:.4f} after",
    ]
    if unknown := [layer for layer in result.layers if layer.unvisited]:
        lines.append("The text never visited these experts, so they rank last; other text may need them:")
    for layer in unknown:
        more = len(layer.unvisited) - _NAMED_EXPERTS
        named = ", ".join(map(str, layer.unvisited[:_NAMED_EXPERTS]))
        lines.append(f"  layer {layer.layer}: {named}" + (f" and {more} more (see --json)" if more > 0 else ""))
    return "".join(f"{line}\n" for line in lines)


def _show(out: Path, summary: str = "", figures: dict[str, Any] | None = None, *, json: bool) -> None:
    size = sum(file.stat().st_size for file in out.iterdir() if file.is_file())
    if json:
        display.show_json({"out": str(out), "bytes": size, **(figures or {})})
    else:
        display.write(f"{summary}Model: {out} ({nbytes(size)})\n")
