"""Small layers and training steps for the tests."""

import torch

from sparsegate.layers import Balancer, MoE

WIDTH = 12


def small(name, **overrides):
    """A preset with weights large enough to route decisively. No two of its sizes are equal."""
    moe = MoE.preset(name, **{"d_model": WIDTH, "d_expert": 5, "num_experts": 16, "backend": "torch", **overrides})
    with torch.no_grad():
        for weight in moe.parameters():
            weight.normal_(std=0.4)
        if moe.config.selection_bias:
            moe.router.bias.normal_(std=0.1)
    return moe


def transparent(num_experts, top_k=1, **settings):
    """A layer whose router's logits are its input."""
    moe = MoE(num_experts, 3, num_experts, top_k, **{"z_loss": 0.0, "backend": "torch", **settings})
    with torch.no_grad():
        moe.router.weight.copy_(torch.eye(num_experts))
    return moe


def batch(sequences=2, length=20, dtype=torch.float32):
    """Tokens with something in common, which loads experts unevenly, and their ids."""
    x = torch.randn(sequences, length, WIDTH, dtype=dtype) + 0.5
    return x.requires_grad_(), torch.randint(5, (sequences, length)) * 7


def balanced(model, lr=0.0, **options):
    """A Balancer, and the optimiser that it follows."""
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, **options)
    return Balancer(model, optimizer), optimizer


def step(model, *inputs, forward=None):
    """One training step that leaves the weights alone. Gives the output, the gradients and the metrics."""
    model.zero_grad()
    balancer, optimizer = balanced(model)
    y = (model if forward is None else forward)(*inputs)
    balancer.attach(y.square().sum()).backward()
    optimizer.step()
    return y, {name: weight.grad for name, weight in model.named_parameters()}, balancer.metrics()
