"""The layer: routing's share of a training pass for each preset, and the cost of a token as experts are added."""

import torch

import sparsegate as sg
from benchmarks.timing import race, table
from sparsegate.layers import PRESETS


class Bypass(torch.nn.Module):
    """Stands in for the experts at next to no cost, while still giving the routing weights a gradient."""

    def forward(self, x, expert_ids, weights, *_):
        return weights.sum(1, keepdim=True).expand_as(x)


def training_pass(layer, tokens):
    """Forward and backward with the auxiliary losses, and the Balancer's part of a step."""
    x = torch.randn(tokens // 256, 256, layer.config.d_model, requires_grad=True)
    ids, grad = torch.randint(2**15, x.shape[:2]), torch.randn(x.shape).flatten()
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
    balancer = sg.Balancer(layer, optimizer)
    bypassed = isinstance(layer.experts, Bypass)

    def call():
        y = layer(x, token_ids=ids)
        balancer.attach(y[..., 0].sum() if bypassed else y.flatten() @ grad).backward()
        optimizer.step()
        layer.zero_grad()
        x.grad = None

    return call


def routing_shares():
    for name in PRESETS:
        whole, routing = (sg.MoE.preset(name, d_model=1024, d_expert=512, num_experts=32) for _ in range(2))
        routing.experts, routing.shared = Bypass(), None
        times = race({"whole": training_pass(whole, 2048), "routing": training_pass(routing, 2048)}, 0.1, rounds=2)
        yield name, *(f"{each * 1e3:.1f}" for each in times.values()), f"{times['routing'] / times['whole']:.1%}"


def costs_by_count(rows):
    first = None
    for experts in 8, 64, 512, 4096:
        name, tokens = "shazeer" if experts <= 64 else "shazeer-hierarchical", experts * rows // 4
        layer = sg.MoE.preset(name, d_model=256, d_expert=512, num_experts=experts, top_k=4)
        cost = race({name: training_pass(layer, tokens)}, rounds=2)[name] / tokens
        first = first or cost
        yield experts, name, f"{tokens:,}", f"{cost * 1e6:.1f}", f"{cost / first:.2f}"


def run(options):
    print("Routing and its losses, forward and backward, at D 1024, F 512, E 32, T 2048.")
    table(["Preset", "Layer, ms", "Routing, ms", "Share"], routing_shares())
    print(f"\nA training pass at D 256, F 512, K 4, with {options.rows} tokens for each expert.")
    table(["Experts", "Preset", "Tokens", "Microseconds a token", "Against 8 experts"], costs_by_count(options.rows))


def add_options(parser):
    parser.add_argument("--rows", type=int, default=128, help="tokens for each expert; a multiple of 128")
