"""What all routers share."""

import torch
from torch import Tensor, nn

from sparsegate.functional import linear
from sparsegate.functional.fusion import can_fuse
from sparsegate.functional.routing import can_fuse_routing, fused_logits
from sparsegate.layers.config import MoEConfig
from sparsegate.layers.initialization import initialize
from sparsegate.layers.routing import Routing, Tokens
from sparsegate.layers.totals import Totals
from sparsegate.torch_internals import Float32Buffers


class Router(Float32Buffers):
    """Chooses experts and weighs them. The layer adds padding, capacity, `routed_scale` and the configured losses.

    `forward` must change no state, since activation checkpointing runs it twice; `update` is the place for that.
    A router's floating-point buffers stay float32 when the model is cast: bfloat16 would lose their small steps.
    """

    backend = "auto"  # the layer sets its own

    def __init__(self, config: MoEConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, x: Tensor, tokens: Tokens, picks: Tensor | None = None) -> Routing:
        """Route tokens.

        Args:
            x: [T, D] in float32 or float64, with zeros for padding. Autocast is off.
            tokens: Their layout, mask and ids.
            picks: [T, K] ids from an earlier pass. If given, weigh these experts instead of choosing.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(x, tokens, picks=None).")

    @property
    def may_fuse(self) -> bool:
        """Not in training: checkpointing may run a pass without gradients and then with, and both must choose alike."""
        return not self.training and self.backend in ("auto", "cpu")

    def update(self, totals: Totals) -> None:
        """Move the router's buffers after an optimiser step. Every rank gets the same totals."""

    def reset_parameters(self) -> None:
        """Give parameters and buffers their first values."""


class LinearRouter(Router):
    """A router whose logits are a linear function of the token, with `weight` [E, D]."""

    def __init__(self, config: MoEConfig) -> None:
        super().__init__(config)
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.d_model))

    def reset_parameters(self) -> None:
        initialize(self.weight, self.config)

    def jittered(self, x: Tensor) -> Tensor:
        """In training, scale each feature by a draw from U(1 - jitter, 1 + jitter) (Switch Transformer, app. C)."""
        jitter = self.config.jitter
        if not (self.training and jitter):
            return x
        # Each token reads its own window of one row of draws. Its D factors are independent, as published, and
        # drawing T * D of them would cost more than all the rest of routing.
        count, width = x.shape
        draws = torch.rand(count + width, dtype=x.dtype, device=x.device) * (2 * jitter) + (1 - jitter)
        return x * draws.as_strided((count, width), (1, 1))

    def logits(self, x: Tensor) -> Tensor:
        """[T, E] logits, in the precision of x."""
        return project(self, self.jittered(x), self.weight)


def project(router: Router, x: Tensor, weight: Tensor) -> Tensor:
    """Map [T, D] by [N, D] weights, in the precision of x whatever that of the weights."""
    if router.may_fuse and can_fuse_routing(x, weight):
        return fused_logits(x, weight)
    backend = "auto" if router.backend in ("auto", "cpu") and can_fuse(x, weight) else "torch"
    return linear(x, weight.to(x.dtype), backend=backend)


def softmax_weights(logits: Tensor, picks: Tensor, renormalize: bool) -> Tensor:
    """The softmax weights of the picked logits: over the picks alone if `renormalize`, or else over all."""
    return logits.gather(-1, picks).softmax(-1) if renormalize else logits.softmax(-1).gather(-1, picks)


def normalized(scores: Tensor) -> Tensor:
    """Scale rows to sum to 1. A row of zeros stays so."""
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can look at a tensor's values without stalling a device or breaking a compiled graph."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()
