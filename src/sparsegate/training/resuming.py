"""Proving that a resumed run is the same run: by its plan, and by digests of the files that it reads."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from sparsegate.checkpoints import Source
from sparsegate.checkpoints.adapters import Adapter
from sparsegate.data import Corpus
from sparsegate.models.storage import ADAPTER_FILE, CONFIG_FILE, visible_names
from sparsegate.models.tokenizer_files import TOKENIZER_FILES
from sparsegate.training.checkpoint import CHECKPOINT_FILE, digest_of
from sparsegate.training.folders import RUN_FILE, TOKENS_FOLDER
from sparsegate.training.plan import Plan
from sparsegate.training.settings import Settings

RESULTS = "*.safetensors"


def continued(folder: Path, asked: Plan) -> Plan:
    """Lay what is asked now over the run's own plan, and refuse what would make it another run."""
    stored = Plan.read(folder / RUN_FILE)
    plan, has_weights = stored.under(asked), any(folder.glob(RESULTS))
    if has_weights and not (folder / CHECKPOINT_FILE).exists():
        raise FileNotFoundError(f"{folder} has no {CHECKPOINT_FILE} to resume from; train its model on with --from.")
    if not (has_weights or Corpus.exists(folder / TOKENS_FOLDER)):
        return plan
    plan.check_same_data(stored, folder)
    Settings.of(plan.settings).check_continues(Settings.of(stored.settings), folder)
    return plan.model_copy(update={"id": stored.id, "digests": stored.digests})


def checked_base(name: str, recorded: Mapping[str, str]) -> dict[str, str]:
    """The digests of the model that a run starts from, which must be those `recorded`, where there are any."""
    source, files = Source(name), {}
    if source.is_adapter:
        files = _files("adapter", source.folder, recorded, ADAPTER_FILE, *source.weight_files())
        source = Adapter(source).base
    files |= _files("base", source.folder, recorded, CONFIG_FILE, *source.weight_files())
    digests = {key: digest_of(file) for key, file in files.items()}
    if key := _first_change(digests, recorded):
        raise ValueError(
            f"{files[key]} has changed since the run began; restore the model that it began from, "
            "or start again in another folder."
        )
    return digests


def checked_tokens(folder: Path, tokenize: Callable[[], None], recorded: Mapping[str, str]) -> dict[str, str]:
    """As `checked_base`, for the tokenised data and its tokenizer, which are made first if they are not there."""
    is_new = not Corpus.exists(folder)
    tokenize()
    files = _files("tokens", folder, recorded, *visible_names(folder))
    digests = {key: digest_of(file) for key, file in files.items()}
    if (key := _first_change(digests, recorded)) and is_new:
        shutil.rmtree(folder)
        raise ValueError(
            f"The data no longer gives the {files[key]} that the run began with; restore the data or that folder, "
            "or train on the new data in another folder, with --from."
        )
    if key:
        raise ValueError(
            f"{files[key]} is cut short, damaged or of another run; restore it, "
            f"or delete {folder} to have the data tokenised again."
        )
    return digests


def _files(role: str, folder: Path, recorded: Mapping[str, str], *names: str) -> dict[str, Path]:
    """The named files, the tokenizer's, and any others that were there when the run began."""
    earlier = (key.removeprefix(f"{role}/") for key in recorded if key.startswith(f"{role}/"))
    tokenizer = (file.relative_to(folder).as_posix() for pattern in TOKENIZER_FILES for file in folder.glob(pattern))
    return {f"{role}/{name}": folder / name for name in sorted({*names, *tokenizer, *earlier})}


def _first_change(digests: Mapping[str, str], recorded: Mapping[str, str]) -> str | None:
    return next((key for key, digest in digests.items() if recorded.get(key, digest) != digest), None)
