"""The experts as a plain float64 loop over pairs, sharing no code with the library."""

import torch
from torch.nn import functional as F


def _gated(function):
    return lambda h: function(h[: len(h) // 2]) * h[len(h) // 2 :]


ACTIVATIONS = {
    "swiglu": _gated(F.silu),
    "geglu": _gated(F.gelu),
    "relu": F.relu,
    "gelu": F.gelu,
    "relu2": lambda h: F.relu(h) ** 2,
}


def experts(expert_ids, activation, x, weights, post=None, **parameters):
    def layer(name, expert, inputs):
        out = matrices[name][expert] @ inputs
        return out + parameters[f"{name}_bias"][expert] if f"{name}_bias" in parameters else out

    matrices = {}
    for name in "up", "down":
        low_rank = parameters[f"{name}_b"] @ parameters[f"{name}_a"] if f"{name}_a" in parameters else 0
        matrices[name] = (parameters[name] + low_rank).unbind()
    rows = []
    for token, choices, shares in zip(x.unbind(), expert_ids.tolist(), weights.unbind(), strict=True):
        total = token * 0
        for expert, share in zip(choices, shares.unbind(), strict=True):
            if expert < len(matrices["up"]):
                out = layer("down", expert, activation(layer("up", expert, token)))
                total = total + share * (post(out, expert) if post else out)
        rows.append(total)
    return torch.stack(rows) if rows else x * 0


def results(function, tensors, grad):
    """The output of `function(**tensors)` and the gradient of each tensor, by name."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    out = function(**leaves)
    gradients = torch.autograd.grad(out, list(leaves.values()), grad.to(out.dtype), materialize_grads=True)
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def assert_matches(ours, reference, tensors, dtype, grad=None):
    """Hold the output and every gradient of `ours` to those of `reference` in float64, by relative error."""
    if grad is None:
        with torch.no_grad():
            grad = torch.randn_like(ours(**tensors))
    got = results(ours, tensors, grad)
    expected = results(reference, {name: tensor.cpu().double() for name, tensor in tensors.items()}, grad.cpu())
    for name, value in expected.items():
        assert got[name].shape == value.shape, name
        assert got[name].dtype == (tensors[name].dtype if name in tensors else dtype), name
        assert (got[name].cpu().double() - value).norm() <= TOLERANCES[dtype] * value.norm(), name
    return got
