"""The processes of one job, and how they agree. A lone process is a world of size 1."""

import atexit
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from sparsegate.torch_internals import set_timeout

_NO_TIMEOUT = timedelta(days=1)
# A thread of gloo's needs the GIL to free a finished collective, and aborts the process if Python is exiting by then.
# destroy_process_group does not wait for it while a mesh holds the group.
_SETTLING_SECONDS = 0.2
_SHARED_ERRORS = (ValueError, OSError, ImportError, MemoryError)
# gloo raises plain RuntimeErrors. They name a file of its transport, unless another pending collective timed out first.
_LOST_BY_GLOO = re.compile("gloo/transport|Application timeout caused pair closure")


class World:
    """Every rank must make the same calls in the same order. Rank 0 is the main rank.

    Attributes:
        local_size: the ranks on this machine, this one included.
    """

    _made_group: ClassVar[bool] = False

    def __init__(self) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if _is_joined() else (0, 1)
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if self.size > 1 else 1
        self.is_main = self.rank == 0
        self._timeout: timedelta | None = None
        self._groups: list[dist.ProcessGroup] = []  # besides the default one, whose timeout they do not inherit

    @staticmethod
    def launched_size() -> int:
        """How many processes this one was started among."""
        if _is_joined():
            return dist.get_world_size()
        return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1

    @staticmethod
    def launched_rank() -> int:
        return dist.get_rank() if _is_joined() else int(os.environ["RANK"]) if World.launched_size() > 1 else 0

    @classmethod
    @contextmanager
    def joined(cls, timeout: float, way_out: str) -> Iterator[Self]:
        """Join the processes that torchrun started, if it did. A process group that exists already is used as it is.

        One made here lasts until Python exits: a second would find the first's addresses in torchrun's store.

        Raises:
            ConnectionError: another rank has died, or has not answered for `timeout` seconds.
        """
        atexit.unregister(_leave)  # after an error, NCCL would wait there for ranks that are elsewhere
        try:
            if cls.launched_size() > 1 and not _is_joined():
                backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
                dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
                atexit.register(time.sleep, _SETTLING_SECONDS)
                World._made_group = True
            world = cls()
            world._timeout = timedelta(seconds=timeout) if World._made_group else None
            world._set_timeout(world._timeout)
            yield world
        except RuntimeError as error:
            if not (isinstance(error, dist.DistError) or _LOST_BY_GLOO.search(str(error))):
                raise
            cause = re.sub(r"^\[.*?\] *", "", str(error)).partition("\n")[0].partition(". ")[0].rstrip(".")
            raise ConnectionError(
                f"Rank {cls.launched_rank()} lost contact with another rank, which has ended or has not "
                f"answered for {timeout:g} s ({cause}). {way_out}"
            ) from error
        if World._made_group:
            atexit.register(_leave)

    def gather[Result](self, value: Result) -> list[Result]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def on_all[Result](self, work: Callable[[], Result]) -> Result:
        """Do `work` on every rank. If input or surroundings fail it on any, all raise that error."""
        return self._share(work, keep=True)

    def on_main[Result](self, work: Callable[[], Result]) -> Result:
        """As `on_all`, for work that the main rank does alone. All ranks get its result."""
        return self._share(work if self.is_main else lambda: None, keep=False)

    def take_device(self, device: torch.device) -> None:
        """Give each rank of a machine an accelerator of its own."""
        if self.size == 1 or device.type == "cpu":
            return
        index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.accelerator.device_count()
        if device.index is not None or index >= count:
            raise ValueError(
                f"device={str(device)!r} cannot serve the {self.local_size} ranks of this machine, as each takes one "
                f"of its {count} devices; name no index, and start no more ranks than that."
            )
        torch.accelerator.set_device_index(index)

    @contextmanager
    def without_timeout(self) -> Iterator[None]:
        """Lift the timeout, for work of any length. A rank that dies is still noticed, since its sockets close."""
        self._set_timeout(_NO_TIMEOUT)
        yield
        self._set_timeout(self._timeout)

    def mesh(self, device: torch.device, expert_ranks: int) -> DeviceMesh:
        """Neighbouring ranks share a set of experts, so that tokens stay within a machine where they can.

        Its groups get the world's timeout when the next `without_timeout` block ends.
        """
        shape = (self.size // expert_ranks, expert_ranks)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("data", "expert"))
        self._groups += mesh.get_all_groups()
        return mesh

    def _share(self, work: Callable[[], Any], *, keep: bool) -> Any:
        try:
            result = work()
        except _SHARED_ERRORS as error:
            kind = next(kind for kind in _SHARED_ERRORS if isinstance(error, kind))
            self.gather(kind(f"On rank {self.rank}: {error}"))
            raise
        outcomes = self.gather(None if keep else result)
        if failure := next((each for each in outcomes if isinstance(each, _SHARED_ERRORS)), None):
            raise failure
        return result if keep else outcomes[0]

    def _set_timeout(self, timeout: timedelta | None) -> None:
        if self._timeout and timeout:
            for group in (None, *self._groups):
                set_timeout(group, timeout)


def _is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def _leave() -> None:
    if _is_joined():
        dist.destroy_process_group()
