"""Tokens on disk, and the order in which a run reads them."""

import hashlib
import logging
import pickle
from array import array
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np
from numpy.typing import NDArray

from sparsegate.data.batching import Tokens
from sparsegate.data.documents import Document
from sparsegate.data.tokens import Encoded, Encoder
from sparsegate.data.windows import Windows, has_target
from sparsegate.models.storage import staged
from sparsegate.models.tokenizer import Tokenizer
from sparsegate.models.tokenizer_files import GENERATION_FILE, TokenizerFiles, stated_end_ids

log = logging.getLogger(__name__)

_TOKENS, _ROW_ENDS, _VALID_ROWS = "tokens.bin", "rows.bin", "valid.bin"
_MAX_VALID_SHARE = 0.1
# So that validation is not on one book, it takes this many documents, or this share of them if that is fewer.
_VALID_DOCUMENTS, _VALID_DOCUMENT_SHARE = 16, 0.02

Indices = NDArray[np.int64]


class Corpus:
    """Memory-mapped rows of at most context + 1 tokens, some of them held out.

    Whole documents are held out where there are enough. Otherwise rows are, from all over the corpus, and no training
    row equals one. Neither choice depends on a run's seed.
    """

    def __init__(self, folder: Path, valid_tokens: int, vocab_size: int) -> None:
        try:
            self._ends = np.memmap(folder / _ROW_ENDS, dtype="<i8", mode="r")
            self._tokens = np.memmap(folder / _TOKENS, dtype="<i4", mode="r", shape=int(self._ends[-1]))
        except ValueError:
            raise ValueError(f"{folder} is cut short; delete it to have the data tokenised again.") from None
        if self._ends[0] or (np.diff(self._ends) < 2).any():
            raise ValueError(f"{folder / _ROW_ENDS} is damaged; delete its folder to have the data tokenised again.")
        if max(self._tokens.max(), ~self._tokens.min()) >= vocab_size:
            raise ValueError(
                f"{folder / _TOKENS} holds tokens that the tokenizer lacks; delete its folder to have the data "
                "tokenised again."
            )
        if (folder / _VALID_ROWS).exists():
            self._valid, self._train = self._split_as_listed(np.fromfile(folder / _VALID_ROWS, "<i8"), valid_tokens)
        else:
            self._valid, self._train = self._split_by_rows(valid_tokens)
        self._shuffled: dict[tuple[int, int], Indices] = {}

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / _ROW_ENDS).exists()

    @staticmethod
    def end_ids(folder: Path) -> list[int]:
        """The tokens that end the documents and the replies in `folder`. A model trained on it must stop on them."""
        return stated_end_ids(TokenizerFiles.read(folder).json(GENERATION_FILE))

    @staticmethod
    def write(
        folder: Path, documents: Iterable[Document], tokenizer: Tokenizer, context: int, valid_tokens: int
    ) -> None:
        """Tokenise the documents into `folder`, in memory that grows only by a few numbers for each."""
        with staged(folder, last=_ROW_ENDS) as scratch, TemporaryFile(dir=scratch) as file:
            encoder = Encoder(tokenizer, context)
            spool = _Spool(file, encoder.encode(documents))
            tokenizer.with_end_ids(sorted(encoder.stop_ids)).save(scratch)
            total, rows, valid = 0, 0, array("q")
            with (scratch / _TOKENS).open("wb") as tokens, (scratch / _ROW_ENDS).open("wb") as ends:
                ends.write(total.to_bytes(8, "little"))
                for row, is_valid in _rows(spool.split(valid_tokens), tokenizer, context):
                    if is_valid:
                        valid.append(rows)
                    total, rows = total + len(row), rows + 1
                    tokens.write(row.astype("<i4").tobytes())
                    ends.write(total.to_bytes(8, "little"))
            if rows < 2:
                raise ValueError(
                    f"The data gives {total} tokens, too few to train on and hold some out at context={context}; "
                    "add text or change the context."
                )
            if 0 < len(valid) < rows:
                np.array(valid, dtype="<i8").tofile(scratch / _VALID_ROWS)

    @property
    def train_rows(self) -> int:
        return len(self._train)

    def valid_rows(self) -> list[Tokens]:
        return self._read(self._valid)

    def rows_of_step(self, step: int, batch_size: int, seed: int) -> list[Tokens]:
        """Return the batch of a step, counted from 0. It depends on nothing else, so a run can resume anywhere."""
        places = (divmod(i, self.train_rows) for i in range(step * batch_size, (step + 1) * batch_size))
        return self._read(self._order(seed, epoch)[place] for epoch, place in places)

    def _split_as_listed(self, listed: Indices, valid_tokens: int) -> tuple[Indices, Indices]:
        """Validate on a sample of the held-out documents' rows, since long documents have more than are asked for."""
        shuffled = listed[_permutation(len(listed))]
        sizes = np.cumsum(self._ends[shuffled + 1] - self._ends[shuffled] - 1)
        train = np.setdiff1d(np.arange(len(self._ends) - 1), listed, assume_unique=True)
        return shuffled[: 1 + np.searchsorted(sizes, valid_tokens)], train

    def _split_by_rows(self, valid_tokens: int) -> tuple[Indices, Indices]:
        """Hold out rows with all their repeats, which conversations often have. The least repeated cost the least."""
        rows, tokens = len(self._ends) - 1, np.asarray(self._tokens)
        order = _permutation(rows)
        digests = np.fromiter((hash(tokens[a:b].tobytes()) for a, b in pairwise(self._ends)), np.int64, rows)[order]
        _, firsts, repeats = np.unique(digests, return_index=True, return_counts=True)
        if len(firsts) == 1:
            log.warning("All rows of the data are the same, so the validation loss is that of a training row.")
            return order[:1], order[1:]
        count = max(1, int(len(firsts) * min(valid_tokens / (len(tokens) - rows), _MAX_VALID_SHARE)))
        held_out = firsts[np.lexsort((firsts, repeats))[:count]]
        return order[held_out], order[~np.isin(digests, digests[held_out])]

    def _order(self, seed: int, epoch: int) -> Indices:
        if (seed, epoch) not in self._shuffled:
            self._shuffled = {(seed, epoch): self._train[_permutation(self.train_rows, seed, epoch)]}
        return self._shuffled[seed, epoch]

    def _read(self, rows: Iterable[int]) -> list[Tokens]:
        return [self._tokens[self._ends[row] : self._ends[row + 1]] for row in rows]


def _permutation(count: int, *seeds: int) -> Indices:
    # Of NumPy's generators only RandomState promises the same stream in every release.
    return np.random.RandomState([len(seeds), *seeds]).permutation(count)


class _Spool:
    """Tokenised documents in a file, since all must be counted before any is held out."""

    def __init__(self, file: IO[bytes], chunks: Iterable[Encoded]) -> None:
        self._file, self._sizes, self._digests, self._has_chat = file, array("q"), array("q"), False
        size, digest = 0, hashlib.blake2b(digest_size=8)
        for chunk in chunks:
            pickle.dump(chunk, file)
            size, self._has_chat = size + len(chunk.tokens), self._has_chat or chunk.is_chat
            digest.update(chunk.tokens.astype("<i4").tobytes())
            if chunk.ends_document:
                self._sizes.append(size)
                self._digests.append(int.from_bytes(digest.digest(), "little", signed=True))
                size, digest = 0, hashlib.blake2b(digest_size=8)

    def split(self, valid_tokens: int) -> Iterator[tuple[Encoded, bool]]:
        """Yield each chunk, and whether it is held out. The repeats of a held-out document are left out."""
        firsts = self._choose(valid_tokens)
        held_out, document = {self._digests[first] for first in firsts}, 0
        self._file.seek(0)
        while document < len(self._digests):
            chunk: Encoded = pickle.load(self._file)
            if document in firsts or self._digests[document] not in held_out:
                yield chunk, document in firsts
            document += chunk.ends_document

    def _choose(self, valid_tokens: int) -> set[int]:
        """Choose documents in the order of their digests, the least repeated first; or none, if there are too few."""
        _, firsts, repeats = np.unique(self._digests, return_index=True, return_counts=True)
        if len(firsts) < 2:
            return set()
        sizes = np.asarray(self._sizes)[firsts]
        most = int(sizes.sum() * _MAX_VALID_SHARE)
        order = np.lexsort((repeats, np.maximum(sizes, most)))
        totals = np.cumsum(sizes[order])
        enough = 1 + int(np.searchsorted(totals, valid_tokens))
        varied = min(_VALID_DOCUMENTS, int(len(firsts) * _VALID_DOCUMENT_SHARE))
        count = min(max(enough, varied), int(np.searchsorted(totals, most, side="right")))
        if not self._has_chat and (not count or totals[count - 1] < min(valid_tokens, most) / 2):
            return set()
        return set(firsts[order[: max(count, 1)]].tolist())


def _rows(chunks: Iterable[tuple[Encoded, bool]], tokenizer: Tokenizer, context: int) -> Iterator[tuple[Tokens, bool]]:
    """Pack each side's text end to end, with the end token between documents; give conversations rows of their own."""
    train, valid, chat = (Windows(context + 1, tokenizer.start_ids, overlap=True) for _ in range(3))
    separator, too_long, is_cut = np.array(tokenizer.end_ids[:1], dtype=np.int32), 0, False
    for (tokens, _, ends_document, is_chat), is_valid in chunks:
        if is_chat:
            is_cut = is_cut or len(tokens) > context + 1
            if ends_document:
                too_long, is_cut = too_long + is_cut, False
            rows = chat.add(_from_near_reply(tokens, tokenizer, context), last=True)
        else:
            rows = (valid if is_valid else train).add(np.concatenate([tokens, separator]) if ends_document else tokens)
        yield from ((row, is_valid) for row in rows if has_target(row))
    for windows in (train, valid):
        yield from ((row, windows is valid) for row in windows.add(separator[:0], last=True) if has_target(row))
    if too_long:
        log.warning("%d conversation(s) exceed context=%d, and go on in rows that lack their start.", too_long, context)


def _from_near_reply(tokens: Tokens, tokenizer: Tokenizer, context: int) -> Tokens:
    """Cut a prompt that is too long from its start, so that the reply follows at least half a row of it."""
    start = ~np.array(tokenizer.start_ids, dtype=np.int32)
    cut = min(int(np.argmax(tokens >= 0)) - 1 - context // 2, len(tokens) - (context + 1))
    return np.concatenate([start, tokens[cut + len(start) :]]) if cut > 0 else tokens
