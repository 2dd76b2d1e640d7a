"""Writing a transformers model, or its adapter, so that whatever read its base reads it."""

import copy
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from peft import PeftModel
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from sparsegate.checkpoints import Source
from sparsegate.checkpoints.adapters import KEY_PREFIX, naming_class
from sparsegate.checkpoints.precision import with_dtype
from sparsegate.checkpoints.source import ADAPTER_WEIGHTS_FILE
from sparsegate.hf.meta_model import MetaModel, config_of, on_meta_device
from sparsegate.models.lazy_checkpoint import LazyCheckpoint
from sparsegate.models.storage import ADAPTER_FILE, read_json
from sparsegate.models.tensors import LazyTensor
from sparsegate.models.tokenizer_files import GENERATION_FILE

_CODE = ("configuration_*.py", "modeling_*.py")


class Origin:
    """The checkpoint that a model was loaded from.

    Attributes:
        stated: its config.json.
        sampling: its generation config, as transformers read it.
        adapter_keys: the names of the tensors of the adapter that was loaded with it.
    """

    def __init__(self, source: Source, model: Any, adapter_keys: Collection[str] = ()) -> None:
        self._source, self.stated, self.adapter_keys = source, source.config, adapter_keys
        self.sampling = model.generation_config.to_diff_dict()
        self._loaded, self._vocab_size = model.config.to_dict(), model.config.get_text_config().vocab_size

    def describes(self, model: Any) -> bool:
        """Whether the model's config is still as it was loaded."""
        return bool(model.config.to_dict() == self._loaded)

    def is_resized(self, model: Any) -> bool:
        return bool(model.config.get_text_config().vocab_size != self._vocab_size)

    @cached_property
    def unloaded(self) -> dict[str, Tensor]:
        """The tensors that transformers' causal model has no place for, such as a vision tower or an MTP head."""
        stored, meta_model = self._source.tensors(), MetaModel(self.stated)
        # By module, which leaves out the scales and blocks of weights that were widened.
        loaded = {name.rpartition(".")[0] for name in stored if meta_model.weight_name(name)}
        return {name: each.read() for name, each in stored.items() if name.rpartition(".")[0] not in loaded}

    @cached_property
    def code(self) -> dict[str, bytes]:
        """The files that the config's auto_map names. They are copied for other readers, and never run."""
        if "auto_map" not in self.stated:
            return {}
        with suppress(OSError):  # offline, the cache has those that any reader has used
            self._source.fetch(_CODE, quiet=True)
        return {file.name: file.read_bytes() for pattern in _CODE for file in self._source.folder.glob(pattern)}

    def renaming(self, model: Any) -> Callable[[str], str]:
        """From the model's names to those of the class that the config names, if it is that class's text model."""
        config = config_of(self.stated)
        if isinstance(model.config, type(config)):
            return lambda name: name
        with on_meta_device():
            whole = multimodal_class(config).from_config(config)
        places = dict(zip(_text_parts(model), _text_parts(whole), strict=True))

        def renamed(name: str) -> str:
            old = next((old for old in places if name.startswith(old) and not name.startswith(places[old])), None)
            return name if old is None else places[old] + name.removeprefix(old)

        return renamed


def multimodal_class(config: Any) -> Any:
    """The auto class that builds all of a model, with its vision tower if it has one."""
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def write_checkpoint(model: Any, origin: Origin | None, folder: Path) -> None:
    """Write the model with its base's config and all its base's tensors, or as transformers does if it has changed."""
    if origin is None or getattr(model, "is_quantized", False) or not origin.describes(model):
        copied = copy.copy(model)  # save_pretrained changes the config, and refuses sampling settings that it loaded
        copied.config, copied.generation_config = copy.deepcopy(model.config), transformers.GenerationConfig()
        copied.save_pretrained(folder)
    else:
        weights = revert_weight_conversion(model, remove_tied_weights_from_state_dict(model.state_dict(), model))
        renamed = origin.renaming(model)
        weights = origin.unloaded | {renamed(name): weight for name, weight in weights.items()}
        config = with_dtype(origin.stated, model.dtype)
        LazyCheckpoint(config, {name: LazyTensor.of(weight) for name, weight in weights.items()}, None).write(folder)
        for name, content in origin.code.items():
            (folder / name).write_bytes(content)
    model.generation_config.to_json_file(folder / GENERATION_FILE, keys_to_pop=["compile_config"])


def write_adapter(model: PeftModel, origin: Origin | None, folder: Path) -> None:
    """Write the adapter, with any weights of the base that came with it, under the names of its base's class."""
    base = model.get_base_model()
    # With "auto", PEFT asks the hub whether the base's vocabulary has changed.
    model.save_pretrained(folder, save_embedding_layers="auto" if origin is None else origin.is_resized(base))
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
    if origin is None:
        return
    live, renamed = model.state_dict(), origin.renaming(base)
    tensors = {key: LazyTensor.of(live[key]) for key in origin.adapter_keys if key in live}
    # They are read now, since Windows cannot replace a file that is open.
    tensors |= {key: LazyTensor.of(each.read()) for key, each in Source(str(folder)).tensors().items()}
    tensors = {KEY_PREFIX + renamed(key.removeprefix(KEY_PREFIX)): each for key, each in tensors.items()}
    options = read_json(folder / ADAPTER_FILE)
    if any(renamed(name) != name for name in model.targeted_module_names):  # a pattern might now match others, or none
        options["target_modules"] = [renamed(name) for name in model.targeted_module_names]
    if whole := _class_beyond_text(config_of(origin.stated)):
        options |= naming_class(whole)
    LazyCheckpoint(options, tensors, None, ADAPTER_FILE, ADAPTER_WEIGHTS_FILE).write(folder)


def _class_beyond_text(config: Any) -> str | None:
    """The name of a multimodal model's class, if `AutoModelForCausalLM` builds only a part of that."""
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    return whole.__name__ if whole not in (None, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]) else None


def _text_parts(model: Any) -> list[str]:
    """The prefixes of the names of the decoder's weights, and of the head's."""
    names: dict[nn.Module, str] = {module: name for name, module in model.named_modules()}
    embedding, head = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
    return [embedding.rpartition(".")[0] + ".", head + "."]
