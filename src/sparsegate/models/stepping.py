"""Passes with no Python between their kernels. A prompt's is rehearsed; a step's is recorded once, and replayed."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.utils.hooks import RemovableHandle

from sparsegate import functional
from sparsegate.layers import MoE
from sparsegate.layers.tape import Tape

if TYPE_CHECKING:
    from sparsegate.kernels.cpu.recording import Recording

_log = logging.getLogger(__name__)

_JOBS_AT_A_TIME = 16  # about a layer


def read_prompt(model: nn.Module, run: Callable[..., Tensor]) -> Tensor:
    """`run()`, a pass of the model on a CPU with no gradients, which holds every tensor that it reads.

    A large kernel flushes the interpreter from the caches, so Python is several times faster if it goes first.
    The rehearsal is of `run(trim=True)`, which may skip the last block's work on earlier tokens: no hook or tape
    would miss it, and in eval mode a decoder routes each token on its own.
    """
    if torch._C._len_torch_dispatch_stack() or not _is_plain(model) or any(tape.running for tape in _tapes(model)):
        return run()
    from sparsegate.kernels.cpu.recording import Recording

    recording = Recording(lambda: run(trim=True), rehearsal=True)
    result = None if recording.obstacle else recording.replay(_JOBS_AT_A_TIME)
    return run() if result is None else result


class Stepper:
    """The steps of one model over one cache. Where a replay could differ from the pass, it runs the pass.

    Attributes:
        recording: the pass that is replayed, if any. It reads the parameters that the model had when it was made.
    """

    def __init__(self) -> None:
        self.recording: Recording | None = None
        self._circumstances: object = None

    def __reduce__(self) -> tuple[type["Stepper"], tuple[()]]:
        return Stepper, ()  # a recording holds addresses, so a copy of a cache makes its own

    def step(self, model: nn.Module, run: Callable[[Tensor], Tensor], ids: Tensor, vocab_size: int) -> Tensor:
        """`run(ids)` for ids [B, 1], where `run` is a pass of the model with no gradients."""
        # A dispatch mode would miss a replay. A forked worker keeps one thread, and would wait for the recorded rest.
        settings = torch.is_autocast_enabled("cpu"), torch._C._len_torch_dispatch_stack(), torch.get_num_threads()
        circumstances = model, model.training, RemovableHandle.next_id, settings  # every new hook takes the next id
        if circumstances != self._circumstances:
            self.recording, self._circumstances = None, circumstances
            if ids.is_cpu and ids.dtype == torch.int64 and _is_plain(model):
                return self._record(model, run, ids)
        if self.recording is None or any(tape.running for tape in self._tapes):
            return run(ids)
        if ids.dtype != torch.int64 or not all(0 <= token < vocab_size for (token,) in ids.tolist()):
            return run(ids)
        self._ids.copy_(ids)
        logits = self.recording.replay()
        return run(ids) if logits is None else logits.clone()

    def _record(self, model: nn.Module, run: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        from sparsegate.kernels.cpu.recording import Recording

        with torch.inference_mode(False):  # a later step may run outside it, and must be able to write here
            self._ids = torch.empty(ids.shape, dtype=torch.int64, device="cpu")
        self._ids.copy_(ids)
        self._weights = [each.detach() for each in (*model.parameters(), *model.buffers())]  # outlive a replacement
        self._tapes = _tapes(model)
        recording = Recording(lambda: run(self._ids))
        if recording.obstacle:
            _log.debug("Decoding runs eagerly, because the model calls %s.", recording.obstacle)
        else:
            self.recording = recording
        return recording.result.clone()


def _tapes(model: nn.Module) -> list[Tape]:
    return [each.tape for each in model.modules() if isinstance(each, MoE)]


def _is_plain(model: nn.Module) -> bool:
    """Whether a pass runs only our own code, in eval mode. Anyone else's may have effects that no tensor shows."""
    if modules._global_forward_hooks or modules._global_forward_pre_hooks or torch.is_autocast_enabled("cpu"):
        return False
    return functional.choose_backend("auto", "cpu", torch.float32) == "cpu" and all(
        type(each).__module__.startswith(("sparsegate.", "torch.nn.modules.container"))
        and not (each.training or each._forward_hooks or each._forward_pre_hooks or each._compiled_call_impl)
        and not any(callable(value) for value in vars(each).values())  # a method that was replaced
        for each in model.modules()
    )
