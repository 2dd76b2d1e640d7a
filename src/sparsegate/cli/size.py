"""The `size` command and its display."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sparsegate.cli import display
from sparsegate.cli.arguments import Dtype, Json
from sparsegate.cli.formatting import (
    count,
    digits,
    dollars,
    flops,
    nbytes,
    paragraph,
    parse_count,
    parse_counts,
    table,
)

if TYPE_CHECKING:
    from sparsegate.analysis.sizing import Size
    from sparsegate.analysis.sizing.serving import Serving


def _number(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, parser=parse_count)


def size(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A hub id, a folder, a GGUF file or a config.json. No weights are read.")
    ],
    hardware: Annotated[
        str, Option(metavar="NAME", help="a100, h100, h800, h200, mi300x, or local to measure this machine's CPU.")
    ] = "h100",
    dtype: Dtype = None,
    quantize: Annotated[str | None, Option(metavar="Q", help="Serve it in int8 or int4.")] = None,
    context: Annotated[int | None, Option(metavar="N", help="Tokens in a sequence. Default: 4096 at most.")] = None,
    batches: Annotated[str | None, Option("--batch", metavar="A,B", help="Sequences that decode at once.")] = None,
    devices: Annotated[int | None, Option(metavar="N", help="That share the experts. Default: as few as fit.")] = None,
    efficiency: Annotated[float, Option(metavar="X", help="The share of the rates that serving reaches.")] = 1.0,
    tokens: Annotated[float | None, _number("N", "To train on, as in 14.8T. Default: 20 per active parameter.")] = None,
    utilization: Annotated[float | None, _number("X", "The share of the peak in training. Default: 0.4.")] = None,
    gpu_hours: Annotated[float | None, _number("N", "That a run of --tokens took, to find its utilisation.")] = None,
    price: Annotated[float | None, _number("USD", "For one device and hour.")] = None,
    tflops: Annotated[float | None, _number("X", "A device's dense TFLOP/s, in place of the table's.")] = None,
    bandwidth: Annotated[float | None, _number("GB/S", "Of a device's memory.")] = None,
    memory: Annotated[float | None, _number("GIB", "Of a device.")] = None,
    link: Annotated[float | None, _number("GB/S", "From a device to the others of its node of 8.")] = None,
    network: Annotated[float | None, _number("GB/S", "From a device to other nodes. Default: 50.")] = None,
    json: Json = False,
) -> None:
    """Estimate a model's memory, speed and price from its config."""
    from sparsegate.analysis import sizing

    options: dict[str, Any] = {"dtype": dtype, "quantize": quantize, "context": context, "devices": devices}
    options |= {"batches": None if batches is None else parse_counts(batches), "efficiency": efficiency}
    options |= {"tokens": tokens, "utilization": utilization, "gpu_hours": gpu_hours, "price": price}
    options |= {"tflops": tflops, "bandwidth": bandwidth, "memory": memory, "link": link, "network": network}
    doing = "Measuring this machine" if hardware == "local" else "Counting"
    with display.status(doing):
        result = sizing.size(model, hardware, **{name: value for name, value in options.items() if value is not None})
    display.show_json(asdict(result)) if json else display.show_sections(
        _sections(model, result, gpu_hours is not None)
    )


def _sections(name: str, size: "Size", has_hours: bool) -> Iterator[list[str]]:
    experts = (
        f", {size.moe_layers} with {size.top_k:g} of {size.num_experts:,} experts" if size.moe_layers else ", dense"
    )
    yield [name, paragraph(f"{size.architecture}: {size.layers} layers{experts}")]
    yield ["Parameters", _parameters(size)]
    yield ["Memory and arithmetic", _needs(size)]
    yield [f"Hardware: {size.hardware['name']}", _hardware(size.hardware)]
    if size.serving:
        devices = "1 device" if size.devices == 1 else f"{size.devices} devices"
        heading = f"Serving on {devices}, in {size.precision}, with {size.context:,} tokens of context"
        yield [heading, _decoding(size, size.serving), "", *map(paragraph, _verdicts(size, size.serving))]
    if len(size.expert_parallel) > 1:
        yield ["Expert parallelism", _sharing(size)]
    yield ["Training", table(_training(size, has_hours), "<><")]
    if size.notes:
        yield ["Notes", *(paragraph(note, "  - ") for note in size.notes)]


def _parameters(size: "Size") -> str:
    total, active, routed = size.total_parameters, size.active_parameters, size.routed_parameters
    rows = [
        ("total", total, "sets the memory"),
        ("active", active, f"{active / total:.1%}; sets the arithmetic"),
        ("in routed experts", routed, f"{routed / total:.1%}"),
        ("in one embedding", size.embedding_parameters, "some publishers leave it out of active"),
    ]
    return table(((name, count(value), f"{value:,}", note) for name, value, note in rows if value), "<>><")


def _needs(size: "Size") -> str:
    cache, work = size.cache_bytes_per_sequence, size.flops_per_token
    rows = [(f"weights in {name}", nbytes(value), "") for name, value in size.weight_bytes.items() if value]
    if work:
        attention = "unknown" if work.attention is None else flops(work.attention)
        rows += [
            (
                "key-value cache",
                "unknown" if cache is None else nbytes(cache),
                f"a sequence of {size.context:,} tokens",
            ),
            ("forward, weights", flops(work.weights), "a token"),
            ("forward, attention", attention, "the last token of that sequence"),
            ("training", flops(work.training), "its average token, with the backward pass"),
        ]
    return table(rows, "<><")


def _hardware(device: dict[str, Any]) -> str:
    text = (
        f"{digits(device['tflops'])} TFLOP/s in bf16, {digits(device['bandwidth'])} GB/s and "
        f"{device['memory']:.3g} GiB ({device['source']})."
    )
    for kind, each in device["achieved"].items():
        read, fixed = each["read_share"] * device["bandwidth"], each["layer_seconds"] * 1e3
        tflops = each["compute_share"] * device["fp32_tflops" if kind == "float32" else "tflops"]
        text += (
            f" In {kind} our decoder reaches {digits(tflops)} TFLOP/s and "
            f"{digits(read)} GB/s, plus {fixed:.2f} ms a layer."
        )
    return paragraph(text if device["price"] is None else f"{text} Assumed price: {dollars(device['price'])} an hour.")


def _decoding(size: "Size", serving: "Serving") -> str:
    columns = {
        ("", "batch"): lambda row: f"{row.batch:,}" + ("*" if row.fits is False else " "),
        ("experts", "hit"): lambda row: row.experts_hit and digits(row.experts_hit),
        ("tokens/s", "in all"): lambda row: digits(row.tokens_per_second),
        ("tokens/s", "each"): lambda row: digits(row.tokens_per_second_per_sequence),
        ("vs dense", count(size.total_parameters)): lambda row: _times(row.speed_over_dense_total),
        ("vs dense", f" {count(size.active_parameters)}"): lambda row: _times(row.speed_over_dense_active),
        ("per 1M", "tokens"): lambda row: row.price_per_million_tokens and dollars(row.price_per_million_tokens),
        ("", "bound by"): lambda row: row.bound_by,
    }
    cells = [[*heading, *map(cell, serving.decode)] for heading, cell in columns.items() if cell(serving.decode[0])]
    return table(zip(*cells, strict=True), ">" * (len(cells) - 1) + "<")


def _times(ratio: float | None) -> str | None:
    return None if ratio is None else f"{ratio:.2f}x"


def _verdicts(size: "Size", serving: "Serving") -> Iterator[str]:
    star = "* " if any(row.fits is False for row in serving.decode) else ""
    if serving.max_batch == 0:
        more = " or devices" if size.moe_layers else ""
        yield f"{star}The model does not fit, with one sequence; quantise it, or give it more memory{more}."
    elif serving.max_batch:
        yield f"{star}Memory holds {serving.max_batch:,} such sequences at most."
    if batch := serving.break_even_batch:
        yield (
            f"Sparsity pays in full from a batch of {batch:,}. From there a token costs what its active parameters "
            "do; below it, a step waits for the experts to be read."
        )
    price = serving.prefill_price_per_million_tokens
    cost = f", at {dollars(price)} per 1M" if price else ""
    yield f"Prefill runs at {digits(serving.prefill_tokens_per_second)} tokens/s{cost}."
    if size.efficiency < 1:
        yield f"These figures assume {size.efficiency:.0%} of the hardware's rates, and even load."
    elif not size.hardware["achieved"]:
        yield "These are ceilings, at peak rates and even load; --efficiency scales them."


def _sharing(size: "Size") -> str:
    header = [
        ("", "weights", "training state", "devices that a", "all-to-all", ""),
        ("devices", "on each", "on each", "token reaches", "for a token", ""),
    ]
    rows = [
        (
            f"{each.devices:,}",
            nbytes(each.weight_bytes),
            nbytes(each.training_state_bytes),
            f"{each.devices_reached:.2f}",
            nbytes(each.all_to_all_bytes_per_token),
            "" if each.fits else "does not fit",
        )
        for each in size.expert_parallel
    ]
    return table(header + rows, ">>>>><")


def _training(size: "Size", has_hours: bool) -> Iterator[tuple[str, str, str]]:
    memory, budget = size.training_memory, size.training
    fits = "fits one device" if memory.least_devices == 1 else f"fills {memory.least_devices:,} devices"
    yield "state", nbytes(memory.state_bytes), f"fp32 weights, gradients and AdamW; {fits}"
    if memory.activation_bytes_per_sequence:
        yield "activations", nbytes(memory.activation_bytes_per_sequence), "about, for each sequence, in bf16"
    if budget:
        yield "tokens", count(budget.tokens), flops(budget.flops)
        yield "utilisation", f"{budget.utilization:.1%}", f"of the bf16 peak; {'implied' if has_hours else 'assumed'}"
        yield "device hours", digits(budget.gpu_hours), ""
        if budget.price:
            yield "price", dollars(budget.price), "at the assumed price"
