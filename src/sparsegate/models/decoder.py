"""A decoder-only language model with MoE or dense feed-forward blocks."""

import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from sparsegate import functional
from sparsegate.functional.elementwise import add, multiply
from sparsegate.kernels.paging import PagedState
from sparsegate.layers import Experts, MoE, MoEConfig
from sparsegate.layers.shards import is_sharded
from sparsegate.models.config import DecoderConfig, LayerConfig
from sparsegate.models.lazy_checkpoint import own_format
from sparsegate.models.leases import release_leases
from sparsegate.models.mixer import Mixer, Positions, StateSpec
from sparsegate.models.norm import RMSNorm
from sparsegate.models.storage import output_folder
from sparsegate.models.tensors import LazyTensor
from sparsegate.models.tokenizer import Tokenizer
from sparsegate.models.weights import assign_weights, check_same_model, without_weights


class Step(NamedTuple):
    """One pass of the engine: the next tokens of S sequences, end to end, as [S, L] if each has L and else as [1, T].

    Attributes:
        states: by layer.
        last: [S], the place of each sequence's last token among all.
        last_ids: [S, 1], those tokens.
        trim: whether the last layer's feed-forward block may skip the others, since nothing watches it.
    """

    ids: Tensor
    positions: Tensor
    states: Mapping[int, PagedState]
    last: Tensor
    last_ids: Tensor
    trim: bool

    def keep_last(self, x: Tensor) -> Tensor:
        """[..., D] -> [S, 1, D]."""
        return x if x.shape[:2] == self.last_ids.shape else functional.embedding(self.last[:, None], x.flatten(0, 1))


class DenseFeedForward(Experts):
    """SwiGLU as one expert that every token uses, so that dense and sparse models run on the same kernels."""

    def __init__(self, d_model: int, d_ff: int) -> None:
        super().__init__(MoEConfig(d_model=d_model, d_expert=d_ff, num_experts=1, top_k=1), 1, d_ff)

    def forward(self, x: Tensor, mask: Tensor | None, token_ids: Tensor) -> Tensor:  # type: ignore[override]
        only = token_ids.new_zeros(token_ids.numel(), 1)
        return super().forward(x.flatten(0, 1), only, torch.ones_like(only, dtype=torch.float32)).view(x.shape)


class Block(nn.Module):
    """One layer. Its mixer and that one's norm are named for the mixer's kind, as `attention` and `attention_norm`."""

    def __init__(self, config: DecoderConfig, layer: LayerConfig) -> None:
        super().__init__()
        self.kind, self.residual_scale = layer.mixer.kind, config.residual_scale
        self.add_module(f"{self.kind}_norm", RMSNorm(config.d_model, config.norm_eps))
        self.add_module(self.kind, layer.mixer.build(config.d_model, config.norm_eps))
        self.feed_forward_norm = RMSNorm(config.d_model, config.norm_eps)
        block = layer.feed_forward
        self.feed_forward = (
            MoE.from_config(block) if isinstance(block, MoEConfig) else DenseFeedForward(config.d_model, block.d_ff)
        )

    @property
    def mixer(self) -> Mixer:
        return getattr(self, self.kind)

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        mask: Tensor | None,
        positions: Positions,
        state: PagedState | None = None,
        trim: Step | None = None,
    ) -> Tensor:
        """With `trim`, only each sequence's last token goes on from the mixer."""
        x = add(x, self.mixer(getattr(self, f"{self.kind}_norm")(x), positions, state), self.residual_scale)
        if trim:
            x, ids = trim.keep_last(x), trim.last_ids
        return add(x, self.feed_forward(self.feed_forward_norm(x), mask, ids), self.residual_scale)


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
        self.blocks = nn.ModuleList(Block(config, layer) for layer in config.layers)
        self.norm = RMSNorm(config.d_model, config.norm_eps)
        self.head = None if config.tie_embeddings else nn.Parameter(torch.empty(config.vocab_size, config.d_model))
        self.reset_parameters()

    def train(self, mode: bool = True) -> Self:
        if mode:
            release_leases()
        return super().train(mode)

    def reset_parameters(self) -> None:
        """Draw the decoder's own weights. Like torch's modules, it leaves its children to theirs."""
        nn.init.normal_(self._output_weight, std=math.sqrt(0.3 / self.config.d_model))
        if self.head is not None:
            # Small embeddings are drowned by the first updates: all tokens look alike, and go to the same experts.
            nn.init.normal_(self.embedding)

    @property
    def max_length(self) -> int:
        return self.config.max_length

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    def forward(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map ids [B, L] to logits [B, L, V]."""
        return functional.linear(self._hidden(ids, mask), self._output_weight)

    def loss(self, ids: Tensor, targets: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the mean cross-entropy of `targets` [B, L], the token after each position or -100."""
        hidden = self._hidden(ids, mask).flatten(0, 1)
        return functional.linear_cross_entropy(hidden, self._output_weight, targets.flatten())

    def step(self, step: Step) -> Tensor:
        """Read tokens into their sequences' state, and give the logits [S, V] of each sequence's next."""
        return functional.linear(self._hidden(step.ids, None, step)[:, 0], self._output_weight)

    def state_specs(self) -> list[StateSpec]:
        """What each layer keeps of a sequence, on the model's device and under the present autocast."""
        weight, device = self.embedding, self.embedding.device
        narrow = functional.is_quantized(weight) or weight.itemsize < 4
        dtype = torch.float32 if functional.is_quantized(weight) or (narrow and weight.is_cpu) else weight.dtype
        if torch.is_autocast_enabled(device.type) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(device.type)
        return [block.mixer.state_spec(dtype, device, narrow) for block in self.blocks]  # type: ignore[union-attr, operator]

    def generate(self, ids: Tensor, max_new_tokens: int = 64, temperature: float = 0.0, **options: Any) -> Tensor:
        """Continue ids [B, L] to [B, L + max_new_tokens], with the options of `models.generate`."""
        from sparsegate.models.generation import generate  # the engine is built on this module

        return generate(self, ids, max_new_tokens, temperature, **options)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write a model folder. It has a config.json only once it is whole."""
        checkpoint = own_format(self.config, self.lazy_weights(), self.tokenizer)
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
        """Build a model in eval mode around `weights`, with no copy. Quantised ones are frozen."""
        with without_weights():
            model = cls(config, tokenizer)
        assign_weights(model, weights, origin)
        return model.eval()

    @property
    def _output_weight(self) -> Tensor:
        return self.embedding if self.head is None else self.head

    def _hidden(self, ids: Tensor, mask: Tensor | None, step: Step | None = None) -> Tensor:
        """Of every token or, in a step, of each sequence's last."""
        if ids.ndim != 2:
            raise ValueError(f"ids has shape {list(ids.shape)}; give [batch, length].")
        positions = Positions(step.positions if step else torch.arange(ids.shape[1], device=ids.device))
        x = multiply(functional.embedding(ids, self.embedding), self.config.embedding_scale)
        for layer, block in enumerate(self.blocks):
            trim = step if step and step.trim and layer == len(self.blocks) - 1 else None
            x = block(x, ids, mask, positions, step.states[layer] if step else None, trim)
        return multiply(self.norm(step.keep_last(x) if step else x), 1 / self.config.logit_divisor)
