"""The `generate` command and its display."""

import sys
import time
from collections.abc import Iterable
from typing import Annotated

from typer import Argument, Option

from sparsegate.cli.arguments import Device, Dtype, Json, Model, Quantize, Seed


def generate(
    model: Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue, or a message to a chat model.")],
    max_tokens: Annotated[int, Option(metavar="N", help="Stop after this many new tokens.")] = 128,
    temperature: Annotated[float, Option(metavar="X", help="0 takes the likeliest token.")] = 0.8,
    top_p: Annotated[float, Option(metavar="X", help="Sample among the tokens that hold this probability.")] = 0.95,
    seed: Seed = None,
    chat: Annotated[bool | None, Option(help="By default, chat if the model has a chat template.")] = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Continue a prompt, or answer it."""
    from sparsegate.cli import display
    from sparsegate.loading import load
    from sparsegate.models import stream_text

    with display.notes():
        loaded = load(model, dtype, quantize, device=device)
        pieces = stream_text(loaded, prompt, max_tokens, temperature, top_p=top_p, seed=seed, chat=chat)
        _show_stream(pieces, json=json)


def _show_stream(pieces: Iterable[str], *, json: bool) -> None:
    from sparsegate.cli import display

    start, seen = time.perf_counter(), []
    for piece in pieces:
        seen.append(piece)
        if not json:
            display.write(piece)
    speed = len(seen) / (time.perf_counter() - start)
    if json:
        display.show_json({"text": "".join(seen), "tokens": len(seen), "tokens_per_second": speed})
    else:
        display.write("\n")
        print(f"{len(seen)} tokens, {speed:,.1f} tokens/s", file=sys.stderr)
