"""A checkpoint's tokenizer files, and what transformers makes of them.

`AutoTokenizer` does not take a tokenizer.json as it stands. Some of its classes keep only the vocabulary and the merges
and split text in their own way, and all add the tokens that the other files list. This follows transformers 5.27.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from sparsegate.models.chat_template import ChatTemplate
from sparsegate.models.storage import reading

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
GENERATION_FILE = "generation_config.json"
TEMPLATE_FILE = "chat_template.jinja"
_TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
CLASS_FILE = "sparsegate-tokenizer.json"
"""Holds the class that a base's model_type chose, since a config.json of ours has no model_type."""
TOKENIZER_FILES = (
    *(TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, GENERATION_FILE, TEMPLATE_FILE, CLASS_FILE),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model*", "tekken.json"),
    *("chat_template.json", "additional_chat_templates/*.jinja", "*processor_config.json", "LICENSE*", "NOTICE*"),
)
GENERIC_CLASS = "PreTrainedTokenizerFast"
END_OF_TEXT = "<|endoftext|>"

Config = Mapping[str, Any]


@dataclass(frozen=True)
class TokenizerFiles:
    """The files that go wherever a model goes: its tokenizer, chat templates, generation config and licence."""

    contents: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    origin: Path = Path()

    @classmethod
    def read(cls, folder: Path) -> Self:
        files = (file for pattern in TOKENIZER_FILES for file in folder.glob(pattern) if file.is_file())
        return cls({file.relative_to(folder).as_posix(): read_utf8(file) for file in files}, folder)

    def save(self, folder: Path) -> None:
        for name, content in self.contents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    def with_json(self, name: str, values: Config) -> Self:
        return type(self)({**self.contents, name: (json.dumps(values, indent=2) + "\n").encode()}, self.origin)

    def json(self, name: str) -> dict[str, Any]:
        """The object in one of the files, which is empty if there is no such file."""
        with reading(self.origin / name):
            if not isinstance(values := json.loads(self.contents.get(name, b"{}")), dict):
                raise ValueError("it holds no JSON object")
        return values

    def config(self) -> dict[str, Any]:
        """tokenizer_config.json, with what older folders state in other files."""
        config = self.json(TOKENIZER_CONFIG_FILE)
        if "added_tokens_decoder" in config:
            return config
        added = {index: {"content": content} for content, index in self.json("added_tokens.json").items()}
        return config | self.json("special_tokens_map.json") | {"more_tokens": added}

    def template(self, special_tokens: Mapping[str, str]) -> ChatTemplate | None:
        sources = self._templates()
        return (
            ChatTemplate(default, special_tokens, sources.get("tool_use"))
            if (default := sources.get("default"))
            else None
        )

    def with_template(self, template: ChatTemplate) -> Self:
        if template == self.template(template.special_tokens):
            return self
        contents = {name: content for name, content in self.contents.items() if name != _TOOL_TEMPLATE_FILE}
        sources = {TEMPLATE_FILE: template.source, _TOOL_TEMPLATE_FILE: template.tool_use}
        return type(self)(contents | {name: text.encode() for name, text in sources.items() if text}, self.origin)

    def _templates(self) -> dict[str, str]:
        """The chat templates by name. Files of their own overrule those in the config."""
        found = {}
        for name, content in self.contents.items():
            if name.endswith(".jinja"):
                with reading(self.origin / name):
                    found["default" if name == TEMPLATE_FILE else Path(name).stem] = content.decode("utf-8-sig")
        stated = found or self.json(TOKENIZER_CONFIG_FILE).get("chat_template") or {}
        if isinstance(stated, list):
            return {each["name"]: each["template"] for each in stated}
        return {"default": stated} if isinstance(stated, str) else stated


def read_utf8(file: Path) -> bytes:
    """A file's bytes. JSON comes in plain UTF-8, the only encoding that transformers and tokenizers read."""
    content = file.read_bytes()
    with reading(file):
        return content.decode(json.detect_encoding(content)).encode() if file.suffix == ".json" else content


def stated_end_ids(generation: Config) -> list[int]:
    stated = generation.get("eos_token_id")
    return [stated] if isinstance(stated, int) else stated or []


def _split_as_gpt2(backend: tokenizers.Tokenizer, config: Config) -> None:
    backend.normalizer, backend.decoder = None, decoders.ByteLevel()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))


def _split_as_neox(backend: tokenizers.Tokenizer, config: Config) -> None:
    _split_as_gpt2(backend, config)
    backend.normalizer, backend.post_processor = normalizers.NFC(), None


def qwen_word(letters: str = r"\p{L}") -> str:
    """The pattern of a word in Qwen's tokenizers."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _split_as_qwen2(backend: tokenizers.Tokenizer, config: Config, letters: str = r"\p{L}") -> None:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")), use_regex=False)
    backend.normalizer, backend.decoder = normalizers.NFC(), decoders.ByteLevel()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(tokenizers.Regex(qwen_word(letters)), "isolated"), to_bytes]
    )


def split_as_llama(backend: tokenizers.Tokenizer, config: Config) -> None:
    spaced = config.get("add_prefix_space") is not False
    scheme = ("always" if config.get("legacy") else "first") if spaced else "never"
    backend.normalizer, backend.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.model.byte_fallback = backend.model.fuse_unk = True
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if spaced else steps)


def _split_as_code_llama(backend: tokenizers.Tokenizer, config: Config) -> None:
    split_as_llama(backend, {**config, "legacy": False})
    backend.model.unk_token = "<unk>"


@dataclass(frozen=True)
class _Class:
    split: Callable[[tokenizers.Tokenizer, Config], None] = lambda backend, config: None
    defaults: Config = field(default_factory=dict)


_ENDS = {"unk_token": END_OF_TEXT, "eos_token": END_OF_TEXT}
_LLAMA_ENDS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_INFILLING = {"prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>", "eot_token": "▁<EOT>"}
_CLASSES = {
    "GPT2Tokenizer": _Class(_split_as_gpt2, _ENDS | {"bos_token": END_OF_TEXT}),
    "GPTNeoXTokenizer": _Class(_split_as_neox, _ENDS | {"bos_token": END_OF_TEXT, "pad_token": "<|padding|>"}),
    "Qwen2Tokenizer": _Class(_split_as_qwen2, _ENDS | {"pad_token": END_OF_TEXT}),
    "Qwen3_5Tokenizer": _Class(partial(_split_as_qwen2, letters=r"\p{L}\p{M}"), _ENDS | {"pad_token": END_OF_TEXT}),
    "LlamaTokenizer": _Class(split_as_llama, _LLAMA_ENDS),
    "CodeLlamaTokenizer": _Class(_split_as_code_llama, _LLAMA_ENDS | _INFILLING),
}
# By model_type: the class that transformers takes whatever a checkpoint states, and where it states none.
_IMPOSED = dict.fromkeys(("mistral", "mixtral", "granite", "granitemoe"), GENERIC_CLASS) | {"qwen2": "Qwen2Tokenizer"}
_IMPOSED |= dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer")
_USUAL = dict.fromkeys(("qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer")
_USUAL |= {"olmoe": "GPTNeoXTokenizer", "qwen3_5_text": "Qwen3_5Tokenizer"}


def class_name(files: TokenizerFiles, model_config: Config) -> str:
    """Name the class that `AutoTokenizer` takes, or the generic one if it reads tokenizer.json as it stands."""
    return name if (name := _named_class(files, model_config)) in _CLASSES else GENERIC_CLASS


def foreign_class(files: TokenizerFiles, model_config: Config) -> str | None:
    """The class that `AutoTokenizer` takes, if only transformers can build it. Remote code is never run."""
    name, is_remote = _named_class(files, model_config), "auto_map" in files.json(TOKENIZER_CONFIG_FILE)
    return None if is_remote or name in (*_CLASSES, "PreTrainedTokenizer", "TokenizersBackend") else name


def _named_class(files: TokenizerFiles, model_config: Config) -> str:
    model_type = str(model_config.get("model_type"))
    kept = None if "model_type" in model_config else files.json(CLASS_FILE).get("tokenizer_class")
    stated = files.json(TOKENIZER_CONFIG_FILE).get("tokenizer_class") or model_config.get("tokenizer_class")
    return str(kept or _IMPOSED.get(model_type) or stated or _USUAL.get(model_type, GENERIC_CLASS)).removesuffix("Fast")


def build_backend(files: TokenizerFiles, name: str) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Return the tokenizer that the class `name` builds, and the text of its `bos_token` and the like."""
    try:
        backend = tokenizers.Tokenizer.from_buffer(files.contents[TOKENIZER_FILE])
    except ValueError as error:
        raise ValueError(f"{files.origin / TOKENIZER_FILE} is damaged or is not a tokenizer.json: {error}") from error
    is_misnamed = name == "LlamaTokenizer" and isinstance(backend.decoder, decoders.ByteLevel)
    is_rebuilt = name in _CLASSES and isinstance(backend.model, tokenizers.models.BPE) and not is_misnamed
    kind = _CLASSES[name] if is_rebuilt else _Class()
    config = {**kind.defaults, **files.config()}
    kind.split(backend, config)
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))

    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    stated = config | extra if isinstance(extra, dict) else config
    roles = {role: each for role, each in stated.items() if role.endswith("_token") and isinstance(each, str | dict)}
    # The config's flags, such as whether a token swallows the space after it, overrule those of tokenizer.json.
    backend.add_tokens([_token(each) for each in _by_id(config.get("added_tokens_decoder", {}))])
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    special = [_token(each, special=True) for each in (*roles.values(), *(extra if isinstance(extra, list) else ()))]
    more = [*map(_token, _by_id(config.get("more_tokens", {}))), *special]
    backend.add_tokens([token for token in more if token.content not in added])
    return backend, {role: _token(each).content for role, each in roles.items()}


def _by_id(tokens: Mapping[Any, Config]) -> list[Config]:
    return [tokens[index] for index in sorted(tokens, key=int)]


def _token(stated: str | Config, **flags: bool) -> AddedToken:
    fields: dict[str, Any] = {"content": stated, **flags} if isinstance(stated, str) else {**stated, **flags}
    fields.pop("__type", None)
    return AddedToken(**fields)
