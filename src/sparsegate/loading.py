"""One way in for every model: ours, and those of transformers."""

import logging
from os import PathLike, fspath

import torch

from sparsegate.checkpoints import Source, UnsupportedError, open_checkpoint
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
        folder_or_hub_id: a run folder, a model folder, a transformers checkpoint or a PEFT adapter, here or on the hub;
            or a GGUF file, by its path or as "repo:Q4_K_M".
        dtype: a torch dtype or its name. By default, the one that the weights are stored in.
        quantize: "int8" or "int4".
        device: "cpu", "cuda", "cuda:1" and so on, or "auto" for the accelerator if there is one.
        prefer_transformers: give an `hf.CausalLM` for any checkpoint of transformers.
    """
    name, precision = fspath(folder_or_hub_id), Precision(float_dtype(dtype), quantize, choose_device(device))
    source = Source(name)
    if source.is_ours or not prefer_transformers:
        try:
            return open_checkpoint(source).load(precision)
        except UnsupportedError as error:
            log.info("%s runs in transformers, because %s.", name, error)
    from sparsegate import hf  # without the extra, this says what to install

    return hf.load(name, precision.dtype, precision.quantize).to(precision.device).eval()
