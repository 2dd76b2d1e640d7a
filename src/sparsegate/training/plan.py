"""What a run or a comparison was asked to do, as its folder records it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from sparsegate.data import Paths, as_paths
from sparsegate.models.storage import FORMAT_VERSION, read_description, write_json
from sparsegate.training.settings import Launch, overlay


class Plan(BaseModel):
    """`settings` are those that were given. Once a run starts, they hold all its defaults too.

    It then also gets an `id`, which its checkpoints carry, and the `digests` of its tokens and its base, by file.
    """

    format_version: int = FORMAT_VERSION
    data: list[str]
    settings: dict[str, Any]
    id: str | None = None
    digests: dict[str, str] = {}

    @classmethod
    def of(cls, data: Paths, settings: Mapping[str, Any] | None) -> Self:
        """Make paths absolute, so that the run resumes from any working directory."""
        values = json.loads(json.dumps(dict(settings or {}), default=str))
        for key in ("from_model", "tokenizer"):
            if isinstance(values.get(key), str) and Path(values[key]).exists():
                values[key] = str(Path(values[key]).resolve())
        return cls(data=[os.path.abspath(path) for path in as_paths(data)], settings=values)  # noqa: PTH100  (keeps links)

    @classmethod
    def read(cls, file: Path) -> Self:
        return read_description(file, cls)

    def write(self, file: Path) -> None:
        write_json(file, self.model_dump())

    def under(self, asked: Self) -> Self:
        """Lay what is asked for now over this plan."""
        kept = {name: value for name, value in self.settings.items() if name not in Launch.model_fields}
        return type(self)(data=asked.data or self.data, settings=overlay(kept, asked.settings))

    def check_same_data(self, earlier: Self, folder: Path) -> None:
        if self.data != earlier.data:
            source = ", ".join(earlier.data) or "Python's standard library"
            raise ValueError(f"{folder} was started on {source}; resume it without DATA, or choose another folder.")
