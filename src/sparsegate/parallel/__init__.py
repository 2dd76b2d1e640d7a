"""Expert parallelism on torch.distributed. docs/distributed.md describes it."""

from sparsegate.parallel.dispatcher import Traffic
from sparsegate.parallel.gradients import by_layout, clip_grad_norm_, total_norm
from sparsegate.parallel.placing import materialize
from sparsegate.parallel.sharding import Sharding, shard
from sparsegate.parallel.storage import load_shards, save_shards

__all__ = [
    "Sharding",
    "Traffic",
    "by_layout",
    "clip_grad_norm_",
    "load_shards",
    "materialize",
    "save_shards",
    "shard",
    "total_norm",
]
