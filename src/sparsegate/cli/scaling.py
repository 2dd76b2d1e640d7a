"""The `scaling` command and its display."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from sparsegate.cli import display
from sparsegate.cli.arguments import Json
from sparsegate.cli.formatting import count, paragraph, parse_counts, table

if TYPE_CHECKING:
    from sparsegate.analysis.scaling import Prediction, ScalingLaw

_EXPERTS = "1,2,4,8,16,32,64,128,256,512"
_MAX_PREDICTIONS = 100_000


def scaling(
    runs: Annotated[
        list[Path] | None,
        Argument(metavar="RUNS", help="Folders of compare, or CSV files, to fit. Without any, the published law."),
    ] = None,
    router: Annotated[str | None, Option(metavar="NAME", help="s-base, rl-r or hash; or one of the runs'.")] = None,
    parameters: Annotated[
        str | None, Option(metavar="A,B", help="Sizes of the dense model, as in 1.3B,7B. Default: the largest fitted.")
    ] = None,
    experts: Annotated[str, Option(metavar="A,B", help="Experts for each one that a token uses: E / K.")] = _EXPERTS,
    json: Json = False,
) -> None:
    """Predict what more experts would gain, by Clark's scaling law."""
    from sparsegate.analysis.scaling import scaling_law

    sizes, counts = None if parameters is None else parse_counts(parameters), parse_counts(experts)
    if len(sizes or [0]) * len(counts) > _MAX_PREDICTIONS:
        raise ValueError(f"That asks for over {_MAX_PREDICTIONS:,} predictions; give fewer sizes or experts.")
    law = scaling_law(*runs or (), router=router)
    groups = [[law.predict(size, each) for each in counts] for size in sizes or [law.parameter_range[1]]]
    if json:
        display.show_json(asdict(law) | {"predictions": [asdict(each) for group in groups for each in group]})
    else:
        display.show_sections(_sections(law, groups))


def _sections(law: "ScalingLaw", groups: list[list["Prediction"]]) -> Iterator[list[str]]:
    origin = "as published" if law.runs is None else f"fitted to {law.runs} runs"
    yield [f"Clark's scaling law for {law.router}, {origin}", *map(paragraph, _description(law))]
    for group in groups:
        size = group[0].parameters
        yield [f"A dense model of {count(size)} parameters, given experts", _table(group, law.predict(size, 1).loss)]
    if law.notes:
        yield ["Notes", *(paragraph(note, "  - ") for note in law.notes)]


def _description(law: "ScalingLaw") -> Iterator[str]:
    terms = ((law.a, " log N"), (law.b, " log E'"), (law.c, " log N log E'"))
    formula = "".join(f" {'-' if factor < 0 else '+'} {abs(factor):.3g}{term}" for factor, term in terms if factor)
    yield f"log L = {law.d:.4g}{formula}"
    yield f"E' runs from {law.e_start:.3g} for a dense model to {law.e_max:,.0f} for infinitely many experts."
    (low, high), (fewest, most) = law.parameter_range, law.expert_range
    sizes = count(high) if law.a is None else f"{count(low)} to {count(high)}"
    yield f"It rests on runs of {sizes} parameters and {fewest:g} to {most:g} experts."
    if law.rmse is None:
        yield "Each trained on 130B tokens, with top-1 routing in every other layer. Trust ratios more than losses."
    else:
        held_out = "" if law.held_out_rmse is None else f", and {law.held_out_rmse:.4f} on runs held out"
        yield f"Its error in log L is {law.rmse:.4f}{held_out}."
    if law.cutoff:
        far = f", extrapolated {law.cutoff / high:,.0f} times past the largest run" if law.cutoff > high else ""
        yield f"Experts stop helping at {count(law.cutoff)} dense parameters{far}."
    elif law.a is not None:
        yield "The runs show no size at which experts stop helping."


def _table(group: list["Prediction"], dense_loss: float) -> str:
    has_sizes = group[0].effective_parameters is not None
    rows = [("experts", "loss", "vs dense", *(("as good as dense", "gain") if has_sizes else ()), "")]
    for each in group:
        effective = each.effective_parameters
        worth = () if effective is None else (count(effective), f"{effective / each.parameters:.2f}x")
        mark = "extrapolated" if each.extrapolated else ""
        rows.append((f"{each.experts:,.10g}", f"{each.loss:.3f}", f"{each.loss - dense_loss:+.3f}", *worth, mark))
    return table(rows, ">" * (len(rows[0]) - 1) + "<")
