"""The methods as their papers state them: plain float64 loops that share no code with the library.

Each router takes [T, D] tokens and gives, per token, a dict of expert -> weight, and the auxiliary loss. Random
numbers come from torch's generator, in the shapes and order in which the layer draws them.
"""

import math

import torch
import torch.nn.functional as F


def expert(x, up, down, activation):
    hidden = up @ x
    if activation == "relu":
        return down @ hidden.clamp(min=0)
    if activation == "gelu":
        return down @ F.gelu(hidden)
    gate, value = hidden.chunk(2)
    return down @ ({"swiglu": F.silu, "geglu": F.gelu}[activation](gate) * value)


def layer(name, x, token_ids, weights, config, length):
    """The output and the auxiliary loss of one training pass. `weights` holds the layer's state by name."""
    routes, loss = ROUTERS[name](x, weights=weights, config=config, token_ids=token_ids, length=length)
    rows = []
    for token, route in zip(x, routes, strict=True):
        y = torch.zeros_like(token)
        for e, weight in route.items():
            y = y + weight * expert(token, weights["experts.up"][e], weights["experts.down"][e], config.activation)
        if config.shared_experts:
            y = y + expert(token, weights["shared.up"][0], weights["shared.down"][0], config.activation)
        rows.append(y)
    return torch.stack(rows), loss


def best(scores, k):
    values = scores.tolist()
    return sorted(range(len(values)), key=lambda i: -values[i])[:k]


def shares(choices, num_experts):
    flat = [e for chosen in choices for e in chosen]
    return torch.tensor([flat.count(e) / len(flat) for e in range(num_experts)], dtype=torch.float64)


def balance(probs, choices):
    return probs.shape[1] * (shares(choices, probs.shape[1]) * probs.mean(0)).sum()


def z(logits):
    return logits.exp().sum(1).log().square().mean()


def cv2(values):
    return (values - values.mean()).square().mean() / (values.mean() ** 2 + 1e-10)


def first_come(routes, capacity):
    used = {}
    for route in routes:
        for e in list(route):
            used[e] = used.get(e, 0) + 1
            if used[e] > capacity:
                del route[e]
    return routes


def jacobs(x, weights, **_):
    return [dict(enumerate(p)) for p in (x @ weights["router.weight"].T).softmax(1)], 0


def noisy_gate(token, weight, noise_weight, draws, k):
    clean, std = weight @ token, F.softplus(noise_weight @ token) + 0.01
    noisy = clean + std * draws
    chosen = best(noisy, k)
    chances = []
    for i in range(len(clean)):
        others = torch.cat([noisy[:i], noisy[i + 1 :]])
        to_beat = others[best(others, k)[-1]]
        chances.append(0.5 + 0.5 * torch.erf((clean[i] - to_beat) / std[i] / math.sqrt(2)))
    return dict(zip(chosen, noisy[chosen].softmax(0), strict=True)), torch.stack(chances)


def importance(routes, num_experts):
    zero = torch.zeros((), dtype=torch.float64)
    return torch.stack([sum(route.get(e, zero) for route in routes) for e in range(num_experts)])


def shazeer(x, weights, config, **_):
    draws = torch.randn(len(x), config.num_experts, dtype=torch.float64)
    matrices = weights["router.weight"], weights["router.noise_weight"]
    routes, chances = zip(*(noisy_gate(t, *matrices, d, 4) for t, d in zip(x, draws, strict=True)), strict=True)
    return routes, 0.1 * cv2(importance(routes, config.num_experts)) + 0.1 * cv2(sum(chances))


def hierarchical(x, weights, config, **_):
    groups, size = config.num_groups, config.num_experts // config.num_groups
    draws = torch.randn(len(x), groups, dtype=torch.float64)
    inner_draws = iter(torch.randn(2 * len(x), size, dtype=torch.float64))
    routes, group_load, inner_chances = [], 0, [[] for _ in range(groups)]
    for token, draw in zip(x, draws, strict=True):
        chosen, chances = noisy_gate(
            token, weights["router.group_weight"], weights["router.group_noise_weight"], draw, 2
        )
        group_load = group_load + chances
        routes.append({})
        for g, outer in chosen.items():
            rows = slice(g * size, (g + 1) * size)
            matrices = weights["router.weight"][rows], weights["router.noise_weight"][rows]
            inner, chances = noisy_gate(token, *matrices, next(inner_draws), 2)
            inner_chances[g].append(chances)
            routes[-1].update({g * size + j: outer * weight for j, weight in inner.items()})
    load = torch.cat([group_load[g] * sum(each) / len(each) for g, each in enumerate(inner_chances)])
    return routes, 0.1 * cv2(importance(routes, config.num_experts)) + 0.1 * cv2(load)


def top_two(probs, draws, capacity, threshold, rejected_count):
    choices = [best(p, 2) for p in probs]
    routes, counters = [{} for _ in probs], [0] * probs.shape[1]
    for rank in range(2):
        for t, chosen in enumerate(choices):
            e, gate = chosen[rank], probs[t, chosen[rank]] / probs[t, chosen].sum()
            wanted = rank == 0 or gate / threshold > draws[t, 1]
            if wanted and counters[e] < capacity:
                routes[t][e] = gate
            counters[e] += bool(wanted or rejected_count)
    return routes, 0.01 * balance(probs, [chosen[:1] for chosen in choices])


def gshard(x, weights, config, **_):
    probs, draws = (x @ weights["router.weight"].T).softmax(1), torch.rand(len(x), 2, dtype=torch.float64)
    return top_two(probs, draws, math.ceil(2 * len(x) / config.num_experts), 0.5, rejected_count=True)


def st_moe(x, weights, config, **_):
    logits, draws = x @ weights["router.weight"].T, torch.rand(len(x), 2, dtype=torch.float64)
    capacity = math.ceil(1.25 * len(x) / config.num_experts)
    routes, loss = top_two(logits.softmax(1), draws, capacity, 0.2, rejected_count=False)
    return routes, loss + 0.001 * z(logits)


def switch(x, weights, config, **_):
    count, width = x.shape
    factors = 0.99 + 0.02 * torch.rand(count + width, dtype=torch.float64)
    probs = torch.stack([(weights["router.weight"] @ (x[t] * factors[t : t + width])).softmax(0) for t in range(count)])
    choices = [best(p, 1) for p in probs]
    routes = [{e: p[e]} for p, (e,) in zip(probs, choices, strict=True)]
    return first_come(routes, math.ceil(1.25 * count / config.num_experts)), 0.01 * balance(probs, choices)


def expert_choice(x, weights, config, **_):
    probs = (x @ weights["router.weight"].T).softmax(1)
    routes = [{} for _ in x]
    for e in range(config.num_experts):
        for t in best(probs[:, e], math.ceil(2 * len(x) / config.num_experts)):
            routes[t][e] = probs[t, e]
    return routes, 0


def sinkhorn(x, weights, config, **_):
    logits = x @ weights["router.weight"].T
    count, num_experts = logits.shape
    h = logits.detach()
    v = -(h - h.amax(1, keepdim=True)).amax(0)  # any start converges; this is the layer's
    for _ in range(30):
        u = -math.log(count) - (h + v).logsumexp(1, keepdim=True)
        if ((h + u + v).exp().sum(0) - 1 / num_experts).abs().sum() < 0.01:
            break
        v = -math.log(num_experts) - (h + u).logsumexp(0)
    probs = logits.softmax(1)
    routes = [{e: p[e] for e in best(row + v, 1)} for row, p in zip(h, probs, strict=True)]
    return first_come(routes, math.ceil(2 * count / num_experts)), 0.01 * balance(probs, [best(p, 1) for p in probs])


def hashed(x, config, token_ids, **_):
    routes = [{i % config.num_experts: 1.0} for i in token_ids.tolist()]
    return first_come(routes, math.ceil(2 * len(x) / config.num_experts)), 0


def mixtral(x, weights, **_):
    logits = x @ weights["router.weight"].T
    routes = [dict(zip(best(h, 2), h[best(h, 2)].softmax(0), strict=True)) for h in logits]
    return routes, 0.01 * balance(logits.softmax(1), routes)


def olmoe(x, weights, **_):
    logits = x @ weights["router.weight"].T
    routes = [{e: p[e] for e in best(p, 8)} for p in logits.softmax(1)]
    return routes, 0.01 * balance(logits.softmax(1), routes) + 0.001 * z(logits)


def deepseek_moe(x, weights, config, length, **_):
    probs = (x @ weights["router.weight"].T).softmax(1)
    routes = [{e: p[e] for e in best(p, 6)} for p in probs]
    losses = []
    for start in range(0, len(x), length):
        f = config.num_experts * shares(routes[start : start + length], config.num_experts)
        p = probs[start : start + length].mean(0)
        devices = sum(part.mean() * mass.sum() for part, mass in zip(f.chunk(4), p.chunk(4), strict=True))
        losses.append(0.01 * (f * p).sum() + 0.01 * devices)
    return routes, sum(losses) / len(losses)


def deepseek_v3(x, weights, config, length, **_):
    scores = (x @ weights["router.weight"].T).sigmoid()
    size, routes = config.num_experts // 8, []
    for s in scores:
        biased = (s + weights["router.bias"]).detach()
        kept = best(torch.stack([group[best(group, 2)].sum() for group in biased.chunk(8)]), 4)
        chosen = [e for e in best(biased, len(s)) if e // size in kept][:8]
        routes.append({e: 2.5 * s[e] / s[chosen].sum() for e in chosen})
    losses = [balance(s / s.sum(1, keepdim=True), [best(row, 8) for row in s]) for s in scores.split(length)]
    return routes, 0.0001 * sum(losses) / len(losses)


ROUTERS = {
    "jacobs": jacobs,
    "shazeer": shazeer,
    "shazeer-hierarchical": hierarchical,
    "gshard": gshard,
    "switch": switch,
    "st-moe": st_moe,
    "expert-choice": expert_choice,
    "sinkhorn": sinkhorn,
    "hash": hashed,
    "mixtral": mixtral,
    "olmoe": olmoe,
    "deepseek-moe": deepseek_moe,
    "deepseek-v3": deepseek_v3,
}
