"""Sampling from a language model."""

from collections.abc import Iterator
from itertools import islice, takewhile

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from sparsegate.models.interface import LanguageModel
from sparsegate.models.running import device_of, inference, tokenizer_of


def generate(
    model: LanguageModel,
    ids: Tensor,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    *,
    top_p: float = 1.0,
    seed: int | None = None,
) -> Tensor:
    """Continue ids [B, L] to [B, L + max_new_tokens].

    Args:
        temperature: 0 takes the likeliest token; 1 samples from the model's distribution.
        top_p: sample among the likeliest tokens that hold this share of the probability.
        seed: makes sampling repeatable. Without it, torch's global generator is used.
    """
    return torch.cat([ids, *_sample(model, ids, max_new_tokens, temperature, top_p, seed)], dim=1)


def stream_text(
    model: LanguageModel,
    prompt: str,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    *,
    top_p: float = 1.0,
    seed: int | None = None,
    chat: bool | None = None,
) -> Iterator[str]:
    """Yield the text of each new token, up to the model's end token. A token that ends inside a character gives "".

    Args:
        chat: treat the prompt as a user's message. By default, do so if the model has a chat template.
    """
    tokenizer = tokenizer_of(model)
    if prompt.encode(errors="replace").decode() != prompt:
        raise ValueError(f"The prompt {prompt!a:.60} holds bytes that are not text; give it in UTF-8.")
    if tokenizer.chat_template is not None if chat is None else chat:
        ids = tokenizer.encode(tokenizer.render_chat([{"role": "user", "content": prompt}], add_generation_prompt=True))
    else:
        ids = tokenizer.encode(prompt, add_special_tokens=True) or list(tokenizer.end_ids[:1])
    batch = torch.tensor([ids], dtype=torch.long, device=device_of(model))
    tokens = map(int, _sample(model, batch, max_new_tokens, temperature, top_p, seed))
    decoder = DecodeStream(ids, skip_special_tokens=False)
    wanted = takewhile(lambda token: token not in tokenizer.end_ids, tokens)
    return (decoder.step(tokenizer.backend, token) or "" for token in wanted)


def _sample(
    model: LanguageModel, ids: Tensor, count: int, temperature: float, top_p: float, seed: int | None
) -> Iterator[Tensor]:
    """Check the request at once, and return an iterator over `count` new tokens, [B, 1] each."""
    if ids.ndim != 2 or not ids.numel():
        raise ValueError(f"The prompt has shape {tuple(ids.shape)}; give ids [batch, length] with at least one token.")
    if ids.shape[1] > model.max_length:
        raise ValueError(f"The prompt has {ids.shape[1]} tokens, but the model reads {model.max_length}; shorten it.")
    if count < 0:
        raise ValueError(f"max_new_tokens={count} is negative; choose 0 or more.")
    if not temperature >= 0:
        raise ValueError(f"temperature={temperature} is not allowed; choose 0 for the likeliest token, or more.")
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p={top_p} is not a share; choose a value above 0 and at most 1.")
    generator = None if seed is None else torch.Generator(ids.device).manual_seed(seed)

    def tokens(window: Tensor) -> Iterator[Tensor]:
        unread, cache = window, None
        while True:
            with inference(model):
                logits, cache = model.next_logits(unread, cache)
            unread = _choose(logits.float(), temperature, top_p, generator)
            yield unread
            window = torch.cat([window, unread], dim=1)
            if window.shape[1] > model.max_length:
                # Positions past the trained length give noise, so start again from the later half.
                unread = window = window[:, window.shape[1] // 2 :]
                cache = None

    return islice(tokens(ids), count)


def _choose(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator | None) -> Tensor:
    if not logits.amax(-1).isfinite().all():
        raise FloatingPointError("The model's logits are not finite; its weights are damaged or overflow their dtype.")
    if temperature < 1e-6:
        return logits.argmax(-1, keepdim=True)
    probs = (logits / temperature).softmax(-1)
    if top_p == 1:
        return probs.multinomial(1, generator=generator)
    probs, order = probs.sort(descending=True)
    kept = probs * (probs.cumsum(-1) - probs < top_p)
    return order.gather(-1, kept.multinomial(1, generator=generator))
