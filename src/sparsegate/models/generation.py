"""Generating on a model's own engine: ids, one reply as a stream, a batch of them, or a conversation."""

import re
import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from sparsegate.models.engine import Engine, Logprobs, Request, Sampling, Speed
from sparsegate.models.engine.request import FinishReason
from sparsegate.models.interface import LanguageModel
from sparsegate.models.running import tokenizer_of
from sparsegate.models.tokenizer import Messages, Tokenizer

_CHANNEL = re.compile(r"<\|channel\|>(\w*).*?(?:<\|message\|>(.*?))?(?:<\|end\|>|\Z)", re.DOTALL)


class Replies(Iterator[dict[int, str]]):
    """Replies to a batch of prompts. Each step maps the number of each unfinished prompt to its new text.

    A token gives "" while its text is unsettled: inside a character, or in what may become a stop string. The model
    runs only while a step is awaited.
    """

    def __init__(
        self, model: LanguageModel, prompts: Sequence[list[int]], count: int, sampling: Sampling, **options: Any
    ) -> None:
        engine, requests = Engine.of(model), list[Request]()
        self.requests, self._model, self._engine, self._given = requests, model, engine, 0
        self._abort = weakref.finalize(self, lambda: engine.abort(*requests))
        self._abort.atexit = False
        repeats = Counter[tuple[int, ...]]()
        for prompt in map(tuple, prompts):
            requests.append(engine.add(prompt, count, sampling, repeat=repeats[prompt], paused=True, **options))
            repeats[prompt] += 1

    def __next__(self) -> dict[int, str]:
        step = self._given
        self._run(step + 1)
        outputs = {
            row: request.outputs[step] for row, request in enumerate(self.requests) if len(request.outputs) > step
        }
        pieces = {row: output.text for row, output in outputs.items() if output.text or output.token is not None}
        if not pieces:
            raise StopIteration
        self._given += 1
        return pieces

    @property
    def texts(self) -> list[str]:
        """Each reply so far."""
        return [request.text for request in self.requests]

    @property
    def ids(self) -> list[list[int]]:
        return [request.ids for request in self.requests]

    @property
    def finish_reasons(self) -> list[FinishReason | None]:
        return [request.finish_reason for request in self.requests]

    @property
    def speed(self) -> Speed:
        """Over the whole batch."""
        return Speed(*map(sum, zip(*(astuple(request.speed) for request in self.requests), strict=True)))

    def finish(self) -> list[str]:
        """Generate the rest, and return the whole replies."""
        self._run(sys.maxsize)
        self._given = sys.maxsize - 1
        return self.texts

    def close(self) -> None:
        """Stop here, and let go of the state."""
        self._abort()

    def _run(self, tokens: int) -> None:
        self._engine.run(self.requests, tokens)
        for request in self.requests:
            if request.error:
                raise request.error


class Reply(Iterator[str]):
    """The reply to one prompt, as the text of each new token."""

    def __init__(self, replies: Replies) -> None:
        self._replies, self._request, self.close = replies, replies.requests[0], replies.close
        self.speed = self._request.speed

    def __next__(self) -> str:
        return next(self._replies)[0]

    @property
    def text(self) -> str:
        """The reply so far."""
        return self._request.text

    @property
    def ids(self) -> list[int]:
        return self._request.ids

    @property
    def logprobs(self) -> list[Logprobs]:
        return self._request.logprobs

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._request.finish_reason

    def finish(self) -> str:
        """Generate the rest, and return the whole reply."""
        return self._replies.finish()[0]


def generate(
    model: LanguageModel, ids: Tensor, max_new_tokens: int = 64, temperature: float = 0.0, **options: Any
) -> Tensor:
    """Continue ids [B, L] to [B, L + max_new_tokens], past any end token, but not past the model's context."""
    if ids.ndim != 2 or not ids.numel():
        raise ValueError(f"The prompt has shape {tuple(ids.shape)}; give ids [batch, length] with at least one token.")
    if options.get("stop"):
        raise ValueError("Stop strings would leave rows of several lengths; use stream_batch.")
    sampling = _sampling(model, temperature, options | {"stop": ()})
    replies = Replies(model, ids.tolist(), max_new_tokens, sampling, end_ids=())
    replies.finish()
    return torch.cat([ids, ids.new_tensor(replies.ids)], dim=1)


def stream_batch(
    model: LanguageModel,
    prompts: Sequence[str | Sequence[int]],
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    *,
    chat: bool | None = None,
    system: str | None = None,
    **options: Any,
) -> Replies:
    """Reply to prompts of any lengths at once. Each gets the reply that it would get alone, up to its own end token.

    Args:
        prompts: texts, or token ids that are read as they are.
        chat: treat a text as a user's message. By default, do so if the model has a chat template or with `system`.
        system: the system message.
        options: those of `Sampling`. The model's generation config gives the others.
    """
    if isinstance(prompts, str) or not len(prompts):
        raise ValueError(f"prompts={prompts!r:.60} is not a list of prompts; give one or more, or call stream_text.")
    tokenizer, chat = tokenizer_of(model), is_chat(model, chat, system)

    def encode(prompt: str) -> list[int]:
        if chat:
            return _encode_chat(tokenizer, [*_opening(system), {"role": "user", "content": prompt}])
        return tokenizer.encode(_checked(prompt), add_special_tokens=True) or list(tokenizer.end_ids[:1])

    ids = [encode(prompt) if isinstance(prompt, str) else list(map(int, prompt)) for prompt in prompts]
    return Replies(model, ids, max_new_tokens, _sampling(model, temperature, options), continues_text=not chat)


def stream_text(
    model: LanguageModel,
    prompt: str,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    *,
    chat: bool | None = None,
    system: str | None = None,
    **options: Any,
) -> Reply:
    """Reply to one prompt, with the options of `stream_batch`."""
    return Reply(stream_batch(model, [prompt], max_new_tokens, temperature, chat=chat, system=system, **options))


class Chat:
    """A conversation, with the arguments of `stream_batch`. A turn reads only what the engine has not cached."""

    def __init__(
        self,
        model: LanguageModel,
        max_new_tokens: int = 512,
        temperature: float = 0.0,
        *,
        system: str | None = None,
        **options: Any,
    ) -> None:
        self.max_new_tokens, self.sampling = max_new_tokens, _sampling(model, temperature, options)
        self._model, self._tokenizer, self._messages = model, tokenizer_of(model), _opening(system)
        self._reply: Reply | None = None

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the conversation, with as much of the latest reply as has been generated. It can be set."""
        messages = list(map(dict, self._messages))
        if self._reply is None:
            return messages
        if self._reply.finish_reason == "error" and not self._reply.ids:  # as when it does not fit in memory
            return messages[:-1]
        return [*messages, _as_message(self._reply.text)]

    @messages.setter
    def messages(self, messages: Messages) -> None:
        if self._reply is not None:
            self._reply.close()
        self._messages, self._reply = list(map(dict, messages)), None

    def send(self, message: str) -> Reply:
        """Add a user's message, and stream the reply. That ends the reply before. A refused message is not added."""
        messages = [*self.messages, {"role": "user", "content": message}]
        ids, limit = _encode_chat(self._tokenizer, messages), self._model.max_length
        if len(ids) >= limit:
            raise ValueError(
                f"With this message the chat has {len(ids)} tokens, but the model reads {limit}; "
                "shorten it, or start a new chat."
            )
        reply = Reply(Replies(self._model, [ids], self.max_new_tokens, self.sampling, continues_text=False))
        self.messages = messages
        self._reply = reply
        return reply


def is_chat(model: LanguageModel, chat: bool | None, system: str | None) -> bool:
    """Resolve the `chat` option."""
    if chat is None:
        return tokenizer_of(model).chat_template is not None or system is not None
    if system is not None and not chat:
        raise ValueError("A system message is part of a chat; leave it out, or turn chat on.")
    return chat


def _sampling(model: LanguageModel, temperature: float, options: dict[str, Any]) -> Sampling:
    return Sampling.of(model.tokenizer.sampling if model.tokenizer else {}, temperature, **options)


def _opening(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _as_message(reply: str) -> dict[str, Any]:
    """gpt-oss writes its reasoning and its answer in channels, which its template takes as separate fields."""
    if not reply.startswith("<|channel|>"):
        return {"role": "assistant", "content": reply}
    channels = _CHANNEL.findall(reply)
    thinking = "".join(text for name, text in channels if name == "analysis")
    content = "".join(text for name, text in channels if name != "analysis")
    return {"role": "assistant", "content": content, **({"thinking": thinking} if thinking else {})}


def _encode_chat(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    return tokenizer.encode(_checked(tokenizer.render_chat(messages, add_generation_prompt=True)))


def _checked(text: str) -> str:
    if found := re.search(r".{0,20}[\ud800-\udfff].{0,20}", text):
        raise ValueError(f"The prompt holds bytes that are not text, at {found[0]!a}; give it in UTF-8.")
    return text
