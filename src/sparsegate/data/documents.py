"""Files as documents: a text file is one, and each row of any other file is a text or a conversation."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from sparsegate.data import conversations
from sparsegate.data.conversations import Conversation
from sparsegate.data.rows import has_rows, read_rows
from sparsegate.textfiles import open_text

log = logging.getLogger(__name__)

CHUNK = 1 << 16
"""Characters of text that are tokenised in one go."""

# A cut here changes no token: before the space that starts a word or, in scripts without spaces, after a word.
_LAST_CUT = (re.compile(r".*\S(?= \w)", re.DOTALL), re.compile(r".*[^\W_](?=[\n,.\u3001\u3002\uff0c])", re.DOTALL))
_FIRST_ROWS = 16
_TURN_COLUMNS = ("messages", "conversations", "conversation")
_LAYOUTS = '"text", "messages", "conversations", "prompt" and "completion", or "instruction" and "output"'
_PAIRS = {("prompt", "completion"): conversations.from_completion, ("instruction", "output"): conversations.from_alpaca}


class Text(NamedTuple):
    """A chunk of a document."""

    text: str
    starts_document: bool = True
    ends_document: bool = True


Document = Text | Conversation


def read_documents(files: Iterable[Path], column: str | None = None) -> Iterator[Document]:
    """Yield the documents of the files, a long text in chunks.

    Args:
        column: the one that holds each row's text or messages. By default the names of the columns tell.
    """
    for file in files:
        if not has_rows(file):
            with open_text(file) as handle:
                yield from _joined_at_words(iter(partial(handle.read, CHUNK), ""))
            continue
        place = None
        for place, row in read_rows(file):
            yield from _documents_at(f"{file}, {place}", row, column)
        if place is None:
            log.warning("%s holds no rows.", file)


def check_first_rows(file: Path, column: str | None) -> None:
    """Refuse a file if none of its first rows is a document. One bad row does not make it any less a file of data."""
    faults = []
    for place, row in islice(read_rows(file), _FIRST_ROWS):
        try:
            _documents_at(f"{file}, {place}", row, column)
        except ValueError as error:
            faults.append(error)
        else:
            return
    if faults:
        raise faults[0]


def chunks(text: str) -> Iterator[Text]:
    return _joined_at_words(text[start : start + CHUNK] for start in range(0, len(text), CHUNK))


def _joined_at_words(blocks: Iterable[str]) -> Iterator[Text]:
    held, is_first = "", True
    for block in blocks:
        if held:
            cut = next((match.end() for rule in _LAST_CUT if (match := rule.match(held, len(held) // 2))), len(held))
            yield Text(held[:cut], is_first, ends_document=False)
            block, is_first = held[cut:] + block, False
        held = block
    if held:
        yield Text(held, is_first)


def _documents_at(origin: str, row: Any, column: str | None) -> Iterable[Document]:
    try:
        return _documents_of(row, column, origin)
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None


def _documents_of(stated: Any, column: str | None, origin: str) -> Iterable[Document]:
    if not isinstance(stated, dict):
        raise ValueError(f"{stated!r:.60} is not an object; give each row {_LAYOUTS}.")
    # A spreadsheet's header may be in capitals.
    row = {name.lower(): value for name, value in stated.items()} | stated
    if column is not None:
        if column not in row:
            raise ValueError(f"There is no column {column!r} among {_names(stated)}; name one of them.")
        return _column(row, column, origin)
    # Where a table mixes layouts, each row leaves the columns of the others empty.
    if name := next((name for name in ("messages", "text", *_TURN_COLUMNS) if row.get(name)), None):
        return _column(row, name, origin)
    for pair, read in _PAIRS.items():
        if row.keys() >= set(pair) and any(map(row.get, pair)):
            return [read(row, origin)]
    if "text" in row:
        return _column(row, "text", origin)
    raise ValueError(f"It has {_names(stated)}. Fill in {_LAYOUTS}; or name the column to read with --column.")


def _column(row: Mapping[str, Any], name: str, origin: str) -> Iterable[Document]:
    value = row[name]
    if name in _TURN_COLUMNS or (name != "text" and conversations.holds_turns(value)):
        return [conversations.from_turns(row, name, origin)]
    if not isinstance(value, str | None):
        raise ValueError(f"{name}={value!r:.60} is neither a string nor a list of messages.")
    return chunks(value or "")


def _names(row: Mapping[str, Any]) -> str:
    return f"the columns {', '.join(map(repr, row)):.300}" if row else "no columns"
