"""Documents as tokens."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding

from sparsegate.data.batching import Tokens
from sparsegate.data.conversations import Conversation, text_of
from sparsegate.data.documents import Document, Text, chunks, read_documents
from sparsegate.data.loss_mask import LossMasker, MaskedText
from sparsegate.models.tokenizer import Tokenizer

_TOKENIZER_SAMPLE = 1 << 24
_CHUNKS_AT_ONCE = 64
_LEAD = "a"
"""Put before each later chunk of a text and then taken off, since some tokenizers add a space where a text starts."""


class Encoded(NamedTuple):
    """A chunk of a text, or a whole sequence of a conversation. A conversation may give several."""

    tokens: Tokens
    ends_sequence: bool
    ends_document: bool
    is_chat: bool


class Encoder:
    """Tokenises documents for rows of `context` tokens.

    Attributes:
        stop_ids: as for `LossMasker`.
    """

    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self._backend, self._masker = tokenizer.backend, LossMasker(tokenizer, context)
        self._start, self._lead = [~each for each in tokenizer.start_ids], tokenizer.encode(_LEAD)
        self.stop_ids = self._masker.stop_ids

    def encode(self, documents: Iterable[Document]) -> Iterator[Encoded]:
        """Keep the order. A text gets the beginning-of-text token, and a conversation what its template gives it."""
        texts: list[Text] = []
        for document in documents:
            if isinstance(document, Text):
                texts.append(document)
            if texts and (len(texts) == _CHUNKS_AT_ONCE or isinstance(document, Conversation)):
                yield from self._texts(texts)
                texts = []
            if isinstance(document, Conversation):
                yield from self._conversation(document)
        yield from self._texts(texts)

    def _texts(self, texts: list[Text]) -> Iterator[Encoded]:
        encodings = self._backend.encode_batch_fast(list(map(_led, texts)), add_special_tokens=False)  # on all cores
        for chunk, encoding in zip(texts, encodings, strict=True):
            encoding, skipped = self._without_lead(chunk, encoding)
            ids = self._start * chunk.starts_document + encoding.ids[skipped:]
            yield Encoded(np.array(ids, dtype=np.int32), chunk.ends_document, chunk.ends_document, is_chat=False)

    def _without_lead(self, chunk: Text, encoding: Encoding) -> tuple[Encoding, int]:
        """Return a chunk's encoding and how many of its tokens to skip. A cut inside a word may swallow the lead."""
        skipped = 0 if chunk.starts_document else len(self._lead)
        if not skipped or encoding.ids[:skipped] == self._lead:
            return encoding, skipped
        return self._backend.encode(chunk.text, add_special_tokens=False), 0

    def _conversation(self, conversation: Conversation) -> Iterator[Encoded]:
        sequences = self._masker.sequences(conversation)
        sequence = next(sequences, None)
        while sequence is not None:
            tokens, sequence = self._scored(sequence), next(sequences, None)
            yield Encoded(tokens, ends_sequence=True, ends_document=sequence is None, is_chat=True)

    def _scored(self, sequence: MaskedText) -> Tokens:
        """Tokenise in chunks, since the tokenizer takes hundreds of bytes for each character."""
        is_scored = np.zeros(len(sequence.text) + 1, dtype=bool)
        for start, end in sequence.spans:
            is_scored[start:end] = True
        parts, offset = [], 0
        for chunk in chunks(sequence.text):
            encoding, skipped = self._without_lead(chunk, self._backend.encode(_led(chunk), add_special_tokens=False))
            shift = len(_LEAD) if skipped else 0
            ids = np.array(encoding.ids[skipped:], dtype=np.int32)
            starts, ends = np.array(encoding.offsets[skipped:], dtype=np.int64).reshape(-1, 2).T + offset - shift
            # Some tokenizers trim a space from a token's range, which leaves an empty range after it.
            parts.append(np.where(is_scored[ends - 1] | (is_scored[starts] & (starts < ends)), ids, ~ids))
            offset += len(chunk.text)
        return np.concatenate(parts)


def _led(chunk: Text) -> str:
    return chunk.text if chunk.starts_document else _LEAD + chunk.text


def train_tokenizer(files: Sequence[Path], vocab_size: int, column: str | None = None) -> Tokenizer:
    """Learn a BPE from an even sample of the files, whose size bounds the memory that learning takes."""
    stride = 1 + sum(file.stat().st_size for file in files) // _TOKENIZER_SAMPLE
    sample, size = [], 0
    for index, text in enumerate(_texts_of(read_documents(files, column))):
        if index % stride == 0:
            sample.append(text)
            size += len(text)
        if size > 2 * _TOKENIZER_SAMPLE:  # compressed files hold more than their size tells
            sample, stride = sample[::2], 2 * stride
            size = sum(map(len, sample))
    return Tokenizer.train(sample, vocab_size)


def _texts_of(documents: Iterable[Document]) -> Iterator[str]:
    for document in documents:
        if isinstance(document, Text):
            yield document.text
        else:
            text = "\n".join(text_of(message["content"]) for message in document.messages)
            yield from (chunk.text for chunk in chunks(text))
