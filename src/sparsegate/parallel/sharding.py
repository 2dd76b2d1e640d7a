"""One call that spreads a model over a device mesh."""

from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.weak import WeakIdKeyDictionary

from sparsegate.functional.row_parts import RowParts
from sparsegate.kernels.quantization import stored
from sparsegate.layers import MoE
from sparsegate.layers.shards import chunk, is_sharded, local
from sparsegate.parallel.dispatcher import TokenDispatcher, Traffic
from sparsegate.parallel.placing import check_initializable, in_order_of_building, own_tensors, place
from sparsegate.parallel.replicas import Replicas
from sparsegate.torch_internals import flattened

_ATTRIBUTE = "_sparsegate_sharding"
_LANGUAGE_MODEL_METHODS = ("loss", "step", "next_logits")  # FSDP2 would gather weights for `forward` only


class Sharding:
    """What `shard` has made of a model.

    Attributes:
        group: all the ranks of the mesh. They share a batch.
        expert_ranks: over how many of them each layer's experts are spread.
    """

    def __init__(self, group: dist.ProcessGroup, expert_ranks: int, traffic: Traffic, replicas: Replicas) -> None:
        self.group, self.expert_ranks, self._traffic, self._replicas = group, expert_ranks, traffic, replicas

    @staticmethod
    def of(model: nn.Module) -> "Sharding | None":
        """The result of the `shard` call on this model, if there was one."""
        return getattr(model, _ATTRIBUTE, None)

    def no_sync(self) -> AbstractContextManager[None]:
        """Let gradients accumulate on each rank. The next backward pass outside this block averages them."""
        return self._replicas.paused()

    def take_traffic(self) -> Traffic:
        """This rank's load and the bytes of tokens and their gradients that it sent, since the last call."""
        taken = replace(self._traffic)
        self._traffic.load = self._traffic.bytes_sent = 0
        return taken


def shard(
    model: nn.Module, mesh: DeviceMesh, *, dtype: torch.dtype | None = None, fsdp: bool = False, **fsdp_options: Any
) -> Sharding:
    """Spread the experts of a model's `MoE` layers over ranks, in place, and make the rest data-parallel.

    Every rank of the mesh then passes its own tokens, and gradients are those of the mean of the ranks' losses.
    Make the optimiser after this call.

    Args:
        model: Any module. What lies on the meta device is drawn by its `reset_parameters`, a shard at a time.
        mesh: Experts are sharded over its last dimension. If it has two, they are copied over the first.
        dtype: Cast floating-point weights to this, after they are sharded.
        fsdp: Shard the other weights too, over all ranks with FSDP2. Each item of a `ModuleList` is a unit.
        **fsdp_options: For `fully_shard`.
    """
    _check(model, mesh, fsdp, fsdp_options)
    everyone = flattened(mesh)
    group, device, traffic = everyone.get_group(), torch.device(mesh.device_type), Traffic()
    units = {model, *(unit for each in model.modules() if isinstance(each, nn.ModuleList) for unit in each)}
    gathered_dtype = getattr(fsdp_options.get("mp_policy"), "param_dtype", None)
    experts: set[nn.Parameter] = set()
    sharded = WeakIdKeyDictionary()

    for module in in_order_of_building(model):
        if isinstance(module, MoE) and mesh.shape[-1] > 1:
            experts |= _shard_experts(module, mesh, sharded)
            module.dispatcher = TokenDispatcher(
                mesh.get_group(mesh.ndim - 1), module.config.num_experts, traffic, gathered_dtype
            )
        place(module, device, dtype)
        for tensor in own_tensors(module):
            if not is_sharded(tensor):
                dist.broadcast(stored(tensor.detach()), group=group, group_src=0)
            elif tensor in experts and mesh.ndim > 1:
                dist.broadcast(stored(local(tensor.detach())), group=mesh.get_group(0), group_src=0)
        if fsdp and module in units and type(module).forward is not nn.Module.forward:
            _fully_shard(module, everyone, experts, fsdp_options)

    sharding = Sharding(group, mesh.shape[-1], traffic, _replicas(model, mesh, group, experts))
    setattr(model, _ATTRIBUTE, sharding)
    return sharding


def has_fsdp() -> bool:
    from torch.distributed.fsdp import FSDPModule

    return hasattr(FSDPModule, "set_reduce_scatter_unused_params")


def check_divides(num_experts: int, ranks: int) -> None:
    if num_experts % ranks:
        raise ValueError(
            f"num_experts={num_experts} does not divide over {ranks} expert-parallel ranks; "
            f"use a number of ranks that divides {num_experts}, or a multiple of {ranks} experts."
        )


def _check(model: nn.Module, mesh: DeviceMesh, fsdp: bool, fsdp_options: dict[str, Any]) -> None:
    if mesh.ndim > 2 or (mesh.ndim == 2 and not mesh.mesh_dim_names):
        raise ValueError(
            f"The mesh has shape {list(mesh.shape)}; give it one dimension, or two with "
            "mesh_dim_names=('data', 'expert')."
        )
    if fsdp_options and not fsdp:
        raise TypeError(f"{next(iter(fsdp_options))} is not an option of shard; those of FSDP2 need fsdp=True.")
    if fsdp and not has_fsdp():
        raise ValueError(
            f"FSDP2 in torch {torch.__version__} mixes up the gradients of weights that only some ranks use; "
            "upgrade torch, or leave fsdp out."
        )
    if any(map(Sharding.of, model.modules())) or any(map(is_sharded, model.parameters())):
        raise ValueError(f"{type(model).__name__} is sharded already; call shard once, and leave FSDP2 to fsdp=True.")
    layers = [module for module in model.modules() if isinstance(module, MoE)]
    if not layers and mesh.shape[-1] > 1:
        raise ValueError(
            f"{type(model).__name__} holds no sparsegate.MoE layer, so it has no experts to spread over "
            f"{mesh.shape[-1]} ranks; for data parallelism alone, give the mesh a last dimension of 1."
        )
    for layer in layers:
        check_divides(layer.config.num_experts, mesh.shape[-1])
        if mesh.shape[-1] > 1 and isinstance(layer.experts.up, RowParts):
            raise ValueError(
                f"The experts are held as a GGUF file has them, which cannot be spread over {mesh.shape[-1]} ranks; "
                "use one expert-parallel rank, or start from the original checkpoint."
            )
    check_initializable(model)


def _shard_experts(layer: MoE, mesh: DeviceMesh, sharded: WeakIdKeyDictionary) -> set[nn.Parameter]:
    """`sharded` remembers what became of each whole stack, so that layers which share one go on sharing it."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    last = mesh.ndim - 1
    for name, whole in list(layer.experts.named_parameters()):
        if not (is_sharded(whole) or whole in sharded):
            view = chunk(whole.detach(), 0, mesh.get_local_rank(last), mesh.size(last))
            device = mesh.device_type
            part = torch.empty_like(view, device=device) if whole.is_meta else view.to(device, copy=True).contiguous()
            spread = DTensor.from_local(part, mesh, [*[Replicate()] * last, Shard(0)])
            sharded[whole] = nn.Parameter(spread, whole.requires_grad)
        setattr(layer.experts, name, sharded.get(whole, whole))
    return set(layer.experts.parameters())


def _replicas(model: nn.Module, mesh: DeviceMesh, everyone: dist.ProcessGroup, experts: set[nn.Parameter]) -> Replicas:
    weights = list(model.parameters())
    copied = [each for each in weights if not is_sharded(each) or (each in experts and mesh.ndim > 1)]
    replicas = Replicas(everyone, {each: mesh.get_group(0) if each in experts else everyone for each in copied})
    # Weights are mostly used in the order of their declaration, so backward is done with those that follow a layer.
    positions = {weight: position for position, weight in enumerate(weights, 1)}
    ends = {
        each: max(map(positions.__getitem__, each.parameters())) for each in model.modules() if isinstance(each, MoE)
    }
    for layer, (start, stop) in zip(ends, pairwise([*ends.values(), None]), strict=True):
        replicas.send_at(layer, weights[start:stop])
    return replicas


def _fully_shard(module: nn.Module, mesh: DeviceMesh, experts: set[nn.Parameter], options: dict[str, Any]) -> None:
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
    from torch.distributed.tensor import Shard

    def placement(weight: Tensor) -> Shard:
        # Cut by its first dimension, a stack of one expert would lie on one rank and be padded on all the others.
        return Shard(int(weight.ndim > 1 and len(weight) == 1 and weight.shape[1] % mesh.size() == 0))

    if isinstance(module, MoE):  # it returns a view, and FSDP2 loses its hook on one that is then changed in place
        module.register_forward_hook(lambda _layer, _inputs, output: output.clone())
    # Otherwise the root keeps whole weights after a pass without backward, and they are not the optimiser's.
    defaults: dict[str, Any] = {"reshard_after_forward": True, "shard_placement_fn": placement}
    unit = fully_shard(module, mesh=mesh, ignored_params=experts, **defaults | options)
    unit.set_reduce_scatter_unused_params(True, recurse=False)
    for method in _LANGUAGE_MODEL_METHODS:
        if hasattr(type(module), method):
            register_fsdp_forward_method(module, method)
