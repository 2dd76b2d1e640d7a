"""The state to resume from, in one file that is replaced whole."""

from pathlib import Path

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from sparsegate.models.storage import read_tensors, staged, write_tensors

CHECKPOINT_FILE = "checkpoint.safetensors"


class Position(BaseModel):
    """How far a run has come. The first step of each process is left untimed, since it may compile kernels."""

    step: int = 0
    tokens: int = 0
    timed_tokens: int = 0
    timed_seconds: float = 0.0
    valid_step: int = 0
    valid_loss: float | None = None
    metrics_bytes: int = 0


def save_checkpoint(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, position: Position) -> None:
    tensors = _changing(model) | _generators(next(model.parameters()).device)
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{key}": tensor for key, tensor in state.items()}
    with staged(folder) as scratch:
        write_tensors(scratch / CHECKPOINT_FILE, tensors, {"position": position.model_dump_json()})


def load_checkpoint(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> Position:
    """Restore the model, the optimiser and the random generators."""
    file = folder / CHECKPOINT_FILE
    tensors, metadata = read_tensors(file)
    for name, tensor in _changing(model).items():
        if name not in tensors or tensors[name].shape != tensor.shape:
            raise ValueError(f"{file} does not fit this run's model: it has no {name} of shape {list(tensor.shape)}.")
        tensor.detach().copy_(tensors.pop(name))

    state: dict[int, dict[str, Tensor]] = {}
    for name in [name for name in tensors if name.startswith("optimizer/")]:
        _, index, key = name.split("/")
        # Copied, because a tensor that maps the file would keep it on disk after the next checkpoint replaces it.
        state.setdefault(int(index), {})[key] = tensors.pop(name).clone()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    device = next(model.parameters()).device
    torch.set_rng_state(tensors["generator/cpu"].clone())
    if device.type != "cpu" and (stored := tensors.get(f"generator/{device.type}")) is not None:
        torch.get_device_module(device).set_rng_state(stored.clone(), device)
    return Position.model_validate_json(metadata["position"])


def _changing(model: nn.Module) -> dict[str, Tensor]:
    """Return what training can change: the trained parameters, and buffers such as routing biases."""
    stored = model.state_dict().keys()
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    return {f"model/{name}": tensor for name, tensor in (parameters | buffers).items()}


def _generators(device: torch.device) -> dict[str, Tensor]:
    states = {"generator/cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[f"generator/{device.type}"] = torch.get_device_module(device).get_rng_state(device)
    return states
