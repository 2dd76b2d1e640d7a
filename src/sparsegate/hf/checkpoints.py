"""Loading a transformers checkpoint or a LoRA adapter, from a folder or the hub. No pickle and no remote code runs."""

import copy
import json
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.quantizers.auto import get_hf_quantizer

from sparsegate.checkpoints import Source
from sparsegate.checkpoints.adapters import Adapter
from sparsegate.hf.language_model import CausalLM
from sparsegate.hf.lora import apply_adapter, read_lora_config
from sparsegate.hf.meta_model import on_meta_device
from sparsegate.hf.quantization import Formats, choose_formats, quantize_model
from sparsegate.hf.saving import Origin, multimodal_class
from sparsegate.kernels.quantization import is_quantized
from sparsegate.models.memory import free_memory, gibibytes
from sparsegate.models.storage import read_json
from sparsegate.models.tensors import TensorSpec
from sparsegate.models.tokenizer import Tokenizer
from sparsegate.models.tokenizer_files import GENERATION_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE

# Options of an adapter that need more than a plain causal model with PEFT's layers in it.
_REFUSED = {
    "alora_invocation_tokens": "which turns it on by the prompt's tokens, outside the model",
    "arrow_config": "which routes between other adapters",
    "megatron_config": "which is for Megatron's layers",
}
# Quantisers whose layers multiply by the packed weights on any device. The others may widen them.
_PACKED = ("bitsandbytes", "gptq", "awq", "hqq", "quanto", "torchao")


def load(
    source: str | Path, dtype: torch.dtype | None = None, quantize: str | None = None, *, experts_only: bool = False
) -> CausalLM:
    """Load a causal language model, or an adapter with the base that it names, in eval mode.

    Args:
        source: a folder or a hub id.
        dtype: the default is the checkpoint's.
        quantize: "int8" or "int4", as for our own decoder.
        experts_only: quantise the routed experts and nothing else.
    """
    # An adapter records its base by this name, and must find it from any directory.
    stored = Source(str(Path(source).resolve() if Path(source).is_dir() else source))
    try:
        if adapter := Adapter(stored) if stored.is_adapter else None:
            _check_options(adapter)
        base = adapter.base if adapter else stored
        if base.gguf:
            raise ValueError(f"{base.name} is a GGUF file, which only our decoder runs; give the original checkpoint.")
        keys = list(adapter.tensors) if adapter else []
        model = _model(base, dtype, quantize, experts_only, whole=any(".language_model." in key for key in keys))
        origin = Origin(base, model, keys)
        if adapter:
            model = apply_adapter(model, adapter)
        return CausalLM(model.eval(), _tokenizer([stored, base], model), origin)
    except SafetensorError as error:
        raise ValueError(f"The weights of {source} are cut short or damaged ({error}); copy them again.") from error
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"A JSON file of {source} is cut short or damaged ({error}); copy it again.") from error
    except (ValueError, OSError, ImportError, MemoryError) as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ValueError(
            f"{source} needs custom code, which sparsegate never runs; upgrade transformers, or load the model "
            "yourself and wrap it in sparsegate.hf.CausalLM."
        ) from error
    except Exception as error:  # a config that transformers does not check fails with any type, deep in a model
        why = " ".join(str(error).split())
        raise ValueError(f"transformers cannot load {source}: {why}; check its files, or copy them again.") from error


@contextmanager
def _small_files(source: str) -> Iterator[str]:
    """The source or, if transformers would refuse the encoding of its JSON, a copy in UTF-8 without the weights."""
    marked = [file for file in Path(source).glob("*.json") if json.detect_encoding(file.read_bytes()) != "utf-8"]
    if not marked:
        yield source
        return
    with TemporaryDirectory() as copied:
        for pattern in ("*.json", "*.txt", "*.jinja", "*.model"):
            for file in Path(source).glob(pattern):
                shutil.copyfile(file, Path(copied, file.name))
        for file in marked:
            Path(copied, file.name).write_text(json.dumps(read_json(file)), encoding="utf-8")
        yield copied


def _model(stored: Source, dtype: torch.dtype | None, quantize: str | None, experts_only: bool, *, whole: bool) -> Any:
    """With `whole`, a multimodal model keeps its other parts and its names, where transformers would drop them."""
    # Weights that are to be quantised need not be widened first.
    widen_later = quantize is not None and dtype == torch.float32
    first, source, revision = None if widen_later else dtype, stored.name, stored.revision
    with _small_files(source) as small:
        config = AutoConfig.from_pretrained(small, revision=revision, trust_remote_code=False)
        sampling = GenerationConfig.from_model_config(config)
        if (stored.folder / GENERATION_FILE).exists():
            sampling = GenerationConfig.from_pretrained(small, revision=revision)
    auto = multimodal_class(config) if whole else AutoModelForCausalLM
    with on_meta_device():
        meta_model = auto.from_config(copy.deepcopy(config), trust_remote_code=False)
    formats = choose_formats(meta_model, quantize, experts_only=experts_only) if quantize else {}
    _check_memory(source, meta_model, config, first, formats if widen_later else {})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Initializing zero-element")  # a Qwen2-MoE without a shared expert
        model, report = auto.from_pretrained(
            source,
            revision=revision,
            config=config,
            generation_config=sampling,
            dtype=first or "auto",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are in the report
        )
    if misfits := report["mismatched_keys"]:
        name, stored, wanted = min(misfits)
        raise ValueError(
            f"{name} of {source} has shape {list(stored)}, but its config.json implies {list(wanted)}; "
            "give the weights and the config of one model."
        )
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random
        raise ValueError(
            f"{source} lacks {len(missing)} of the weights of {type(model).__name__}, such as {missing[0]}; "
            "give a whole checkpoint of a causal language model."
        )
    if formats:
        quantize_model(model, formats)
    for tensor in (*model.parameters(), *model.buffers()):
        # What cannot be resized is mapped, and writing to its file would change it.
        if not (is_quantized(tensor) or tensor.untyped_storage().resizable()):
            tensor.data = tensor.data.clone()
    return model.float() if widen_later else model


def _check_memory(source: str, meta_model: Any, config: Any, dtype: torch.dtype | None, formats: Formats) -> None:
    """With `formats`, all that they leave is widened to fp32 afterwards."""
    count = meta_model.num_parameters()
    needed = count * (dtype or config.dtype or torch.bfloat16).itemsize
    if _stays_packed(config):
        needed = count // 2  # at the least
    if formats:
        weights = meta_model.named_parameters()
        specs = (TensorSpec(each.shape, torch.float32, formats.get(name)) for name, each in weights)
        needed = max(needed, sum(spec.nbytes for spec in specs))
    if needed > (free := free_memory(torch.device("cpu"))):
        raise MemoryError(
            f"{source} needs {gibibytes(needed)} to load in transformers, and {gibibytes(free)} is free; choose a "
            "smaller model or dtype, or store it with `sparsegate quantize` if our decoder holds its family."
        )


def _stays_packed(config: Any) -> bool:
    """Whether another tool's quantised weights stay so. On a CPU, FP8 and MXFP4 ones are widened as they load."""
    quantizer = get_hf_quantizer(copy.deepcopy(config), None, None, True, {})[0]
    if quantizer is None:
        return False
    stated = quantizer.quantization_config
    return stated.quant_method in _PACKED or (torch.cuda.is_available() and not getattr(stated, "dequantize", True))


def _check_options(adapter: Adapter) -> None:
    """Refuse an adapter before its base is read."""
    config = read_lora_config(adapter)
    reasons = {name: reason for name, reason in _REFUSED.items() if getattr(config, name)}
    if config.task_type not in (None, "CAUSAL_LM"):
        reasons["task_type"] = "so it is no language model's"
    for name, reason in reasons.items():
        raise ValueError(f"{adapter.name} has {name}={adapter.options[name]!r:.60}, {reason}; run it with PEFT itself.")


def _tokenizer(sources: list[Source], model: Any) -> Tokenizer | None:
    """The first tokenizer among the sources. transformers builds it, since it knows more classes than we do."""
    for source in sources:
        built = _build_tokenizer(source, model) if (source.folder / TOKENIZER_CONFIG_FILE).exists() else None
        if built or (source.folder / TOKENIZER_FILE).exists():
            tokenizer = Tokenizer.load(source.folder, built)
            if not (source.folder / GENERATION_FILE).exists():  # an adapter goes by its base's
                tokenizer = replace(tokenizer, sampling=model.generation_config.to_diff_dict())
            stops = model.generation_config.eos_token_id
            return tokenizer.with_end_ids([stops] if isinstance(stops, int) else stops or ())
    return None


def _build_tokenizer(source: Source, model: Any) -> tuple[Any, dict[str, str]]:
    with _small_files(source.name) as small:  # the model's config decides the class, and an adapter's folder has none
        theirs = AutoTokenizer.from_pretrained(
            small, revision=source.revision, config=model.config, trust_remote_code=False
        )
    if not hasattr(theirs, "backend_tokenizer"):
        raise ValueError(
            f"{type(theirs).__name__} is not built on the tokenizers library; give the model a tokenizer.json."
        )
    return theirs.backend_tokenizer, theirs.special_tokens_map
