"""Streams of tokens, cut into the rows that a model reads."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from sparsegate.data.batching import Tokens
from sparsegate.data.documents import read_documents
from sparsegate.data.tokens import Encoder
from sparsegate.models import LanguageModel, Tokenizer

log = logging.getLogger(__name__)

MAX_CONTEXT = 1 << 17


class Windows:
    """Cuts a stream into rows of `length`. Each row that starts inside a document is given the `start_ids`.

    With `overlap`, a row begins with the last token of the row before, which there was only a target.
    """

    def __init__(self, length: int, start_ids: Sequence[int] = (), *, overlap: bool) -> None:
        if length <= len(start_ids) + overlap:
            raise ValueError(f"context={length - overlap} holds only the beginning-of-text token; choose a longer one.")
        self._length, self._overlap, self._start = length, int(overlap), ~np.array(start_ids, dtype=np.int32)
        self._held: Tokens = np.empty(0, dtype=np.int32)
        self._is_inside = False

    def add(self, tokens: Tokens, *, last: bool = False) -> list[Tokens]:
        """Return the rows that are now whole. The `last` tokens of a stream may end in a short row."""
        held, rows = np.concatenate([self._held, tokens]), []
        while len(held) > self._overlap:
            start = self._start if self._is_inside and held[0] not in self._start[:1] else self._start[:0]
            taken = self._length - len(start)
            if len(held) < taken and not (last and len(start) + len(held) > 1):
                break
            row = np.concatenate([start, held[:taken]])
            if self._overlap and len(start):
                row[len(start)] = min(held[0], ~held[0])
            rows.append(row)
            held, self._is_inside = held[taken - self._overlap :], True
        self._held, self._is_inside = (held[:0], False) if last else (held, self._is_inside)
        return rows


def has_target(row: Tokens) -> bool:
    return bool((row[1:] >= 0).any())


def read_windows(
    files: Sequence[Path], tokenizer: Tokenizer, context: int, column: str | None = None
) -> Iterator[Tokens]:
    """Cut each document into consecutive windows from its start. They get no end token."""
    windows = Windows(context, tokenizer.start_ids, overlap=False)
    for encoded in Encoder(tokenizer, context).encode(read_documents(files, column)):
        yield from filter(has_target, windows.add(encoded.tokens, last=encoded.ends_sequence))


def check_windows(context: int | None, windows: int | None = None) -> None:
    if context is not None and not 2 <= context <= MAX_CONTEXT:
        raise ValueError(f"context={context} is out of range; choose from 2 to {MAX_CONTEXT}.")
    if windows is not None and windows < 1:
        raise ValueError(f"windows={windows} leaves nothing to read; choose 1 or more.")


def choose_context(model: LanguageModel, context: int | None, usual: int = 1024) -> int:
    """The length of a window: as asked, or else the model's own, up to `usual`."""
    if context is not None and context > model.max_length + 1:  # a window's last token is only a target
        log.warning("context=%d exceeds the %d tokens that the model was made for.", context, model.max_length)
    return context or min(model.max_length, usual)
