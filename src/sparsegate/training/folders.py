"""The folder of a run: what it records, who may write to it, and whether a resumed run reads its own files."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from sparsegate.checkpoints import Source
from sparsegate.checkpoints.adapters import Adapter
from sparsegate.data import Corpus, Paths, as_paths
from sparsegate.models.storage import FORMAT_VERSION, LOCK, output_folder, read_description, visible_names, write_json
from sparsegate.models.tokenizer_files import TOKENIZER_FILES
from sparsegate.training.checkpoint import CHECKPOINT_FILE, began_in_transformers, digest_of
from sparsegate.training.settings import Launch, Settings, overlay

RESULTS = "*.safetensors"
TOKENS_FOLDER = "tokens"
RUN_FILE = "sparsegate-run.json"
COMPARISON_FILE = "sparsegate-compare.json"


class RunSpec(BaseModel):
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
        """Lay what is asked for now over this spec."""
        kept = {name: value for name, value in self.settings.items() if name not in Launch.model_fields}
        return type(self)(data=asked.data or self.data, settings=overlay(kept, asked.settings))

    def check_same_data(self, earlier: Self, folder: Path) -> None:
        if self.data != earlier.data:
            source = ", ".join(earlier.data) or "Python's standard library"
            raise ValueError(f"{folder} was started on {source}; resume it without DATA, or choose another folder.")


@contextmanager
def claim(folder: Path, marker: str, results: str, *, resume: bool) -> Iterator[None]:
    """Hold `folder` for this process alone, unless it is someone else's.

    Args:
        marker: the file that the command writes first, which tells its folders from other people's.
        results: a glob for the files that hold work. A folder without any is started afresh.
        resume: whether work that is there may be continued.

    A new folder is removed again if the command is refused before it has made anything.
    """
    is_new = not folder.exists()
    with output_folder(folder, marker):
        if not resume and any(folder.glob(results)):
            raise FileExistsError(f"{folder} already holds a run; continue it with --resume or choose another folder.")
        try:
            yield
        except (ValueError, OSError, ImportError, MemoryError):
            if is_new and {file.name for file in folder.rglob("*") if file.is_file()} <= {marker, LOCK}:
                shutil.rmtree(folder, ignore_errors=True)
            raise


def continued(folder: Path, asked: RunSpec) -> RunSpec:
    """Lay what is asked now over the run's own spec, and refuse what would make it another run."""
    stored = RunSpec.read(folder / RUN_FILE)
    if stored.format_version == 1 and stored.settings.get("quantize") and began_in_transformers(folder):
        stored.settings["quantize_experts_only"] = True  # as that version did
    spec, has_weights = stored.under(asked), any(folder.glob(RESULTS))
    if has_weights and not (folder / CHECKPOINT_FILE).exists():
        raise FileNotFoundError(f"{folder} has no {CHECKPOINT_FILE} to resume from; train its model on with --from.")
    if not (has_weights or Corpus.exists(folder / TOKENS_FOLDER)):
        return spec
    spec.check_same_data(stored, folder)
    Settings.of(spec.settings).check_continues(Settings.of(stored.settings), folder)
    return spec.model_copy(update={"id": stored.id, "digests": stored.digests})


def checked_base(source: Source, recorded: Mapping[str, str]) -> dict[str, str]:
    """The digests of the model that a run starts from, which must be those `recorded`, where there are any."""
    digests = checked_base(Adapter(source).base, recorded) if source.is_adapter else {}
    role, names = "adapter" if source.is_adapter else "base", [source.config_file.name, *source.weight_files()]
    own, changed = _digests(role, source.folder, names, recorded)
    if changed:
        raise ValueError(
            f"{changed} has changed since the run began; restore the model that it began from, "
            "or start again in another folder."
        )
    return digests | own


def checked_tokens(folder: Path, tokenize: Callable[[], None], recorded: Mapping[str, str]) -> dict[str, str]:
    """As `checked_base`, for the tokenised data and its tokenizer, which are made first if they are not there."""
    is_new = not Corpus.exists(folder)
    tokenize()
    digests, changed = _digests("tokens", folder, visible_names(folder), recorded)
    if changed and is_new:
        shutil.rmtree(folder)
        raise ValueError(
            f"The data no longer gives the {changed} that the run began with; restore the data or that folder, "
            "or train on the new data in another folder, with --from."
        )
    if changed:
        raise ValueError(
            f"{changed} is cut short, damaged or of another run; restore it, "
            f"or delete {folder} to have the data tokenised again."
        )
    return digests


def _digests(
    role: str, folder: Path, names: list[str], recorded: Mapping[str, str]
) -> tuple[dict[str, str], Path | None]:
    """Of the named files, the tokenizer's and any that were there when the run began; and the first that changed."""
    earlier = {key.removeprefix(f"{role}/"): each for key, each in recorded.items() if key.startswith(f"{role}/")}
    tokenizer = (file.relative_to(folder).as_posix() for pattern in TOKENIZER_FILES for file in folder.glob(pattern))
    found = {name: digest_of(folder / name) for name in sorted({*names, *tokenizer, *earlier})}
    changed = (folder / name for name, digest in earlier.items() if found[name] != digest)
    return {f"{role}/{name}": digest for name, digest in found.items()}, next(changed, None)
