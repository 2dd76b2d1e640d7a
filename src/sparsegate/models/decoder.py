"""A decoder-only language model with MoE or dense feed-forward blocks."""

import math
from collections.abc import Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from sparsegate import functional
from sparsegate.layers import Experts, MoE, MoEConfig
from sparsegate.layers.shards import is_sharded
from sparsegate.models import generation
from sparsegate.models.attention import Attention, LayerCache, Rotation
from sparsegate.models.cache import Cache, Past
from sparsegate.models.config import DecoderConfig
from sparsegate.models.lazy_checkpoint import LazyCheckpoint
from sparsegate.models.norm import RMSNorm
from sparsegate.models.stepping import read_prompt
from sparsegate.models.storage import output_folder
from sparsegate.models.tensors import LazyTensor
from sparsegate.models.tokenizer import Tokenizer
from sparsegate.models.weights import assign_weights, check_same_model, without_weights

_PASS_TOKENS = 2048
"""A prompt is read this many tokens at a time, which bounds the memory of a pass."""


class DenseFeedForward(Experts):
    """SwiGLU as one expert that every token uses, so that dense and sparse models run on the same kernels."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(
            MoEConfig(d_model=config.d_model, d_expert=config.d_ff, num_experts=1, top_k=1), 1, config.d_ff
        )

    def forward(self, x: Tensor, mask: Tensor | None, token_ids: Tensor) -> Tensor:  # type: ignore[override]
        only = token_ids.new_zeros(token_ids.numel(), 1)
        return super().forward(x.flatten(0, 1), only, torch.ones_like(only, dtype=torch.float32)).view(x.shape)


class Block(nn.Module):
    def __init__(self, config: DecoderConfig, layer: int) -> None:
        super().__init__()
        moe = config.sparse_block(layer)
        self.attention_norm = RMSNorm(config.d_model, config.norm_eps)
        self.attention = Attention(config)
        self.feed_forward_norm = RMSNorm(config.d_model, config.norm_eps)
        self.feed_forward = MoE.from_config(moe) if moe else DenseFeedForward(config)
        self.residual_scale = config.residual_scale

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        mask: Tensor | None,
        rotation: Rotation,
        cache: LayerCache | None,
        trim: bool = False,
    ) -> Tensor:
        """With `trim`, only the last position goes on from the attention."""
        x = x.add(self.attention(self.attention_norm(x), rotation, cache), alpha=self.residual_scale)
        if trim:
            x, ids = x[:, -1:], ids[:, -1:]
        return x.add(self.feed_forward(self.feed_forward_norm(x), mask, ids), alpha=self.residual_scale)


class Decoder(nn.Module):
    """The `LanguageModel` that a `DecoderConfig` describes. A `mask` marks real tokens; padding is on the right."""

    def __init__(self, config: DecoderConfig, tokenizer: Tokenizer | None = None) -> None:
        super().__init__()
        if tokenizer is not None and tokenizer.vocab_size > config.vocab_size:
            raise ValueError(
                f"The tokenizer has {tokenizer.vocab_size} tokens, but vocab_size={config.vocab_size}; "
                "use the model's own tokenizer."
            )
        self.config = config
        self.tokenizer = tokenizer
        self.embedding = nn.Parameter(torch.empty(config.vocab_size, config.d_model))
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.num_layers))
        self.norm = RMSNorm(config.d_model, config.norm_eps)
        self.head = None if config.tie_embeddings else nn.Parameter(torch.empty(config.vocab_size, config.d_model))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the decoder's own weights. Like torch's modules, it leaves its children to theirs."""
        nn.init.normal_(self._output_weight, std=math.sqrt(0.3 / self.config.d_model))
        if self.head is not None:
            # Small embeddings are drowned by the first updates: all tokens look alike, and go to the same experts.
            nn.init.normal_(self.embedding)

    @property
    def max_length(self) -> int:
        return self.config.max_length

    def forward(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map ids [B, L] to logits [B, L, V]."""
        return functional.linear(self._hidden(ids, mask), self._output_weight)

    def loss(self, ids: Tensor, targets: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the mean cross-entropy of `targets` [B, L], the token after each position or -100."""
        hidden = self._hidden(ids, mask).flatten(0, 1)
        return functional.linear_cross_entropy(hidden, self._output_weight, targets.flatten())

    def new_cache(self, sequences: int) -> Cache:
        """On a CPU, the fp32 keys and values of narrower weights are kept in fp16: a long context is bound by them."""
        weight = self.embedding
        if torch.is_autocast_enabled(weight.device.type) and weight.dtype != torch.float64:
            return Cache(self.config, sequences, torch.get_autocast_dtype(weight.device.type), weight.device)
        dtype = functional.embedding(weight.new_zeros(1, dtype=torch.int64), weight.detach()).dtype
        return Cache(
            self.config, sequences, torch.float16 if weight.is_cpu and weight.itemsize < 4 else dtype, weight.device
        )

    def next_logits(self, ids: Tensor, cache: Cache | None = None) -> tuple[Tensor, Cache]:
        """Read ids [B, L] that follow those in `cache`; return the last position's logits [B, V] and the cache.

        The cache is updated in place, and no gradient is computed.
        """
        if ids.ndim != 2 or not ids.numel() or (cache is not None and len(ids) != len(cache.lengths)):
            raise ValueError(f"ids has shape {list(ids.shape)}; give [batch, length] for the sequences of the cache.")
        cache = cache or self.new_cache(len(ids))
        cache.reserve(max(cache.lengths) + ids.shape[1])
        if ids.shape[1] == 1 and cache.stepper:
            logits = cache.stepper.step(self, partial(self._step, cache), ids, self.config.vocab_size)
            cache.advance(1)
            return logits, cache
        cache.restart()
        for part in ids.tensor_split(min(-(-ids.numel() // _PASS_TOKENS), ids.shape[1]), dim=1):
            run = partial(self._last_logits, part.contiguous(), cache.next_pass(part.shape[1]))
            logits = read_prompt(self, run) if ids.is_cpu else run()
            cache.advance(part.shape[1])
        return logits, cache

    def generate(self, ids: Tensor, max_new_tokens: int = 64, temperature: float = 0.0, **options: Any) -> Tensor:
        """Continue ids [B, L] to [B, L + max_new_tokens], with the options of `models.generate`."""
        return generation.generate(self, ids, max_new_tokens, temperature, **options)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write a model folder. It has a config.json only once it is whole."""
        checkpoint = LazyCheckpoint(self.config.model_dump(mode="json"), self.lazy_weights(), self.tokenizer)
        with output_folder(Path(folder)) as out:
            checkpoint.write(out)

    def lazy_weights(self) -> dict[str, LazyTensor]:
        """The weights, as a writer takes them."""
        if any(map(is_sharded, self.parameters())):
            raise ValueError("The model is sharded; call sparsegate.training.save_model(model, folder) on every rank.")
        self.check_savable()
        return {name: LazyTensor.of(weight) for name, weight in self.state_dict().items()}

    def check_savable(self) -> None:
        """Refuse a model that its config no longer describes, since its files would load as another."""
        with without_weights():
            described = Decoder(self.config, self.tokenizer)
        check_same_model(self, described)

    @classmethod
    def of_weights(
        cls, config: DecoderConfig, weights: Mapping[str, Tensor], tokenizer: Tokenizer | None, origin: str
    ) -> Self:
        """Build a model in eval mode around `weights`, with no copy. Integer ones are quantised, and frozen."""
        with without_weights():
            model = cls(config, tokenizer)
        assign_weights(model, weights, origin)
        return model.eval()

    @property
    def _output_weight(self) -> Tensor:
        return self.embedding if self.head is None else self.head

    def _step(self, cache: Cache, ids: Tensor) -> Tensor:
        return self._last_logits(ids, cache.next_pass(1))

    @torch.no_grad()
    def _last_logits(self, ids: Tensor, past: Past, trim: bool = False) -> Tensor:
        return functional.linear(self._hidden(ids, None, past, trim)[:, -1], self._output_weight)

    def _hidden(self, ids: Tensor, mask: Tensor | None, past: Past | None = None, trim: bool = False) -> Tensor:
        if ids.ndim != 2:
            raise ValueError(f"ids has shape {list(ids.shape)}; give [batch, length].")
        rotation, layers = past or (Rotation.at(torch.arange(ids.shape[1], device=ids.device), self.config), None)
        x = functional.embedding(ids, self.embedding)
        if self.config.embedding_scale != 1:
            x = x * self.config.embedding_scale
        for layer, block in enumerate(self.blocks):
            x = block(x, ids, mask, rotation, layers[layer] if layers else None, trim and layer == len(self.blocks) - 1)
        x = self.norm(x)
        return x if self.config.logit_divisor == 1 else x / self.config.logit_divisor
