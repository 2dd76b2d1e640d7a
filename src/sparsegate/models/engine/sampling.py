"""From logits to tokens."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from random import Random
from typing import Any, NamedTuple, Self

import numpy as np
import torch

log = logging.getLogger(__name__)

_GREEDY_BELOW = 1e-6

# The settings of a generation config that are ours by the same name, and those that we lack, by their neutral value.
_HONOURED = (
    *("top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("no_repeat_ngram_size", "min_new_tokens", "begin_suppress_tokens"),
)
_LACKED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "min_length", "penalty_alpha"), 0),
    **dict.fromkeys(("top_h", "forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    "watermarking_config": None,
}


class Logprobs(NamedTuple):
    """Natural logarithms of the model's own probabilities, before any penalty or temperature."""

    chosen: float
    top: dict[int, float]
    """Of the likeliest tokens, best first."""


@dataclass(frozen=True)
class Sampling:
    """How one request's tokens are chosen. Penalties come first, then the temperature, `top_k`, `top_p` and `min_p`.

    Attributes:
        temperature: 0 takes the likeliest token; 1 samples from the model's distribution.
        top_k: sample among so many of the likeliest tokens. 0 is all.
        top_p: sample among the likeliest tokens that hold this share of the probability.
        min_p: sample among the tokens that are at least this share as likely as the best.
        repetition_penalty: divides the positive logits, and multiplies the negative ones, of all tokens so far.
        presence_penalty: is subtracted from the logit of each token that the reply holds.
        frequency_penalty: likewise, once for each time that it holds it.
        no_repeat_ngram_size: no run of so many tokens may occur twice. 0 allows any.
        logit_bias: is added to a token's logit; or to that of a tuple's last, where the others have just occurred.
        begin_suppress_tokens: may not begin the reply.
        min_new_tokens: no end token comes before so many others.
        seed: makes sampling repeatable. Without it, torch's global generator gives one.
        stop: the reply ends before the first of these strings.
        logprobs: report each token's log-probability, and those of so many of the likeliest.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    logit_bias: Mapping[int | tuple[int, ...], float] = field(default_factory=dict)
    begin_suppress_tokens: Sequence[int] = ()
    min_new_tokens: int = 0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    logprobs: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        for name, (wanted, holds) in _RULES.items():
            if not holds(value := getattr(self, name)):
                raise ValueError(f"{name}={value!r:.60} is not allowed; choose {wanted}.")

    @classmethod
    def of(cls, stated: Mapping[str, Any], temperature: float = 0.0, **options: Any) -> Self:
        """These settings, with a model's generation config for those that are None or not given."""
        if lacked := [name for name, neutral in _LACKED.items() if stated.get(name) not in (None, neutral)]:
            log.warning("The model's generation config sets %s, which sparsegate does not apply.", ", ".join(lacked))
        defaults: dict[str, Any] = {name: stated[name] for name in _HONOURED if stated.get(name) is not None}
        if defaults.get("top_k") == -1:  # vLLM's way to say "all"
            del defaults["top_k"]
        banned = [*([token] for token in stated.get("suppress_tokens") or ()), *(stated.get("bad_words_ids") or ())]
        biases = {tuple(ids): bias for ids, bias in stated.get("sequence_bias") or ()}
        biases |= dict.fromkeys(map(tuple, banned), -math.inf)
        biases |= {_as_run(key): bias for key, bias in (options.pop("logit_bias", None) or {}).items()}
        defaults |= {"logit_bias": biases, "stop": stated.get("stop_strings") or ()}
        return cls(temperature, **defaults | {name: value for name, value in options.items() if value is not None})

    def words(self, prompt: Sequence[int], repeat: int) -> tuple[int, int, int, int]:
        """What the kernel needs, and last the prompt's own seed: the same in any batch, but not for a `repeat`."""
        from sparsegate.kernels.cpu.sampling import settings  # Numba loads only where it is used

        seed, temperature = self.seed, self.temperature if self.temperature >= _GREEDY_BELOW else 0
        if seed is None and temperature:
            seed = int(torch.randint(2**62, (), device="cpu"))
        return *settings(temperature, self.top_p, self.min_p), Random(f"{seed} {repeat} {prompt}").getrandbits(62)

    @property
    def adjusts_logits(self) -> bool:
        penalties = self.repetition_penalty != 1, self.presence_penalty, self.frequency_penalty, self.logit_bias
        bans = self.no_repeat_ngram_size, self.begin_suppress_tokens, self.min_new_tokens
        return any((*penalties, *bans, self.temperature and self.top_k))

    def adjusted(self, logits: np.ndarray, prompt: list[int], reply: list[int], end_ids: Sequence[int]) -> np.ndarray:
        """A copy of logits [V], with the biases, the penalties, the bans and `top_k`, in the order of transformers."""
        logits, tokens = logits.copy(), prompt + reply
        for key, bias in self.logit_bias.items():
            *before, token = _as_run(key)
            if token < len(logits) and tokens[len(tokens) - len(before) :] == before:
                logits[token] += bias
        if self.repetition_penalty != 1:
            seen = np.array(tokens)
            logits[seen] *= np.where(logits[seen] > 0, 1 / self.repetition_penalty, self.repetition_penalty)
        if reply and (self.presence_penalty or self.frequency_penalty):
            seen, counts = np.unique(reply, return_counts=True)
            logits[seen] -= self.presence_penalty + self.frequency_penalty * counts
        banned = [
            *(() if reply else self.begin_suppress_tokens),
            *(end_ids if len(reply) < self.min_new_tokens else ()),
        ]
        if 0 < (size := self.no_repeat_ngram_size) <= len(tokens):
            runs = np.lib.stride_tricks.sliding_window_view(tokens, size)
            banned += runs[(runs[:, :-1] == runs[-1, 1:]).all(1), -1].tolist()
        logits[[token for token in banned if token < len(logits)]] = -math.inf
        if 0 < self.top_k < len(logits):
            logits[logits < np.partition(logits, -self.top_k)[-self.top_k]] = -math.inf
        return logits

    def report(self, logits: torch.Tensor, token: int) -> Logprobs:
        logprobs = logits.log_softmax(0)
        values, tokens = logprobs.topk(min(int(self.logprobs or 0), len(logits)))
        return Logprobs(float(logprobs[token]), dict(zip(tokens.tolist(), values.tolist(), strict=True)))


def _as_run(key: int | tuple[int, ...]) -> tuple[int, ...]:
    return key if isinstance(key, tuple) else (key,)


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) >= 0


def _is_bias(key: Any, bias: float) -> bool:
    return key != () and all(map(_is_count, _as_run(key))) and bias < math.inf


_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "temperature": ("0 for the likeliest token, or more", lambda value: 0 <= value < math.inf),
    "top_p": ("a share above 0 and at most 1", lambda value: 0 < value <= 1),
    "min_p": ("a share from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("1 for none, or another positive number", lambda value: 0 < value < math.inf),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), ("a finite number", math.isfinite)),
    **dict.fromkeys(("top_k", "no_repeat_ngram_size", "min_new_tokens"), ("a whole number from 0 on", _is_count)),
    "logprobs": ("a whole number from 0 on", lambda value: value is None or _is_count(value)),
    "logit_bias": ("token ids with biases below infinity", lambda given: all(map(_is_bias, given, given.values()))),
    "begin_suppress_tokens": ("token ids", lambda given: all(map(_is_count, given))),
    "stop": ("strings that are not empty", lambda given: all(isinstance(each, str) and each for each in given)),
}
