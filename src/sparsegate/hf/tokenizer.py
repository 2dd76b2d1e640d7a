"""A transformers tokenizer, with its chat template, as our `Tokenizer`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateError

from sparsegate.models.tokenizer import Messages, Tokenizer


@dataclass(frozen=True)
class TransformersTokenizer(Tokenizer):
    original: Any = None

    @classmethod
    def of(cls, original: Any, stop_ids: tuple[int, ...] = ()) -> Self:
        """Wrap a tokenizer. `stop_ids` are those on which the model's generation config stops."""
        if not hasattr(original, "backend_tokenizer"):
            raise ValueError(
                f"{type(original).__name__} is not built on the tokenizers library; give the model a tokenizer.json."
            )
        end_ids = dict.fromkeys(each for each in (original.eos_token_id, *stop_ids) if each is not None)
        template = partial(_render, original) if original.chat_template else None
        return cls(original.backend_tokenizer, tuple(end_ids), template, original)

    def save(self, folder: Path) -> None:
        self.original.save_pretrained(folder)


def _render(original: Any, messages: Messages, *, add_generation_prompt: bool) -> str:
    try:
        return original.apply_chat_template(messages, add_generation_prompt=add_generation_prompt, tokenize=False)
    except TemplateError as error:
        raise ValueError(f"The model's chat template refuses this conversation: {error}") from error
