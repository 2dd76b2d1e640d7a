"""The state to resume from, at any number of ranks.

One file holds every tensor that is whole on a rank. Sharded ones are written first, into a folder of their step, and
that file then lists them. So replacing it is what replaces a checkpoint, and an unlisted folder is a leftover.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from sparsegate.layers.shards import is_sharded, local, own_part
from sparsegate.models.storage import WEIGHTS_FILE, reading, staged
from sparsegate.models.tensors import LazyTensor, read_safetensors, write_safetensors
from sparsegate.parallel import load_shards, save_shards
from sparsegate.parallel.world import World
from sparsegate.training.metrics import check_log

CHECKPOINT_FILE = "checkpoint.safetensors"

_SHARDS = re.compile(r"shards-\d+")


class TrainState(BaseModel):
    """How far a run has come. The first step of each process is left untimed, since it may compile kernels."""

    step: int = 0
    tokens: int = 0
    timed_tokens: int = 0
    timed_seconds: float = 0.0
    valid_step: int = 0
    valid_loss: float | None = None
    metrics_bytes: int = 0
    metrics_digest: str | None = None
    run_id: str | None = None


class _Shards(BaseModel):
    """The names of the sharded tensors, and the size and the digest of each of their files."""

    names: list[str] = []
    files: dict[str, int] = {}
    digests: dict[str, str] = {}


def save_checkpoint(
    folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, state: TrainState, *, with_frozen: bool = False
) -> None:
    """Every rank calls this, with the same folder. `with_frozen` is for frozen weights that no base holds."""
    world, tensors = World(), _kept(model, with_frozen)
    for index, weight in enumerate(_trained(model)):
        tensors |= {f"optimizer/{index}/{key}": each for key, each in optimizer.state.get(weight, {}).items()}
    for states in world.gather(_generators(model, world.rank)):
        tensors |= states
    sharded = {name: tensors.pop(name).detach() for name in list(tensors) if is_sharded(tensors[name])}
    shards = _shards_folder(folder, state)

    def commit() -> None:
        metadata = {"position": state.model_dump_json()}
        if sharded:
            _sync(shards)
            digests = {name: digest_of(shards / name) for name in _sizes(shards)}
            metadata["shards"] = _Shards(names=list(sharded), files=_sizes(shards), digests=digests).model_dump_json()
        metadata["digest"] = _digest(tensors, metadata)
        with staged(folder) as scratch:
            lazy = {name: LazyTensor.of(tensor) for name, tensor in tensors.items()}
            write_safetensors(scratch / CHECKPOINT_FILE, lazy, metadata)
        for old in [each for each in folder.iterdir() if _SHARDS.fullmatch(each.name) and each != shards]:
            _sync(folder)  # a power cut must not keep this removal and lose the rename
            shutil.rmtree(old, ignore_errors=True)

    world.on_main(lambda: shutil.rmtree(shards, ignore_errors=True))
    if sharded:
        try:
            save_shards(shards, sharded)
        except OSError:  # on every rank. What was written may be what fills the disk.
            if world.is_main:
                shutil.rmtree(shards, ignore_errors=True)
            raise
    world.on_main(commit)


def check_checkpoint(folder: Path, run_id: str | None) -> None:
    """Refuse a checkpoint, if there is one, that is damaged, is another run's, or lies beside another log."""
    if not (file := folder / CHECKPOINT_FILE).exists():
        return
    whole, metadata = _mapped(file)
    state, shards = _described(file, metadata)
    with reading(file):
        # Releases up to 0.2.0 stored neither an id nor digests.
        digest = metadata.pop("digest", None)
        if (digest or state.run_id) and digest != _digest(whole, metadata):
            raise ValueError("its contents do not match its digest")
    if state.run_id not in (None, run_id):
        raise ValueError(f"{file} is of another run than the one in {folder}; restore this run's own.")
    if shards.names:
        _check_whole(_shards_folder(folder, state), shards)
    check_log(folder, state.metrics_bytes, state.metrics_digest)


def load_checkpoint(
    folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, *, with_frozen: bool = False
) -> TrainState:
    """Restore the model, the optimiser and the random generators. A rank reads only its own part of each tensor."""
    file = folder / CHECKPOINT_FILE
    whole, metadata = _mapped(file)
    state, shards = _described(file, metadata)
    if with_frozen and state.run_id is None:  # releases up to 0.2.0 stored them only in the model
        whole = {f"model/{name}": tensor for name, tensor in _mapped(folder / WEIGHTS_FILE)[0].items()} | whole

    targets, trained = _kept(model, with_frozen), dict(enumerate(_trained(model)))
    for name in (name for name in (*whole, *shards.names) if name.startswith("optimizer/")):
        _, index, key = name.split("/")
        if (weight := trained.get(int(index))) is None:
            raise ValueError(f"{file} does not fit this run's model, which has no weight for {name}.")
        count = torch.empty((), dtype=torch.float32, device=weight.device) if key == "step" else None
        targets[name] = optimizer.state[weight][key] = torch.empty_like(weight) if count is None else count

    sharded = {name: targets.pop(name).detach() for name in shards.names if name in targets}
    for name, target in targets.items():
        if name not in whole or whole[name].shape != target.shape:
            raise ValueError(f"{file} does not fit this run's model: it has no {name} of shape {list(target.shape)}.")
        local(target.detach()).copy_(own_part(whole[name], target))
    if sharded:
        load_shards(_shards_folder(folder, state), sharded)

    # A rank that the stored run did not have keeps the seed that it was started with.
    device = next(model.parameters()).device
    for name in _generators(model, World().rank).keys() & whole.keys():
        try:
            if name.split("/")[1] == "cpu":
                torch.set_rng_state(whole[name].clone())
            else:
                torch.get_device_module(device).set_rng_state(whole[name].clone(), device)
        except RuntimeError as error:
            raise ValueError(f"{file} is damaged in {name} ({error}); copy it again from its source.") from error
    return state


def began_in_transformers(folder: Path) -> bool:
    """Whether the run's checkpoint names transformers' weights. It must then go on there, on the same base."""
    file = folder / CHECKPOINT_FILE
    return file.exists() and any(name.startswith("model/model.") for name in read_safetensors(file)[0])


def seed_rank(seed: int, rank: int) -> None:
    """Give each rank noise of its own, once all have drawn the same model."""
    if rank:
        torch.manual_seed(int(np.random.SeedSequence([seed, rank]).generate_state(1)[0]))


def digest_of(file: Path) -> str:
    """The SHA-256 of a file, or "" if it is not there."""
    if not file.is_file():
        return ""
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def _digest(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    digest = hashlib.sha256(str(sorted(metadata.items())).encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _described(file: Path, metadata: Mapping[str, str]) -> tuple[TrainState, _Shards]:
    with reading(file):
        state = TrainState.model_validate_json(metadata.get("position", ""))
        return state, _Shards.model_validate_json(metadata.get("shards", "{}"))


def _mapped(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    tensors, metadata = read_safetensors(file)
    return {name: tensor.map() for name, tensor in tensors.items()}, metadata


def _trained(model: nn.Module) -> list[Tensor]:
    """The order that numbers the optimiser's state: matrices, then the rest."""
    return sorted((weight for weight in model.parameters() if weight.requires_grad), key=lambda each: each.ndim <= 1)


def _kept(model: nn.Module, with_frozen: bool) -> dict[str, Tensor]:
    """What a checkpoint holds of a model: the trained parameters, and buffers such as routing biases."""
    stored = model.state_dict().keys()
    parameters = {name: each for name, each in model.named_parameters() if each.requires_grad or with_frozen}
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    return {f"model/{name}": tensor for name, tensor in (parameters | buffers).items()}


def _generators(model: nn.Module, rank: int) -> dict[str, Tensor]:
    device, states = next(model.parameters()).device, {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return {f"generator/{kind}" + (f"/{rank}" if rank else ""): state for kind, state in states.items()}


def _shards_folder(folder: Path, state: TrainState) -> Path:
    return folder / f"shards-{state.step}"


def _sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in sorted(folder.glob("*.safetensors"))}


def _check_whole(folder: Path, shards: _Shards) -> None:
    odd = [name for name, _ in sorted(_sizes(folder).items() ^ shards.files.items())]
    if odd := odd or [name for name, digest in shards.digests.items() if digest_of(folder / name) != digest]:
        raise ValueError(
            f"{folder / odd[0]} is missing, cut short or not of this checkpoint; copy the run again from its source."
        )


def _sync(folder: Path) -> None:
    """Put a folder's list of files on disk."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
