"""What generation, evaluation and training ask of a model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from torch import Tensor, nn

from sparsegate.models.tokenizer import Tokenizer

IGNORE = -100
"""The target of a position that has no loss."""


class LanguageModel(Protocol):
    """A `torch.nn.Module` that predicts the next token: our decoder, or a wrapped transformers model.

    To generate, any but our decoder also needs `next_logits(ids [B, L], cache) -> (logits [B, V], cache)`, which reads
    ids that follow those in its own cache, or in None.
    """

    tokenizer: Tokenizer | None

    @property
    def max_length(self) -> int:
        """The longest sequence that the model was made for."""

    @property
    def vocab_size(self) -> int:
        """How many ids it can read."""

    def __call__(self, ids: Tensor) -> Tensor:
        """Map ids [B, L] to logits [B, L, V]."""

    def loss(self, ids: Tensor, targets: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the mean cross-entropy, without auxiliary losses.

        Args:
            ids: [B, L].
            targets: [B, L], the token that follows each position (already shifted), or IGNORE.
            mask: [B, L], True for real tokens. Padding is on the right.
        """

    def generate(self, ids: Tensor, max_new_tokens: int = 64, temperature: float = 0.0) -> Tensor:
        """Continue ids [B, L] to [B, L + max_new_tokens]."""

    def save(self, folder: Path) -> None:
        """Write the files that `sparsegate.load` reads, the tokenizer's among them, into a new or empty folder."""

    def parameters(self) -> Iterator[nn.Parameter]: ...
