"""Text to token ids and back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

Messages = Sequence[dict[str, str]]

TOKENIZER_FILE = "tokenizer.json"
END_OF_TEXT = "<|endoftext|>"
# tokenizer.json does not say which token ends a document; these are the names in common use.
_END_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
# GPT-2's words, but of bounded length, because learning merges is quadratic in the length of a word.
_WORD = r"'(?:[sdmt]|ll|ve|re)| ?[\p{L}\p{M}]{1,32}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|\s{1,32}(?!\S)|\s{1,32}"


@dataclass(frozen=True)
class Tokenizer:
    """A `tokenizers.Tokenizer`, with what a language model needs to know beside it.

    Attributes:
        backend: does the work.
        end_ids: the tokens that end a document or a reply. The first separates documents in training.
        chat_template: called as `chat_template(messages, add_generation_prompt=...)`; returns the conversation's text.
    """

    backend: tokenizers.Tokenizer
    end_ids: tuple[int, ...] = ()
    chat_template: Callable[..., str] | None = None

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
    def load(cls, path: Path) -> Self:
        """Read a tokenizer.json, or the one in a folder."""
        file = path / TOKENIZER_FILE if path.is_dir() else path
        stored = file.read_bytes()
        try:
            backend = tokenizers.Tokenizer.from_buffer(stored)
        except ValueError as error:
            raise ValueError(f"{file} is damaged or is not a tokenizer.json: {error}") from error
        return cls(backend, tuple(i for name in _END_NAMES if (i := backend.token_to_id(name)) is not None))

    def save(self, folder: Path) -> None:
        (folder / TOKENIZER_FILE).write_text(self.backend.to_str(), encoding="utf-8")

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

    def render_chat(self, messages: Messages, *, add_generation_prompt: bool = False) -> str:
        """Write a conversation in the model's chat template, or as `role: content` lines if it has none."""
        if self.chat_template is not None:
            return self.chat_template(list(messages), add_generation_prompt=add_generation_prompt)
        end = self.decode(self.end_ids[:1])
        turns = (f"{m['role']}: {m['content']}{end if m['role'] == 'assistant' else ''}\n" for m in messages)
        return "".join(turns) + ("assistant:" if add_generation_prompt else "")
