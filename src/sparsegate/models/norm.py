"""Root-mean-square normalisation (arXiv:1910.07467)."""

from torch import Tensor, nn

from sparsegate import functional


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.weight, self.eps)
