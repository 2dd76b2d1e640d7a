"""One prompt's way through the engine."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from sparsegate.models.engine.detokenizer import Detokenizer
from sparsegate.models.engine.sampling import Logprobs, Sampling

log = logging.getLogger(__name__)

_NOT_FINITE = (
    "The model's logits are not finite; its weights are damaged or overflow their dtype, "
    "or the sampling settings ban every token."
)

FinishReason = Literal["stop", "length", "abort", "error"]
"""An end token or a stop string; `max_new_tokens` or the end of the context; `Engine.abort`; `Request.error`."""


@dataclass
class Speed:
    """The tokens that the model read and the time that it took, sampling included.

    Prefill reads the prompt, less what was cached, and gives the first token. Decoding gives the others. Requests that
    share a pass share its time, by their tokens.
    """

    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0

    @property
    def prefill_tokens_per_second(self) -> float | None:
        return self.prefill_tokens / self.prefill_seconds if self.prefill_seconds else None

    @property
    def decode_tokens_per_second(self) -> float | None:
        return self.decode_tokens / self.decode_seconds if self.decode_seconds else None


class Output(NamedTuple):
    """What one step gave a request."""

    token: int | None
    """None for an end token, which is no part of the reply."""
    text: str
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    detokenizer: Detokenizer | None


@dataclass(eq=False, repr=False)
class Request:
    """Made by `Engine.add`. Its reply grows by one append to `outputs`, so an interrupt never leaves half a token.

    Attributes:
        max_length: the model's context, which the prompt and the reply share.
        words: `Sampling.words`.
        paused: while this is set, the engine passes the request over.
        error: what ended this request alone, such as logits that are not finite.
        computed: how many of its tokens the model has read into `state`, which is the cache's to define.
    """

    prompt: list[int]
    max_new_tokens: int
    max_length: int
    sampling: Sampling
    end_ids: Sequence[int]
    words: tuple[int, ...]
    detokenizer: Detokenizer | None
    paused: bool

    def __post_init__(self) -> None:
        self.outputs: list[Output] = []
        self.speed = Speed()
        self.error: Exception | None = None
        self.computed = 0
        self.state: Any = None
        self._adjusts_logits = self.sampling.adjusts_logits
        self._ended: FinishReason | None = "length" if self._is_full(0) else None

    @property
    def ids(self) -> list[int]:
        """The reply so far. It includes the tokens of a stop string, which `text` does not."""
        return [output.token for output in self.outputs if output.token is not None]

    @property
    def text(self) -> str:
        return "".join(output.text for output in self.outputs)

    @property
    def logprobs(self) -> list[Logprobs]:
        """Of each token in `ids`, if the sampling asks for them."""
        return [output.logprobs for output in self.outputs if output.logprobs and output.token is not None]

    @property
    def finish_reason(self) -> FinishReason | None:
        return (self.outputs[-1].finish_reason if self.outputs else None) or self._ended

    @property
    def unread(self) -> int:
        """How many tokens the model must read before it can give the next."""
        return len(self.prompt) + len(self.outputs) - self.computed

    def tokens(self, start: int, stop: int) -> list[int]:
        """A slice of the prompt and the reply together."""
        reply = self.outputs[max(start - len(self.prompt), 0) : max(stop - len(self.prompt), 0)]
        return self.prompt[start:stop] + [output.token for output in reply if output.token is not None]

    def next_words(self) -> tuple[int, ...]:
        """For the kernel that draws the next token. Each has its own seed, so drawing one again gives the same."""
        *settings, seed = self.words
        return *settings, seed + len(self.outputs)

    def sample(self, logits: Tensor, row: int, chosen: int | None = None) -> None:
        """Add a token from a row of fp32 logits [S, V]. A graph may have `chosen` one from them as they are."""
        sampling = self.sampling
        if chosen is None or self._adjusts_logits:
            from sparsegate.kernels.cpu.sampling import draw

            adjusted = sampling.adjusted(logits[row].numpy(), self.prompt, self.ids, self.end_ids)
            chosen = int(draw(torch.from_numpy(adjusted[None]), torch.tensor(self.next_words(), device="cpu")))
        if chosen < 0:
            self.end("error", FloatingPointError(_NOT_FINITE))
            return
        token = None if chosen in self.end_ids else chosen
        is_full = token is not None and self._is_full(len(self.outputs) + 1)
        detokenizer, text, has_stopped = self.outputs[-1].detokenizer if self.outputs else self.detokenizer, "", False
        if detokenizer:
            detokenizer, text, has_stopped = detokenizer.step(token, is_full)
        reason: FinishReason | None = "stop" if token is None or has_stopped else "length" if is_full else None
        logprobs = None if sampling.logprobs is None else sampling.report(logits[row], chosen)
        self.outputs.append(Output(token, text, logprobs, reason, detokenizer))

    def end(self, reason: FinishReason, error: Exception | None = None) -> None:
        if not self.finish_reason:
            self.error, self._ended = error, reason

    def _is_full(self, count: int) -> bool:
        """Whether a reply of so many tokens has no space for another."""
        if count >= self.max_new_tokens:
            return True
        if is_full := len(self.prompt) + count >= self.max_length:
            log.warning("The reply stops here, at the end of the model's context of %d tokens.", self.max_length)
        return is_full
