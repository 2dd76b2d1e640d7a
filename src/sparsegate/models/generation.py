"""Continuing sequences of token ids. `replies` does the same for text."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Unpack

import torch
from torch import Tensor

from sparsegate.models.batches import Batch
from sparsegate.models.interface import LanguageModel
from sparsegate.models.sampling import Sampling, SamplingOptions


@dataclass
class Speed:
    """The tokens that the model read and the time that it took, sampling included, over all sequences of a batch.

    Prefill reads the prompts, less what was cached, and gives each its first token. Decoding gives the others.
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


def generate(
    model: LanguageModel,
    ids: Tensor,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    **options: Unpack[SamplingOptions],
) -> Tensor:
    """Continue ids [B, L] to [B, L + max_new_tokens], past any end token. The other arguments are `Sampling`'s."""
    if ids.ndim != 2 or not ids.numel():
        raise ValueError(f"The prompt has shape {tuple(ids.shape)}; give ids [batch, length] with at least one token.")
    sampling = Sampling(temperature, **options)
    steps = continuation(Batch.of(model, len(ids)), ids.tolist(), max_new_tokens, sampling, (), Speed())
    new = [[tokens[row] for row in range(len(ids))] for tokens in steps]
    return torch.cat([ids, ids.new_tensor(new).view(max_new_tokens, len(ids)).T], dim=1)


def continuation(
    batch: Batch, prompts: Sequence[list[int]], count: int, sampling: Sampling, end_ids: Collection[int], speed: Speed
) -> Iterator[dict[int, int]]:
    """Check a request at once. Then give, up to `count` times, the next token of each prompt that has not ended."""
    limit, longest = batch.model.max_length, max(map(len, prompts))
    if not all(prompts):
        raise ValueError("A prompt is empty; give at least one token.")
    if longest > limit:
        raise ValueError(f"The prompt has {longest} tokens, but the model reads {limit}; shorten it.")
    if count < 0:
        raise ValueError(f"max_new_tokens={count} is negative; choose 0 or more.")
    batch.reserve(min(longest + count, limit))
    randoms = sampling.randoms(prompts)

    def steps() -> Iterator[dict[int, int]]:
        windows = {row: list(prompt) for row, prompt in enumerate(prompts)}
        tokens: dict[int, int] = {}
        for _ in range(count):
            start = time.perf_counter()
            read = len(tokens) or batch.unread(windows)
            decoding = bool(tokens) and max(map(len, windows.values())) <= limit
            if decoding:
                logits = batch.advance(tokens)
            else:  # positions past the trained length give noise, so such a sequence starts again from its later half
                windows = {row: ids[len(ids) // 2 :] if len(ids) > limit else ids for row, ids in windows.items()}
                logits = batch.begin(windows)
            chosen = sampling.choose(logits, [randoms[row] for row in batch.rows])
            seconds = time.perf_counter() - start
            if tokens:
                speed.decode_tokens, speed.decode_seconds = speed.decode_tokens + read, speed.decode_seconds + seconds
            else:
                speed.prefill_tokens, speed.prefill_seconds = read, seconds
            tokens = {row: token for row, token in zip(batch.rows, chosen, strict=True) if token not in end_ids}
            if not tokens:
                return
            windows = {row: windows[row] for row in tokens}
            for row, token in tokens.items():
                windows[row].append(token)
            yield tokens

    return steps()
