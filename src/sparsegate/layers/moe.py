"""The Mixture-of-Experts layer."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from sparsegate.functional.checks import without_autocast
from sparsegate.functional.elementwise import add, multiply, sigmoid
from sparsegate.functional.losses import widen
from sparsegate.kernels.backends import BACKENDS
from sparsegate.layers.capacity import admit
from sparsegate.layers.config import MoEConfig
from sparsegate.layers.experts import Experts
from sparsegate.layers.initialization import initialize
from sparsegate.layers.ledger import Ledger
from sparsegate.layers.presets import preset_settings
from sparsegate.layers.routers import ROUTERS, RouterFactory
from sparsegate.layers.routers.base import project
from sparsegate.layers.routing import Routing, Tokens
from sparsegate.layers.tape import Tape
from sparsegate.layers.totals import Totals
from sparsegate.layers.validation import validate


class MoE(nn.Module):
    """A feed-forward layer that runs each token through a few of many experts.

    By default: softmax top-k routing, no drops, SwiGLU experts, a balance loss and a z-loss. Training it takes a
    `Balancer`, which applies those losses.

    Args:
        d_model: The width of a token, D.
        d_expert: The hidden width of an expert, F.
        num_experts: The number of routed experts, E.
        top_k: The experts that a token uses, K. None means all of them.
        router: The name of a built-in router, or a subclass of `Router`.
        backend: The kernels of the matmuls, as in `functional.experts`.
        **settings: Any other field of `MoEConfig`.
    """

    shared_gate: nn.Parameter | None
    dispatcher: Callable[..., Tensor] | None = None  # `parallel.shard` sets one, for experts on other ranks

    def __init__(
        self,
        d_model: int,
        d_expert: int,
        num_experts: int,
        top_k: int | None,
        *,
        router: str | RouterFactory = "token-choice",
        backend: str = "auto",
        **settings: Any,
    ) -> None:
        super().__init__()
        if router == "custom" or isinstance(router, nn.Module) or not (isinstance(router, str) or callable(router)):
            raise ValueError("A router of your own is built from the layer's config; pass its class, router=MyRouter.")
        if backend not in BACKENDS:
            raise ValueError(f"There is no backend {backend!r}; choose one of {', '.join(BACKENDS)}.")
        sizes = {"d_model": d_model, "d_expert": d_expert, "num_experts": num_experts, "top_k": top_k}
        name = router if isinstance(router, str) else "custom"
        self.config = config = validate(MoEConfig, {**sizes, "router": name, **settings})

        self.router = (ROUTERS[router] if isinstance(router, str) else router)(config)
        self.router.backend = backend
        self.router.reset_parameters()
        self.experts = Experts(config, config.num_experts, config.d_expert, backend)
        # Shared experts all have weight 1, so they are one wider expert.
        shared_width = config.shared_experts * config.d_shared
        self.shared = Experts(config, 1, shared_width, backend) if shared_width else None
        self.shared_gate = nn.Parameter(torch.empty(1, config.d_model)) if config.shared_gate else None
        if self.shared_gate is not None:
            initialize(self.shared_gate, config)
        self.ledger = Ledger(config.num_experts, config)
        choices = config.num_experts if config.router == "expert-choice" else config.top_k
        self.tape = Tape(config.num_experts, choices, abstains=config.router in ("expert-choice", "custom"))

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> Self:
        """A published method, by its name in `PRESETS`. `d_model` and `d_expert` are required; keywords override it."""
        sizes: dict[str, Any] = {"d_model": None, "d_expert": None}  # the validator reports one that is missing
        return cls(**sizes | preset_settings(name, overrides))

    @classmethod
    def from_config(cls, config: MoEConfig, *, backend: str = "auto", router: RouterFactory | None = None) -> Self:
        """The layer that a config describes. `router` is for a config whose router is "custom"."""
        settings: dict[str, Any] = config.model_dump() | {"router": router or config.router}
        return cls(**settings, backend=backend)

    def reset_parameters(self) -> None:
        """Draw all weights afresh and clear the routing state, as after `to_empty` on a layer built on "meta"."""
        self.router.reset_parameters()
        self.experts.reset_parameters()
        if self.shared is not None:
            self.shared.reset_parameters()
        if self.shared_gate is not None:
            initialize(self.shared_gate, self.config)

    def forward(self, x: Tensor, mask: Tensor | None = None, token_ids: Tensor | None = None) -> Tensor:
        """Map [..., D] to [..., D]. The axis before D is the sequence. The residual is the caller's to add.

        Args:
            x: The tokens.
            mask: [...], True for real tokens. Padding gives zeros, and is absent from losses, counts and capacity.
            token_ids: [...] vocabulary ids, for routers that read them.
        """
        rows, tokens = self._flatten(x, mask, token_ids)
        with without_autocast(x.device):
            routing = self._route(rows, tokens)
            weights = self.ledger.track(routing, tokens) if self.ledger.follows(self, rows) else routing.weights
        if self.tape.running:
            self.tape.write(routing, tokens, rows)
        shared = None if self.shared is None else self._run_shared
        return self._run_experts(rows, routing.expert_ids, weights, routing.max_rows, shared).reshape(x.shape)

    def route(self, x: Tensor, mask: Tensor | None = None, token_ids: Tensor | None = None) -> Routing:
        """The routing that `forward` would use, with the tokens flattened to T rows. It is not recorded.

        In training it is balanced and counted as a pass of the layer, if backward comes through its weights.
        """
        rows, tokens = self._flatten(x, mask, token_ids)
        with without_autocast(x.device):
            routing = self._route(rows, tokens)
            if not self.ledger.follows(self, rows):
                return routing
            if not torch.compiler.is_compiling():
                self.ledger.guard_scores(routing)
            return routing._replace(weights=self.ledger.track(routing, tokens))

    def expert_outputs(self, x: Tensor) -> Tensor:
        """Every routed expert's own output, [..., E, D], as `functional.competitive_loss` needs."""
        rows, _ = self._flatten(x, None, None)
        count = self.config.num_experts
        ids = torch.arange(count, device=x.device).repeat(rows.shape[0])[:, None]
        weights = torch.ones_like(ids, dtype=torch.float32)
        outputs = self._run_experts(rows.repeat_interleave(count, 0), ids, weights)
        return outputs.view(*x.shape[:-1], count, x.shape[-1])

    def settle(self, totals: Totals) -> None:
        """Move the router's state. The `Balancer` calls this after each optimiser step."""
        self.router.update(totals)

    def extra_repr(self) -> str:
        return f"top_k={self.config.top_k}"

    def _flatten(self, x: Tensor, mask: Tensor | None, token_ids: Tensor | None) -> tuple[Tensor, Tokens]:
        width = self.config.d_model
        if x.ndim == 0 or x.shape[-1] != width:
            raise ValueError(f"x has shape {list(x.shape)}, but d_model={width}; pass [..., {width}].")
        if not x.is_floating_point():
            raise TypeError(f"x has dtype {x.dtype}; pass floating-point activations. Ids go in token_ids.")
        tokens = Tokens.of(x.shape[:-1], mask, token_ids)
        rows = x.reshape(-1, width)
        # Attention can leave NaN in padding, and even a zero gradient times NaN would spoil the weights.
        return rows if tokens.mask is None else rows.where(tokens.mask[:, None], 0), tokens

    def _route(self, rows: Tensor, tokens: Tokens) -> Routing:
        config, no_expert = self.config, self.config.num_experts
        replayed = self.tape.read(tokens, rows.device) if self.tape.running else None
        routing: Routing = self.router(widen(rows), tokens, None if replayed is None else replayed.picks)
        chosen = routing.expert_ids
        if tokens.mask is not None:
            routing = routing._replace(expert_ids=chosen.where(tokens.mask[:, None], no_expert))
        if replayed is not None:
            routing = routing._replace(expert_ids=replayed.expert_ids, picks=routing.expert_ids)
        elif config.router != "expert-choice":  # whose experts keep to their capacity themselves
            routing = admit(routing, tokens.mask, config, self.training)
        if routing.expert_ids is not chosen:
            routing = routing._replace(weights=routing.weights.where(routing.expert_ids != no_expert, 0))
        if config.routed_scale != 1:
            routing = routing._replace(weights=multiply(routing.weights, config.routed_scale))
        return routing

    def _run_experts(
        self,
        rows: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        max_rows: int | None = None,
        shared: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        if self.dispatcher is not None:
            return self.dispatcher(self.experts, rows, expert_ids, weights, shared)
        y: Tensor = self.experts(rows, expert_ids, weights, max_rows)
        return y if shared is None else add(y, shared(rows))

    def _run_shared(self, rows: Tensor) -> Tensor:
        assert self.shared is not None
        ids = rows.new_zeros(rows.shape[0], 1, dtype=torch.int64)
        if self.shared_gate is None:
            return self.shared(rows, ids, torch.ones_like(ids, dtype=torch.float32))
        with without_autocast(rows.device):
            gate = sigmoid(project(self.router, widen(rows), self.shared_gate))
        return self.shared(rows, ids, gate)
