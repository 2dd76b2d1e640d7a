"""Each domain's text as windows of tokens, kept on disk so that they are counted before the model reads them."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from sparsegate.analysis.inspection.page import is_page
from sparsegate.data import Encoder, Paths, Tokens, Windows, as_paths, find_files, read_documents
from sparsegate.models.tokenizer import Tokenizer

MAX_DOMAINS = 64
EXCERPT_TOKENS = 1024


def find_domains(data: Paths | Mapping[str, Paths], column: str | None) -> dict[str, list[Path]]:
    """List the files of each domain, by its name. Unless names are given, each path is a domain."""
    given = dict(data) if isinstance(data, Mapping) else _named(as_paths(data))
    if not 1 <= len(given) <= MAX_DOMAINS:
        raise ValueError(
            f"There are {len(given)} domains; give from 1 to {MAX_DOMAINS}. The files of a folder are one domain."
        )
    # An earlier page may lie in a folder of text.
    return {name: [f for f in find_files(paths, column) if not is_page(f)] for name, paths in given.items()}


def _named(paths: list[Path]) -> dict[str, Paths]:
    if twice := [path for path, count in Counter(paths).items() if count > 1]:
        raise ValueError(f"{twice[0]} is given twice; give each domain once.")
    names = Counter(path.name for path in paths)
    return {path.name if path.name and names[path.name] == 1 else str(path): path for path in paths}


class Domain:
    """The first `windows` windows of some files.

    Attributes:
        tokens: how many they hold.
        frequencies: [V] how often each token occurs in them.
        opening: the first `EXCERPT_TOKENS` tokens, document by document.
    """

    def __init__(
        self,
        files: list[Path],
        tokenizer: Tokenizer,
        context: int,
        windows: int | None,
        scratch: IO[bytes],
        column: str | None = None,
    ) -> None:
        self.tokens = 0
        self.frequencies: NDArray[np.int64] = np.zeros(tokenizer.vocab_size, np.int64)
        self.opening: list[list[int]] = []
        self._scratch, self._start, self._windows = scratch, scratch.seek(0, os.SEEK_END), 0
        for row, starts_document in islice(_rows(files, tokenizer, context, column), windows):
            scratch.write(np.int32(len(row)).tobytes() + row.tobytes())
            np.add.at(self.frequencies, row[:-1], 1)
            if self.tokens < EXCERPT_TOKENS:
                self.opening += [[]] * starts_document
                self.opening[-1] += row[:-1][: EXCERPT_TOKENS - self.tokens].tolist()
            self.tokens += len(row) - 1
            self._windows += 1

    def rows(self) -> Iterator[Tokens]:
        """Yield each window as a row for `Batch.of`, with one token more than the model reads."""
        self._scratch.seek(self._start)
        for _ in range(self._windows):
            length = np.frombuffer(self._scratch.read(4), np.int32).item()
            yield np.frombuffer(self._scratch.read(4 * length), np.int32)


def _rows(files: list[Path], tokenizer: Tokenizer, context: int, column: str | None) -> Iterator[tuple[Tokens, bool]]:
    """Yield rows, and whether each starts a document. A filler follows a document, so that its last token is read."""
    encoder, starts = Encoder(tokenizer, context), True
    windows = Windows(context + 1, tokenizer.start_ids, overlap=True)
    for document in read_documents(files, column):
        for tokens, ends, *_ in encoder.encode([document]):
            for row in windows.add(np.pad(tokens, (0, int(ends))), last=ends):
                yield np.maximum(row, ~row), starts
                starts = False
            starts = starts or ends
