"""Generating text: one reply as a stream, a batch of them, or a conversation."""

from collections.abc import Iterator, Sequence
from typing import Unpack

from tokenizers.decoders import DecodeStream

from sparsegate.models.batches import Batch
from sparsegate.models.generation import Speed, continuation
from sparsegate.models.interface import LanguageModel
from sparsegate.models.running import tokenizer_of
from sparsegate.models.sampling import Sampling, SamplingOptions
from sparsegate.models.tokenizer import Messages, Tokenizer


class Replies(Iterator[dict[int, str]]):
    """Replies to a batch of prompts. Each step maps the number of each unfinished prompt to its new token's text.

    A token that ends inside a character gives "". An end token gives nothing, and finishes its reply.

    Attributes:
        texts: each reply so far.
        ids: and its tokens.
    """

    def __init__(self, batch: Batch, prompts: Sequence[list[int]], count: int, sampling: Sampling) -> None:
        self._tokenizer, self.speed = tokenizer_of(batch.model), Speed()
        self._steps = continuation(batch, prompts, count, sampling, self._tokenizer.end_ids, self.speed)
        self._decoders = [DecodeStream(prompt, skip_special_tokens=False) for prompt in prompts]
        self.texts = [""] * len(prompts)
        self.ids: list[list[int]] = [[] for _ in prompts]

    def __next__(self) -> dict[int, str]:
        pieces = {}
        for row, token in next(self._steps).items():
            pieces[row] = self._decoders[row].step(self._tokenizer.backend, token) or ""
            self.texts[row] += pieces[row]
            self.ids[row].append(token)
        return pieces

    def finish(self) -> list[str]:
        """Generate the rest, and return the whole replies."""
        for _ in self:
            pass
        return self.texts

    def close(self) -> None:
        """Stop here, and let go of the cache."""
        self._steps = iter(())


class Reply(Iterator[str]):
    """The reply to one prompt, as the text of each new token."""

    def __init__(self, replies: Replies) -> None:
        self._replies, self.ids, self.speed, self.close = replies, replies.ids[0], replies.speed, replies.close

    def __next__(self) -> str:
        return next(self._replies)[0]

    @property
    def text(self) -> str:
        """The reply so far."""
        return self._replies.texts[0]

    def finish(self) -> str:
        """Generate the rest, and return the whole reply."""
        return self._replies.finish()[0]


def stream_batch(
    model: LanguageModel,
    prompts: Sequence[str | Sequence[int]],
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    *,
    chat: bool | None = None,
    system: str | None = None,
    **options: Unpack[SamplingOptions],
) -> Replies:
    """Reply to prompts of any lengths at once. Each gets the reply that it would get alone, up to its own end token.

    Args:
        prompts: texts, or token ids that are read as they are.
        temperature: this, `top_p` and `seed` are those of `Sampling`.
        chat: treat a text as a user's message. By default, do so if the model has a chat template or with `system`.
        system: the system message.
    """
    if isinstance(prompts, str) or not len(prompts):
        raise ValueError(f"prompts={prompts!r:.60} is not a list of prompts; give one or more, or call stream_text.")
    tokenizer, chat = tokenizer_of(model), is_chat(model, chat, system)

    def encode(prompt: str) -> list[int]:
        if chat:
            return _encode_chat(tokenizer, [*_opening(system), {"role": "user", "content": prompt}])
        return tokenizer.encode(_checked(prompt), add_special_tokens=True) or list(tokenizer.end_ids[:1])

    ids = [encode(prompt) if isinstance(prompt, str) else list(map(int, prompt)) for prompt in prompts]
    return Replies(Batch.of(model, len(ids)), ids, max_new_tokens, Sampling(temperature, **options))


def stream_text(
    model: LanguageModel,
    prompt: str,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    *,
    chat: bool | None = None,
    system: str | None = None,
    **options: Unpack[SamplingOptions],
) -> Reply:
    """Reply to one prompt, with the options of `stream_batch`."""
    return Reply(stream_batch(model, [prompt], max_new_tokens, temperature, chat=chat, system=system, **options))


class Chat:
    """A conversation. The cache is kept between turns, so a turn reads only what is new.

    The arguments are those of `stream_batch`. Start another chat after changing the model's weights.
    """

    def __init__(
        self,
        model: LanguageModel,
        max_new_tokens: int = 512,
        temperature: float = 0.0,
        *,
        system: str | None = None,
        **options: Unpack[SamplingOptions],
    ) -> None:
        self.max_new_tokens, self.sampling = max_new_tokens, Sampling(temperature, **options)
        self._tokenizer, self._batch, self._messages = tokenizer_of(model), Batch.of(model, 1), _opening(system)
        self._reply: Reply | None = None

    @property
    def messages(self) -> list[dict[str, str]]:
        """A copy of the conversation, with as much of the latest reply as has been generated. It can be set."""
        latest = [] if self._reply is None else [{"role": "assistant", "content": self._reply.text}]
        return [*map(dict, self._messages), *latest]

    @messages.setter
    def messages(self, messages: Messages) -> None:
        if self._reply is not None:
            self._reply.close()
        self._messages, self._reply = list(map(dict, messages)), None

    def send(self, message: str) -> Reply:
        """Add a user's message, and stream the reply. That ends the reply before. A refused message is not added."""
        messages = [*self.messages, {"role": "user", "content": message}]
        ids, limit = _encode_chat(self._tokenizer, messages), self._batch.model.max_length
        if len(ids) > limit:
            raise ValueError(
                f"With this message the chat has {len(ids)} tokens, but the model reads {limit}; "
                "shorten it, or start a new chat."
            )
        reply = Reply(Replies(self._batch, [ids], self.max_new_tokens, self.sampling))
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


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _encode_chat(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    for message in messages:
        _checked(message["content"])
    return tokenizer.encode(tokenizer.render_chat(messages, add_generation_prompt=True))


def _checked(text: str) -> str:
    if text.encode(errors="replace").decode() != text:
        raise ValueError(f"The prompt {text!a:.60} holds bytes that are not text; give it in UTF-8.")
    return text
