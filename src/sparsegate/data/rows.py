"""The rows of JSON, JSON Lines, CSV, Parquet and Arrow files. No file is held in memory whole."""

import csv
import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import ijson
from pydantic_core import from_json

from sparsegate.textfiles import format_of, open_text

MAX_ROW = 1 << 26
"""Characters in a row of JSON or CSV."""

Rows = Iterator[tuple[str, Any]]
"""Each row, after its place in the file, such as "line 3"."""

_BLOCK = 1 << 20
_ARROW_BATCH = 256


def has_rows(file: Path) -> bool:
    return format_of(file) in _READERS


def read_rows(file: Path) -> Rows:
    return _READERS[format_of(file)](file)


def _json(file: Path) -> Rows:
    """Either suffix is used for either layout, so the text decides: JSON Lines has a whole object on its first line."""
    with open_text(file) as handle:
        first = handle.read(_BLOCK).lstrip().partition("\n")[0].strip()
    if first.startswith("["):
        return _json_values(file, "item")
    return _json_values(file, "") if first == "{" else _json_lines(file)


def _json_lines(file: Path) -> Rows:
    with open_text(file) as handle:
        for number, line in enumerate(_lines(handle, file), start=1):
            if line.isspace():
                continue
            try:
                row = from_json(line)  # unlike `json`, it refuses half of a surrogate pair
            except ValueError as error:
                raise ValueError(f"{file}, line {number} is not JSON ({error}); mend or remove it.") from None
            yield f"line {number}", row


def _lines(handle: TextIO, file: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(handle.readline, MAX_ROW), ""), start=1):
        if len(line) == MAX_ROW:
            raise ValueError(f"{file}, line {number} reaches the limit of {MAX_ROW:,} characters; split it.")
        yield line


class _Utf8Reader:
    """Text as the bytes that ijson reads. `pending` counts the characters read since the last whole row."""

    def __init__(self, handle: TextIO) -> None:
        self._handle, self.pending = handle, 0

    def read(self, size: int) -> bytes:
        if self.pending > MAX_ROW:
            raise ijson.JSONError(f"it passes the limit of {MAX_ROW:,} characters")
        text = self._handle.read(size)
        self.pending += len(text)
        return text.encode()


def _json_values(file: Path, prefix: str) -> Rows:
    with open_text(file) as handle:
        reader, number = _Utf8Reader(handle), 0
        try:
            for row in ijson.items(reader, prefix, multiple_values=True, buf_size=_BLOCK):
                reader.pending, number = 0, number + 1
                # ijson's own option for floats refuses integers past 63 bits, such as hashes.
                yield f"row {number}", json.loads(json.dumps(row, default=float))
        except ijson.JSONError as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(
                f"{file}, row {number + 1} cannot be read as JSON ({reason}); mend or remove it."
            ) from None


def _csv(file: Path) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))  # the module has no other way to set it
    with open_text(file) as handle:
        lines = _lines(handle, file)
        first = next(lines, "")
        # Spreadsheets write semicolons where the decimal mark is a comma.
        delimiter = max("\t,;" if format_of(file) == ".tsv" else ",;\t", key=first.count)
        is_spaced = f"{delimiter} " in first  # otherwise a space that starts a cell belongs to its text
        table = csv.reader(chain([first], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        try:
            filled = (cells for cells in table if any(map(str.strip, cells)))
            names = [name.strip() for name in next(filled, [])]
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise csv.Error(f"two columns are named {twice[0]!r:.60}")
            for cells in filled:
                if len(cells) < len(names) or any(cells[len(names) :]):
                    raise csv.Error(f"it has {len(cells)} cells under a header of {len(names)}")
                yield f"line {table.line_num}", dict(zip(names, cells, strict=False))
        except csv.Error as error:
            raise ValueError(
                f"{file}, line {table.line_num}: {error}. Start the file with its header, and put in quotes any cell "
                f"that holds {delimiter!r}, a quote or a line end."
            ) from None


def _arrow(file: Path) -> Rows:
    import pyarrow.parquet  # a fifth of a second, which most commands can spare

    try:
        with pyarrow.memory_map(str(file)) as source:
            if format_of(file) == ".parquet":
                tables = pyarrow.parquet.ParquetFile(source, buffer_size=_BLOCK).iter_batches(_ARROW_BATCH)
            else:
                tables = pyarrow.ipc.open_stream(source)
            rows = (row for table in tables for row in table.to_pylist(maps_as_pydicts="strict"))
            for number, row in enumerate(rows, start=1):
                yield f"row {number}", {name: _without_nulls(value) for name, value in row.items()}
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{file} is cut short or damaged ({error}); copy it again from its source.") from error


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object every field that any object of its column has, with nulls that the data never held."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


_READERS: dict[str, Callable[[Path], Rows]] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json),
    **dict.fromkeys((".csv", ".tsv"), _csv),
    **dict.fromkeys((".parquet", ".arrow"), _arrow),
}
