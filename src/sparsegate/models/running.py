"""Where and how a model runs: its device, its mode and its tokenizer."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import nn

from sparsegate.machine.threads import fit_to_quota
from sparsegate.models.interface import LanguageModel
from sparsegate.models.tokenizer import Tokenizer
from sparsegate.models.tokenizer_files import TOKENIZER_FILE

_MODE_LOCKS: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Resolve "auto" to the accelerator if there is one, and refuse a device that this machine lacks.

    Apple's GPU must be asked for by name: it has no fused kernels, and Apple's processor has.
    """
    fit_to_quota()
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if (name := str(name)) == "auto":
        return torch.device("cpu") if best.type == "mps" else best
    present = ["cpu"]
    if best.type != "cpu":
        present += [best.type, *(f"{best.type}:{i}" for i in range(torch.accelerator.device_count()))]
    if name not in present:
        raise ValueError(f"device={name!r} is not available here; choose auto or {', '.join(present)}.")
    return torch.device(name)


def device_of(model: LanguageModel) -> torch.device:
    return next(model.parameters()).device


def module_of(model: LanguageModel) -> nn.Module:
    """Return the model as the module that it is; a Protocol cannot say so."""
    assert isinstance(model, nn.Module)
    return model


def tokenizer_of(model: LanguageModel) -> Tokenizer:
    if model.tokenizer is None:
        raise ValueError(f"The model has no tokenizer, so it cannot read text; put its {TOKENIZER_FILE} in its folder.")
    return model.tokenizer


@contextmanager
def inference(model: LanguageModel) -> Iterator[None]:
    """Run without gradients and in eval mode, where routing is causal. Threads take turns, as the mode is shared."""
    module = module_of(model)
    with _MODE_LOCKS.setdefault(module, threading.RLock()), torch.no_grad():
        training = [each for each in module.modules() if each.training]
        try:
            if training:
                module.eval()
            yield
            _set_training(training)
        except BaseException:  # unlike `finally`, this also covers a Ctrl-C in the line above
            _set_training(training)
            raise


def _set_training(modules: list[nn.Module]) -> None:
    for module in modules:
        module.training = True
