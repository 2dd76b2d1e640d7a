"""One way in for every model: ours, and those of transformers."""

import json
from os import PathLike, fspath
from pathlib import Path

import torch

from sparsegate.models import Decoder, LanguageModel
from sparsegate.models.decoder import CONFIG_FILE
from sparsegate.models.running import choose_device, module_of

ADAPTER_FILE = "adapter_config.json"
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}


def load(
    folder_or_hub_id: str | PathLike[str],
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    *,
    device: str = "cpu",
) -> LanguageModel:
    """Load a language model, in eval mode. No pickle and no remote code is run.

    Args:
        folder_or_hub_id: a run folder, a model folder, a transformers checkpoint or a PEFT adapter, here or on the hub.
        dtype: a torch dtype or its name. By default, the one that the weights are stored in.
        device: "cpu", "cuda", "cuda:1" and so on, or "auto" for the accelerator if there is one.
    """
    if quantize is not None:
        raise ValueError(f"quantize={quantize!r} is not available; leave it out.")
    name, dtype, place = fspath(folder_or_hub_id), _dtype(dtype), choose_device(device)
    is_local = Path(name).exists()
    folder = Path(name) if is_local else _download(name, [CONFIG_FILE, ADAPTER_FILE])
    model: LanguageModel
    if _is_ours(folder, name):
        model = Decoder.load(folder if is_local else _download(name, ["*.json", "model.safetensors"])).to(dtype=dtype)
    else:
        from sparsegate import hf  # without the extra, this says what to install

        model = hf.load(name, dtype)
    module_of(model).to(place).eval()
    return model


def _dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if dtype is not None and found not in _DTYPES.values():
        raise ValueError(f"dtype={dtype!r} is not one that a model runs in; choose {', '.join(_DTYPES)}.")
    return found


def _is_ours(folder: Path, name: str) -> bool:
    config = folder / CONFIG_FILE
    if (folder / ADAPTER_FILE).is_file():
        return False
    if not config.is_file():
        raise FileNotFoundError(
            f"{name} is not a folder with a {CONFIG_FILE}; give a model's folder, or a run's once it has a checkpoint."
        )
    try:
        return "format_version" in json.loads(config.read_bytes())
    except (ValueError, TypeError) as error:
        raise ValueError(f"{config} is cut short or damaged ({error}); copy it again from its source.") from error


def _download(name: str, patterns: list[str]) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except huggingface_hub.errors.HFValidationError:
        raise FileNotFoundError(f"{name} does not exist; give a model's folder or a hub id.") from None
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        raise FileNotFoundError(
            f"{name} is not a folder here, and could not be fetched from the hub; check the name and the network."
        ) from error
    except huggingface_hub.errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name} is neither a folder here nor an open model on the hub; check the name, or run: hf auth login"
        ) from error
