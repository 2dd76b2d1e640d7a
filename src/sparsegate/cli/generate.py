"""The `generate` command and its display."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sparsegate.cli.arguments import Device, Dtype, Json, Model, Quantize, Seed

if TYPE_CHECKING:
    from sparsegate.models import LanguageModel, Reply, Speed

_PROMPT_HELP = "The text to continue, or a message to a chat model. Several run as a batch. With none, a chat begins."
_PROMPT_TOKENS, _CHAT_TOKENS = 128, 1024


def generate(
    model: Model,
    prompts: Annotated[list[str] | None, Argument(metavar="PROMPT", help=_PROMPT_HELP)] = None,
    max_tokens: Annotated[
        int | None,
        Option(metavar="N", min=0, help=f"End a reply at N tokens: {_PROMPT_TOKENS}, or {_CHAT_TOKENS} in a chat."),
    ] = None,
    temperature: Annotated[float, Option(metavar="X", help="0 takes the likeliest token.")] = 0.8,
    top_p: Annotated[float, Option(metavar="X", help="Sample among the tokens that hold this probability.")] = 0.95,
    seed: Seed = None,
    chat: Annotated[bool | None, Option(help="By default, chat if the model has a chat template.")] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message of a chat.")] = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Continue a prompt, answer it, or chat."""
    from sparsegate.cli import display
    from sparsegate.loading import load
    from sparsegate.models import Chat, stream_batch, stream_text
    from sparsegate.models.replies import is_chat
    from sparsegate.models.sampling import Sampling

    Sampling(temperature, top_p)  # refuses bad values before a load, which may take minutes
    count = (_PROMPT_TOKENS if prompts else _CHAT_TOKENS) if max_tokens is None else max_tokens
    options: dict[str, Any] = {"top_p": top_p, "seed": seed, "system": system}
    with display.notes():
        loaded = load(model, dtype, quantize, device=device)
        if prompts:
            replies = stream_batch(loaded, prompts, count, temperature, chat=chat, **options)
            _warm_up(loaded)
            if len(prompts) == 1 and not json:
                _stream(pieces[0] for pieces in replies)
            texts = replies.finish()
            result = {"text": texts[0], "texts": texts, **_figures(sum(map(len, replies.ids)), replies.speed)}
            if len(prompts) > 1 and not json:
                display.write("\n".join(f"> {prompt}\n{text}\n" for prompt, text in zip(prompts, texts, strict=True)))
            _report(result)
            if max_tokens is None and count in map(len, replies.ids):
                print(f"A reply was cut off at {count} tokens; --max-tokens allows more.", file=sys.stderr)
        elif is_chat(loaded, chat, system):
            result = _converse(loaded, Chat(loaded, count, temperature, **options).send, json)
        else:
            result = _converse(
                loaded, lambda line: stream_text(loaded, line, count, temperature, chat=False, **options), json
            )
    if json:
        display.show_json(result)


def _warm_up(model: "LanguageModel") -> None:
    """Load the kernels, so that the reported speeds are the model's."""
    import torch

    from sparsegate.models.running import device_of

    model.generate(torch.zeros(1, 2, dtype=torch.int64, device=device_of(model)), 3)


def _converse(model: "LanguageModel", send: Callable[[str], "Reply"], json: bool) -> dict[str, Any]:
    """Reply to each line of stdin. At a terminal, Ctrl-C ends a reply, and a refused line does not end the chat."""
    from sparsegate.cli import display

    at_terminal, turns = sys.stdin.isatty(), []
    _warm_up(model)
    for line in _typed_lines() if at_terminal else _piped_lines():
        if not line.strip():
            continue
        try:
            reply = send(line.rstrip("\r\n"))
        except (ValueError, MemoryError) as error:
            if not at_terminal:
                raise
            print(f"Error: {display.printable(str(error))}", file=sys.stderr)
            continue
        with suppress(*[KeyboardInterrupt] * at_terminal):
            reply.finish() if json else _stream(reply)
        turns.append({"text": reply.text, **_figures(len(reply.ids), reply.speed)})
        _report(turns[-1])
    if not turns and not at_terminal:
        raise ValueError("There is no prompt; give one as an argument, or a message on each line of stdin.")
    return {"text": turns[-1]["text"] if turns else "", "turns": turns}


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # a prompt with such bytes is then refused by name
    return (line.removeprefix("\ufeff") for line in sys.stdin)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  # gives `input` line editing and history

    print("Type a message. Ctrl-C stops a reply, and Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
    print(file=sys.stderr)


def _stream(pieces: Iterator[str]) -> None:
    from sparsegate.cli import display

    try:
        for piece in pieces:
            display.write(piece)
    finally:
        display.write("\n")


def _figures(tokens: int, speed: "Speed") -> dict[str, Any]:
    return {
        "tokens": tokens,
        "prompt_tokens": speed.prefill_tokens,
        "prefill_tokens_per_second": speed.prefill_tokens_per_second,
        "decode_tokens_per_second": speed.decode_tokens_per_second,
    }


def _report(figures: dict[str, Any]) -> None:
    def describe(count: str, phase: str) -> str:
        rate = figures[f"{phase}_tokens_per_second"]
        return f"{phase} {figures[count]:,} tokens" + ("" if rate is None else f" at {rate:,.1f} tokens/s")

    print(f"{describe('prompt_tokens', 'prefill')}, {describe('tokens', 'decode')}", file=sys.stderr)
