"""A reply's tokens as text, a piece at a time. A piece is given only once no later token can change it."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from sparsegate.models.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Detokenizer(NamedTuple):
    """The state after some tokens. Each step gives a new one, so an interrupt cannot leave it half changed."""

    tokenizer: Tokenizer
    stops: Sequence[str]
    context: tuple[int, ...] = ()  # the latest settled tokens, since a token's text can depend on having one before it
    pending: tuple[int, ...] = ()  # tokens whose text has not settled
    held: str = ""  # settled text that may be the start of a stop string

    def continuing(self, prompt: Sequence[int]) -> Self:
        """For a reply that goes on from a text. Some tokenizers drop the space that a text begins with."""
        settled = (token for token in reversed(prompt) if self._settles(token, self.tokenizer.decode([token])))
        return self._replace(context=next(((token,) for token in settled), ()))

    def step(self, token: int | None, is_last: bool) -> tuple[Self, str, bool]:
        """The next state, the text that can now be given, and whether a stop string has ended the reply."""
        pending = self.pending if token is None else (*self.pending, token)
        decode = self.tokenizer.decode
        text = self.held + decode(self.context + pending)[len(decode(self.context)) :]
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            return self, text[: min(found)], True
        if token is None or is_last:
            return self, text, False
        if not self._settles(token, text):
            return self._replace(pending=pending), "", False
        starts = (at for stop in self.stops for at in range(len(text))[-len(stop) :] if stop.startswith(text[at:]))
        given = min(starts, default=len(text))
        return type(self)(self.tokenizer, self.stops, pending, (), text[given:]), text[:given], False

    def _settles(self, token: int, text: str) -> bool:
        """Not inside a character, nor in a run of byte tokens: one stray byte turns a whole run into U+FFFD."""
        name = self.tokenizer.backend.id_to_token(token)
        return not (name is None or text.endswith("\ufffd") or _BYTE_TOKEN.fullmatch(name))
