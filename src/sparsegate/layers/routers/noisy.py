"""Noisy top-k gating, flat and in two levels (Shazeer et al., arXiv:1701.06538)."""

import torch
from torch import Tensor, nn

from sparsegate.functional import grouped_linear
from sparsegate.functional.losses import expert_counts
from sparsegate.functional.routing import can_fuse_routing, fused_top_k
from sparsegate.layers.config import MoEConfig
from sparsegate.layers.routers.base import LinearRouter, project, softmax_weights
from sparsegate.layers.routing import Routing, Tokens, top_indices

_NOISE_FLOOR = 0.01
_FEW_EXPERTS = 128  # scoring all of so many costs less than sorting tokens by group


class NoisyRouter(LinearRouter):
    """Top-k on logits with Gaussian noise of a learned size. All weights start at zero, so noise alone routes."""

    def __init__(self, config: MoEConfig) -> None:
        super().__init__(config)
        self.noise_weight = nn.Parameter(torch.empty_like(self.weight))

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, x: Tensor, tokens: Tokens, picks: Tensor | None = None) -> Routing:
        logits, noise = self._logits_and_noise(self.jittered(x), self.weight, self.noise_weight)
        picks, weights, chances = self._gate(logits, noise, self.config.top_k, self.config.renormalize, picks)
        return Routing(picks, weights, logits, smooth_load=None if chances is None else _total(chances, tokens.mask))

    def _logits_and_noise(self, x: Tensor, weight: Tensor, noise_weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits and, in training, the logits of the noise's size: one matmul, so one gradient for x."""
        if not self.training:
            return project(self, x, weight), None
        logits, noise = project(self, x, torch.cat([weight, noise_weight])).chunk(2, -1)
        return logits, noise

    def _gate(
        self, logits: Tensor, noise: Tensor | None, k: int, renormalize: bool, picks: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Picks, weights and, given noise, each option's chance of being picked were its noise drawn again (eq. 9)."""
        if picks is None and self.may_fuse and can_fuse_routing(logits):
            return *fused_top_k(logits, k, bool(renormalize)), None
        if noise is None:
            picks = top_indices(logits, k) if picks is None else picks
            return picks, softmax_weights(logits, picks, renormalize), None
        std = nn.functional.softplus(noise) + _NOISE_FLOOR
        noisy = torch.addcmul(logits, std, torch.randn_like(std))
        best = top_indices(noisy, min(k + 1, noisy.shape[1]))
        if k == noisy.shape[1]:
            chances = torch.ones_like(noisy)
        else:
            # An option must beat the k-th best of the others: the runner-up if it is in, the last one in if it is out.
            last_in, runner_up = noisy.gather(1, best[:, k - 1 :]).chunk(2, 1)
            margin = (logits - runner_up.where(noisy > runner_up, last_in)) / std
            chances = torch.special.ndtr(margin.clamp(-8, 8))  # further out, gradients turn denormal and slow
        picks = best[:, :k] if picks is None else picks
        return picks, softmax_weights(noisy, picks, renormalize), chances


class HierarchicalRouter(NoisyRouter):
    """Chooses `top_groups` groups, then experts within each (appendix B).

    Where there are many experts, it scores only those of the chosen groups.

    `weight` [E, D] holds the second level, group after group. A level that makes a single choice keeps its raw
    probability even under `renormalize`, or it would get no gradient.
    """

    def __init__(self, config: MoEConfig) -> None:
        super().__init__(config)
        self.group_weight = nn.Parameter(torch.empty(config.num_groups, config.d_model))
        self.group_noise_weight = nn.Parameter(torch.empty_like(self.group_weight))

    def forward(self, x: Tensor, tokens: Tokens, picks: Tensor | None = None) -> Routing:
        config, count = self.config, x.shape[0]
        num_groups, top_groups = config.num_groups, config.top_groups
        size, each = config.num_experts // num_groups, config.top_k // top_groups
        groups = members = None
        if picks is not None:
            groups, members = picks[:, ::each] // size, (picks % size).view(-1, each)

        x = self.jittered(x)
        group_logits, noise = self._logits_and_noise(x, self.group_weight, self.group_noise_weight)
        groups, group_weights, group_chances = self._gate(
            group_logits, noise, top_groups, config.renormalize and top_groups > 1, groups
        )

        # From here on, a row is a token in one of its groups.
        logits, noise = self._within_groups(x, groups)
        members, weights, chances = self._gate(logits, noise, each, config.renormalize and each > 1, members)

        load = None
        if group_chances is not None and chances is not None:
            real = groups if tokens.mask is None else groups.where(tokens.mask[:, None], num_groups)
            within = chances.new_zeros(num_groups + 1, size).index_add(0, real.flatten(), chances)[:-1]
            per_token = _total(group_chances, tokens.mask) / expert_counts(real, num_groups).clamp(min=1)
            load = (per_token[:, None] * within).flatten()
        return Routing(
            (groups.reshape(-1, 1) * size + members).view(count, config.top_k),
            (group_weights.view(-1, 1) * weights).view(count, config.top_k),
            torch.cat([group_logits, logits.reshape(count, top_groups * size)], 1),
            smooth_load=load,
        )

    def _within_groups(self, x: Tensor, groups: Tensor) -> tuple[Tensor, Tensor | None]:
        """As `_logits_and_noise`, with a row for each token and each of its groups [T, G], over that group alone."""
        matrices = self.weight.unflatten(0, (self.config.num_groups, -1))
        if self.config.num_experts <= _FEW_EXPERTS:
            size = matrices.shape[1]
            columns = (groups[..., None] * size + torch.arange(size, device=x.device)).flatten(1)
            logits, noise = self._logits_and_noise(x, self.weight, self.noise_weight)
            noise = None if noise is None else noise.gather(1, columns).view(-1, size)
            return logits.gather(1, columns).view(-1, size), noise
        rows = x[:, None].expand(-1, groups.shape[1], -1).flatten(0, 1)
        if self.training:
            matrices = torch.cat([matrices, self.noise_weight.view_as(matrices)], 1)
        scores = grouped_linear(rows, groups.flatten(), matrices.to(rows.dtype), self.backend)
        if not self.training:
            return scores, None
        logits, noise = scores.chunk(2, -1)
        return logits, noise


def _total(chances: Tensor, mask: Tensor | None) -> Tensor:
    return (chances if mask is None else chances * mask[:, None]).sum(0)
