"""Tokens on disk, and the order in which a run reads them."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sparsegate.models.storage import staged
from sparsegate.models.tokenizer import Tokenizer
from sparsegate.training.text import read_documents
from sparsegate.training.tokens import Tokens, Windows, encode_documents, has_target

log = logging.getLogger(__name__)

_TOKENS, _ROW_ENDS = "tokens.bin", "rows.bin"
_MAX_VALID_SHARE = 0.1


class Corpus:
    """Memory-mapped rows of at most context + 1 tokens, some of them held out.

    The held-out rows are spread over the whole corpus and do not depend on a run's seed. No training row equals one.
    """

    def __init__(self, folder: Path, valid_tokens: int) -> None:
        try:
            self._ends = np.memmap(folder / _ROW_ENDS, dtype="<i8", mode="r")
            self._tokens = np.memmap(folder / _TOKENS, dtype="<i4", mode="r", shape=int(self._ends[-1]))
        except ValueError:
            raise ValueError(f"{folder} is cut short; delete it to have the data tokenised again.") from None
        self._valid, self._train = self._split(valid_tokens)
        self._shuffled: dict[tuple[int, int], NDArray[np.int64]] = {}

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / _ROW_ENDS).exists()

    @staticmethod
    def write(folder: Path, files: Sequence[Path], tokenizer: Tokenizer, context: int) -> None:
        """Tokenise the files into `folder`, in bounded memory."""
        with staged(folder, last=_ROW_ENDS) as scratch:
            tokenizer.save(scratch)
            total = rows = 0
            with (scratch / _TOKENS).open("wb") as tokens, (scratch / _ROW_ENDS).open("wb") as ends:
                ends.write(total.to_bytes(8, "little"))
                for row in _rows(files, tokenizer, context):
                    total, rows = total + len(row), rows + 1
                    tokens.write(row.astype("<i4").tobytes())
                    ends.write(total.to_bytes(8, "little"))
            if rows < 2:
                raise ValueError(
                    f"The data gives {total} tokens, too few to train on and hold some out at context={context}; "
                    "add text or change the context."
                )

    @property
    def train_rows(self) -> int:
        return len(self._train)

    def valid_rows(self) -> list[Tokens]:
        return self._read(self._valid)

    def rows_of_step(self, step: int, batch_size: int, seed: int) -> list[Tokens]:
        """Return the batch of a step, counted from 0. It depends on nothing else, so a run can resume anywhere."""
        places = (divmod(i, self.train_rows) for i in range(step * batch_size, (step + 1) * batch_size))
        return self._read(self._order(seed, epoch)[place] for epoch, place in places)

    def _split(self, valid_tokens: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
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

    def _order(self, seed: int, epoch: int) -> NDArray[np.int64]:
        if (seed, epoch) not in self._shuffled:
            self._shuffled = {(seed, epoch): self._train[_permutation(self.train_rows, seed, epoch)]}
        return self._shuffled[seed, epoch]

    def _read(self, rows: Iterable[int]) -> list[Tokens]:
        return [self._tokens[self._ends[row] : self._ends[row + 1]] for row in rows]


def _permutation(count: int, *seeds: int) -> NDArray[np.int64]:
    # Of NumPy's generators only RandomState promises the same stream in every release.
    return np.random.RandomState([len(seeds), *seeds]).permutation(count)


def _rows(files: Sequence[Path], tokenizer: Tokenizer, context: int) -> Iterator[Tokens]:
    """Pack text end to end, with the end token between documents; give each conversation rows of its own."""
    windows, too_long = Windows(context + 1, stride=context), 0
    separator = np.array(tokenizer.end_ids[:1], dtype=np.int32)
    for tokens, ends_document, is_chat in encode_documents(read_documents(files), tokenizer):
        if is_chat:
            too_long += len(tokens) > context + 1
            yield from filter(has_target, Windows(context + 1, stride=context).add(tokens, last=True))
        else:
            yield from windows.add(np.concatenate([tokens, separator]) if ends_document else tokens)
    yield from windows.add(separator[:0], last=True)
    if too_long:
        log.warning("%d conversation(s) exceed context=%d, and go on in rows that lack their start.", too_long, context)
