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
from peft import LoraConfig, PeftConfig
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from sparsegate.hf.language_model import CausalLM
from sparsegate.hf.lora import load_lora
from sparsegate.hf.quantization import check_quantizable, quantize_experts
from sparsegate.hf.skeleton import building
from sparsegate.models.memory import free_memory, gibibytes
from sparsegate.models.storage import read_json
from sparsegate.models.tokenizer import Tokenizer
from sparsegate.models.tokenizer_files import GENERATION_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE

ADAPTER_CONFIG = "adapter_config.json"


def load(source: str | Path, dtype: torch.dtype | None = None, quantize: str | None = None) -> CausalLM:
    """Load a causal language model, or an adapter with the base that it names, in eval mode.

    Args:
        source: a folder or a hub id.
        dtype: the default is the checkpoint's.
        quantize: "int8" or "int4", for the routed experts.
    """
    # An adapter records its base by this name, and must find it from any directory.
    name = str(Path(source).resolve() if Path(source).is_dir() else source)
    try:
        if _file(name, ADAPTER_CONFIG) is None:
            sources, model = [name], _model(name, dtype, quantize)
        else:
            sources = [name, _base_of(name)]
            model = load_lora(_model(sources[1], dtype, quantize), name)
    except SafetensorError as error:
        raise ValueError(f"The weights of {source} are cut short or damaged ({error}); copy them again.") from error
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ValueError(
            f"{source} needs custom code, which sparsegate never runs; upgrade transformers, or load the model "
            "yourself and wrap it in sparsegate.hf.CausalLM."
        ) from error
    return CausalLM(model.eval(), _tokenizer(sources, model))


def _file(source: str, name: str) -> str | None:
    return cached_file(
        source, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )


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


def _model(source: str, dtype: torch.dtype | None, quantize: str | None) -> Any:
    # Experts that are to be quantised need not be widened first.
    widen_later = quantize is not None and dtype == torch.float32
    first = None if widen_later else dtype
    with _small_files(source) as small:
        config = AutoConfig.from_pretrained(small, trust_remote_code=False)
        has_own = _file(small, GENERATION_FILE)
        sampling = GenerationConfig.from_pretrained(small) if has_own else GenerationConfig.from_model_config(config)
    _check_before_reading(source, config, first, quantize)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Initializing zero-element")  # a Qwen2-MoE without a shared expert
        model, report = AutoModelForCausalLM.from_pretrained(
            source,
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
    if quantize is not None:
        quantize_experts(model, quantize)
    return model.float() if widen_later else model


def _check_before_reading(source: str, config: Any, dtype: torch.dtype | None, quantize: str | None) -> None:
    with building():
        skeleton = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False)
    if quantize is not None:
        check_quantizable(skeleton, quantize)
    if getattr(config, "quantization_config", None):
        return  # its size does not follow from its shapes
    needed = skeleton.num_parameters() * (dtype or config.dtype or torch.bfloat16).itemsize
    if needed > (free := free_memory(torch.device("cpu"))):
        raise MemoryError(
            f"{source} needs {gibibytes(needed)} to load in transformers, and {gibibytes(free)} is free; choose a "
            "smaller model or dtype, or store it with `sparsegate quantize` if our decoder holds its family."
        )


def _base_of(adapter: str) -> str:
    config = PeftConfig.from_pretrained(adapter)
    if type(config) is not LoraConfig or _file(adapter, "adapter_model.safetensors") is None:
        raise ValueError(
            f"{adapter} is not a LoRA adapter in adapter_model.safetensors; "
            "merge it into its base with PEFT, and give the result."
        )
    base = config.base_model_name_or_path
    if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
        raise ValueError(
            f"The base model of {adapter}, {base!r}, is not there; set base_model_name_or_path in its {ADAPTER_CONFIG}."
        )
    return base


def _tokenizer(sources: list[str], model: Any) -> Tokenizer | None:
    """The first tokenizer among the sources. transformers builds it, since it knows more classes than we do."""
    for source in sources:
        if file := _file(source, TOKENIZER_CONFIG_FILE) or _file(source, TOKENIZER_FILE):
            built = _build_tokenizer(source, model) if Path(file).name == TOKENIZER_CONFIG_FILE else None
            tokenizer = Tokenizer.load(Path(file).parent, built)
            if not _file(source, GENERATION_FILE):  # an adapter goes by its base's
                tokenizer = replace(tokenizer, sampling=model.generation_config.to_diff_dict())
            stops = model.generation_config.eos_token_id
            return tokenizer.with_end_ids([stops] if isinstance(stops, int) else stops or ())
    return None


def _build_tokenizer(source: str, model: Any) -> tuple[Any, dict[str, str]]:
    with _small_files(source) as small:  # the model's config decides the class, and an adapter's folder has none
        theirs = AutoTokenizer.from_pretrained(small, config=model.config, trust_remote_code=False)
    if not hasattr(theirs, "backend_tokenizer"):
        raise ValueError(
            f"{type(theirs).__name__} is not built on the tokenizers library; give the model a tokenizer.json."
        )
    return theirs.backend_tokenizer, theirs.special_tokens_map
