"""Sharded tensors on disk, and on their way to one file. A rank holds no more than its own part and one piece."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor

from sparsegate.kernels.quantization import stored
from sparsegate.layers.shards import chunk, local, sharded_dims

_FILE_BYTES = 1 << 28  # the writer builds each file in memory
_PIECE_NUMBERS = 1 << 22


def save_shards(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Have every rank write its parts, through torch.distributed.checkpoint. Of equal copies, one is written.

    The files are safetensors that state their own offsets. The default storage would write pickles.
    """
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    ends = accumulate(tensor.nbytes // _ranks_over(tensor) for tensor in tensors.values())
    files = {name: 1 + end // _FILE_BYTES for name, end in zip(tensors, ends, strict=True)}
    with _as_os_error(f"Could not write in {folder}"):
        save(dict(tensors), storage_writer=HuggingFaceStorageWriter(str(folder), files, save_distributed=True))


def load_shards(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fill tensors, whole or cut in any way, from what `save_shards` wrote."""
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader
    from torch.distributed.checkpoint.state_dict_loader import load

    with _as_os_error(f"Could not read {folder}"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        reader = HuggingFaceStorageReader(str(folder))
        # The reader infers a tensor from the parts that it finds, and would leave a missing one unfilled.
        stored: Any = reader.read_metadata().state_dict_metadata
        for name, tensor in tensors.items():
            if name not in stored or sum(part.sizes.numel() for part in stored[name].chunks) != tensor.numel():
                raise ValueError(f"{folder} has no whole {name} of shape {list(tensor.shape)}; copy it again.")
        load(dict(tensors), storage_reader=reader, no_dist=True)


def pieces_for_main(tensor: Any) -> Iterator[Tensor]:
    """Yield consecutive flat pieces of a tensor on rank 0. The others must iterate too, and ignore theirs."""
    part = stored(local(tensor.detach()))
    own = part.flatten()
    if not sharded_dims(tensor):
        yield own
        return
    ((mesh_dim, dim),) = sharded_dims(tensor).items()
    assert tensor.shape[:dim].numel() == 1, "the parts are not consecutive"
    group = tensor.device_mesh.get_group(mesh_dim)
    shape = (*tensor.shape[: dim + 1], *part.shape[dim + 1 :])
    if 0 not in dist.get_process_group_ranks(group):  # these ranks hold another copy
        return
    for owner in range(group.size()):
        count = chunk(torch.empty(shape, device="meta"), dim, owner, group.size()).numel()
        for start in range(0, count, _PIECE_NUMBERS):
            size = min(_PIECE_NUMBERS, count - start)
            piece = own[start : start + size] if owner == group.rank() else own.new_empty(size)
            dist.broadcast(piece, group=group, group_src=owner)
            yield piece


def _ranks_over(tensor: Any) -> int:
    return max((tensor.device_mesh.size(mesh_dim) for mesh_dim in sharded_dims(tensor)), default=1)


@contextmanager
def _as_os_error(what: str) -> Iterator[None]:
    """The library wraps every error, with its traceback, in an exception that is no `Exception`."""
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        yield
    except SafetensorError as error:
        raise OSError(f"{what}: {error}") from error
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise OSError(f"{what}: {cause}") from cause
