"""One way in for every model: ours, and those of transformers."""

import json
import logging
from os import PathLike, fspath

import torch

from sparsegate.checkpoints import Checkpoint, Source, UnsupportedError
from sparsegate.checkpoints.adapters import AdaptedCheckpoint
from sparsegate.checkpoints.precision import Precision, float_dtype
from sparsegate.models import LanguageModel
from sparsegate.models.running import choose_device

log = logging.getLogger(__name__)


def load(
    folder_or_hub_id: str | PathLike[str],
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    *,
    device: str | torch.device = "cpu",
    prefer_transformers: bool = False,
) -> LanguageModel:
    """Load a language model, in eval mode. No pickle and no remote code is run.

    It is our `Decoder` wherever that gives the same logits, and otherwise an `hf.CausalLM`.

    Args:
        folder_or_hub_id: a run folder, a model folder, a transformers checkpoint or a PEFT adapter, here or on the hub.
        dtype: a torch dtype or its name. By default, the one that the weights are stored in.
        quantize: "int8" or "int4".
        device: "cpu", "cuda", "cuda:1" and so on, or "auto" for the accelerator if there is one.
        prefer_transformers: give an `hf.CausalLM` for any checkpoint of transformers.
    """
    name, precision = fspath(folder_or_hub_id), Precision(float_dtype(dtype), quantize, choose_device(device))
    source = Source(name)
    if source.is_ours or not prefer_transformers:
        try:
            return (AdaptedCheckpoint if source.is_adapter else Checkpoint)(source).load(precision)
        except UnsupportedError as error:
            log.info("%s runs in transformers, because %s.", name, error)
    return _load_in_transformers(name, precision)


def _load_in_transformers(name: str, precision: Precision) -> LanguageModel:
    from sparsegate import hf  # without the extra, this says what to install

    try:
        model = hf.load(name, precision.dtype, precision.quantize)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"A JSON file of {name} is cut short or damaged ({error}); copy it again.") from error
    except (ValueError, OSError, ImportError, MemoryError):
        raise
    except Exception as error:  # a config that transformers does not check fails with any type, deep in a model
        reason = " ".join(str(error).split())
        raise ValueError(f"transformers cannot load {name}: {reason}; check its files, or copy them again.") from error
    return model.to(precision.device).eval()
