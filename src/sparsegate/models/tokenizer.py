"""Text to token ids and back."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from sparsegate.models.chat_template import ChatTemplate
from sparsegate.models.storage import CONFIG_FILE, read_json
from sparsegate.models.tokenizer_files import (
    CLASS_FILE,
    END_OF_TEXT,
    GENERATION_FILE,
    GENERIC_CLASS,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    TokenizerFiles,
    build_backend,
    class_name,
    read_utf8,
    stated_end_ids,
)

Messages = Sequence[Mapping[str, Any]]

# tokenizer.json does not say which token ends a document; these are the names in common use.
_END_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
# GPT-2's words, but of bounded length, because learning merges is quadratic in the length of a word.
_WORD = r"'(?:[sdmt]|ll|ve|re)| ?[\p{L}\p{M}]{1,32}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|\s{1,32}(?!\S)|\s{1,32}"


@dataclass(frozen=True)
class Tokenizer:
    """A `tokenizers.Tokenizer`, with what a language model needs to know beside it.

    Attributes:
        backend: does the work.
        end_ids: the tokens that end a document or a reply. The first separates documents in training.
        chat_template: called with the arguments of `render_chat`; returns the conversation's text.
        special_tokens: the text of `bos_token`, `pad_token` and their like.
        sampling: the model's generation config. `end_ids` overrule its own.
        files: those of the checkpoint that it was read from, which `save` writes back.
    """

    backend: tokenizers.Tokenizer
    end_ids: tuple[int, ...] = ()
    chat_template: Callable[..., str] | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    sampling: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    files: TokenizerFiles | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        # A stored tokenizer may carry these settings, and would silently cut or pad a corpus.
        self.backend.no_truncation()
        self.backend.no_padding()

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """Learn a byte-level BPE of at most `vocab_size` tokens. It encodes any text, in Unicode's composed form."""
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(tokenizers.Regex(_WORD), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        backend.decoder = decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend, (backend.get_vocab()[END_OF_TEXT],))

    @classmethod
    def load(
        cls,
        path: Path,
        built: tuple[tokenizers.Tokenizer, Mapping[str, str]] | None = None,
        model_config: Mapping[str, Any] | None = None,
    ) -> Self:
        """Read a model folder's tokenizer, to give the ids that transformers gives; or a tokenizer.json by itself.

        Args:
            built: the backend and the special tokens, where transformers has built them already.
            model_config: for an adapter's folder, which has no config.json, that of its base.
        """
        is_folder = path.is_dir()
        files = (
            TokenizerFiles.read(path) if is_folder else TokenizerFiles({TOKENIZER_FILE: read_utf8(path)}, path.parent)
        )
        if not built and TOKENIZER_FILE not in files.contents:
            raise FileNotFoundError(
                f"{path} holds no {TOKENIZER_FILE}; give one, or the folder of a model that has one."
            )
        model = read_json(path / CONFIG_FILE) if (path / CONFIG_FILE).is_file() else model_config or {}
        sampling = files.json(GENERATION_FILE)
        if GENERATION_FILE not in files.contents:
            configs = (model.get("text_config") or {}, model)
            sampling = {key: config[key] for config in configs for key in _ID_KEYS if config.get(key) is not None}
        if (name := class_name(files, model)) != class_name(files, {}):
            files = files.with_json(CLASS_FILE, {"tokenizer_class": name})
        try:
            backend, special = built or build_backend(files, name)
            names = [special["eos_token"]] if "eos_token" in special else _END_NAMES
            ends = [*map(backend.token_to_id, names), *stated_end_ids(sampling)]
            end_ids = tuple(dict.fromkeys(int(each) for each in ends if each is not None))
            template = files.template(special)
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"The tokenizer's settings in {path} are damaged ({error!r}); copy them again.") from error
        kept = files if is_folder else None
        return cls(backend, end_ids, template, special_tokens=special, sampling=sampling, files=kept)

    def save(self, folder: Path) -> None:
        """Write back the files that it was read from, or else new ones. The generation config lists every end token."""
        files = self.files or self._new_files()
        if isinstance(self.chat_template, ChatTemplate):
            files = files.with_template(self.chat_template)
        generation = dict(self.sampling)
        if set(stated_end_ids(generation)) != set(self.end_ids):
            generation["eos_token_id"] = list(self.end_ids) or None
        if generation != files.json(GENERATION_FILE):
            files = files.with_json(GENERATION_FILE, generation)
        files.save(folder)

    def _new_files(self) -> TokenizerFiles:
        first_end = {"eos_token": self.backend.id_to_token(self.end_ids[0])} if self.end_ids else {}
        config = {"tokenizer_class": GENERIC_CLASS, **self.special_tokens, **first_end}
        return TokenizerFiles({TOKENIZER_FILE: self.backend.to_str().encode()}).with_json(TOKENIZER_CONFIG_FILE, config)

    def with_end_ids(self, more: Iterable[int]) -> Self:
        """A copy on which these tokens end a reply too."""
        return replace(self, end_ids=tuple(dict.fromkeys((*self.end_ids, *more))))

    @cached_property
    def start_ids(self) -> tuple[int, ...]:
        """What the tokenizer puts before a text: its beginning-of-text token, or nothing."""
        encoding = self.backend.encode("a")
        added = takewhile(lambda pair: pair[1], zip(encoding.ids, encoding.special_tokens_mask, strict=True))
        return tuple(token for token, _ in added)

    @property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def count_bytes(self, ids: Sequence[int]) -> int:
        """Count the UTF-8 bytes that the tokens stand for, even where they start or end inside a character."""
        if isinstance(self.backend.decoder, decoders.ByteLevel):
            return sum(len(self.backend.id_to_token(i) or "") for i in ids)
        return len(self.decode(ids).encode())

    def render_chat(self, messages: Messages, *, add_generation_prompt: bool = False, **variables: Any) -> str:
        """Write a conversation in the model's chat template, or as `role: content` lines if it has none.

        Args:
            variables: whatever else the template reads, such as `tools`, `documents` or `enable_thinking`.
        """
        variables = {name: value for name, value in variables.items() if value is not None}
        if self.chat_template is not None:
            return self.chat_template(list(messages), add_generation_prompt=add_generation_prompt, **variables)
        lines = [f"{name}: {_json(variables[name])}\n" for name in ("tools", "documents") if variables.get(name)]
        for message in messages:
            reasoning, calls = message.get("reasoning_content"), message.get("tool_calls")
            parts = [
                f"<think>{reasoning}</think>" if reasoning else "",
                str(message.get("content") or ""),
                *(f"<tool_call>{_json(call.get('function', call))}</tool_call>" for call in calls or ()),
                self.decode(self.end_ids[:1]) if message["role"] == "assistant" else "",
            ]
            lines.append(f"{message['role']}: {''.join(parts)}\n")
        return self.decode(self.start_ids) + "".join(lines) + ("assistant:" if add_generation_prompt else "")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
