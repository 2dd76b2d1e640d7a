"""The `generate` command and its display."""

import io
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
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
    temperature: Annotated[float | None, Option(metavar="X", help="0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(metavar="N", help="Sample among the N likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, Option(metavar="X", help="Sample among the tokens that hold this probability.")
    ] = None,
    min_p: Annotated[float | None, Option(metavar="X", help="Leave out tokens under this share of the best.")] = None,
    repetition_penalty: Annotated[float | None, Option(metavar="X", help="Above 1, repeats are less likely.")] = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End a reply before this. Repeatable.")] = None,
    seed: Seed = None,
    chat: Annotated[bool | None, Option(help="By default, chat if the model has a chat template.")] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message of a chat.")] = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Continue a prompt, answer it, or chat. The model's generation config gives the defaults for sampling."""
    from sparsegate.cli import display
    from sparsegate.loading import load
    from sparsegate.models import Chat, Sampling, stream_text
    from sparsegate.models.generation import is_chat
    from sparsegate.models.running import tokenizer_of

    given: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p, "seed": seed}
    given |= {"repetition_penalty": repetition_penalty, "stop": stop or None}
    given = {name: value for name, value in given.items() if value is not None}
    Sampling(**given)  # refuses bad values before a load, which may take minutes
    with display.notes():
        loaded = load(model, dtype, quantize, device=device)
        stated = tokenizer_of(loaded).sampling
        usual = stated.get("max_new_tokens") or (_PROMPT_TOKENS if prompts else _CHAT_TOKENS)
        count = usual if max_tokens is None else max_tokens
        cap = count if max_tokens is None else None
        options = {**_default_sampling(stated), **given, "max_new_tokens": count, "system": system}
        _warm_up(loaded)
        if prompts:
            result = _answer(loaded, prompts, json, cap, chat=chat, **options)
        elif is_chat(loaded, chat, system):
            result = _converse(Chat(loaded, **options).send, json, cap)
        else:
            result = _converse(partial(stream_text, loaded, chat=False, **options), json, cap)
    if json:
        display.show_json(result)


def _default_sampling(stated: Mapping[str, Any]) -> dict[str, Any]:
    """Ours, unless the model's generation config says how to sample. The engine reads the rest of that."""
    if stated.get("do_sample") is False:
        return {"temperature": 0.0}
    if stated.get("do_sample") or {"temperature", "top_k", "top_p", "min_p"} & stated.keys():
        return {"temperature": 1.0 if stated.get("temperature") is None else stated["temperature"]}
    return {"temperature": 0.8, "top_p": 0.95}


def _answer(model: "LanguageModel", prompts: list[str], json: bool, cap: int | None, **options: Any) -> dict[str, Any]:
    from sparsegate.cli import display
    from sparsegate.models import stream_batch

    replies = stream_batch(model, prompts, **options)
    if len(prompts) == 1 and not json:
        _stream(pieces[0] for pieces in replies)
    texts, reasons = replies.finish(), replies.finish_reasons
    if len(prompts) > 1 and not json:
        display.write("\n".join(f"> {prompt}\n{text}\n" for prompt, text in zip(prompts, texts, strict=True)))
    figures = _report(replies.ids, replies.speed, cap)
    return {"text": texts[0], "finish_reason": reasons[0], "texts": texts, "finish_reasons": reasons, **figures}


def _warm_up(model: "LanguageModel") -> None:
    """Load the kernels and capture a step, so that the reported speeds are the model's."""
    from sparsegate.models import Engine, Replies, Sampling

    Engine.of(model).frozen = True
    Replies(model, [[0, 0]], 2, Sampling(), end_ids=()).finish()
    Engine.of(model).clear_prefixes()


def _converse(send: Callable[[str], "Reply"], json: bool, cap: int | None) -> dict[str, Any]:
    """Reply to each line of stdin. At a terminal, Ctrl-C ends a reply, and a refused line does not end the chat."""
    from sparsegate.cli import display

    at_terminal, turns = sys.stdin.isatty(), []
    for line in _typed_lines() if at_terminal else _piped_lines():
        if not line.strip():
            continue
        try:
            reply = send(line.rstrip("\r\n"))
            with suppress(*[KeyboardInterrupt] * at_terminal):
                reply.finish() if json else _stream(reply)
        except (ValueError, MemoryError) as error:
            if not at_terminal:
                raise
            print(f"Error: {display.printable(str(error))}", file=sys.stderr)
            continue
        reply.close()
        figures = _report([reply.ids], reply.speed, cap)
        turns.append({"text": reply.text, "finish_reason": reply.finish_reason, **figures})
    if not turns and not at_terminal:
        raise ValueError("There is no prompt; give one as an argument, or a message on each line of stdin.")
    last = turns[-1] if turns else {}
    return {"text": last.get("text", ""), "finish_reason": last.get("finish_reason"), "turns": turns}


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


def _report(replies: list[list[int]], speed: "Speed", cap: int | None) -> dict[str, Any]:
    """Print the replies' figures, and give them by their keys in JSON. `cap` is the default limit, if it applies."""

    def describe(phase: str, count: int, rate: float | None) -> str:
        return f"{phase} {count:,} tokens" + ("" if rate is None else f" at {rate:,.1f} tokens/s")

    tokens = sum(map(len, replies))
    prefill, decode = speed.prefill_tokens_per_second, speed.decode_tokens_per_second
    print(
        f"{describe('prefill', speed.prefill_tokens, prefill)}, {describe('decode', tokens, decode)}", file=sys.stderr
    )
    if any(len(ids) == cap for ids in replies):
        print(f"A reply was cut off at {cap} tokens; --max-tokens allows more.", file=sys.stderr)
    return {
        "tokens": tokens,
        "prompt_tokens": speed.prefill_tokens,
        "prefill_tokens_per_second": prefill,
        "decode_tokens_per_second": decode,
    }
