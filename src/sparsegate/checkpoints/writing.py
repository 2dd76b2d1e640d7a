"""Writing a converted model: into a folder that is whole or plainly not, and never over anything else."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike, fspath
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from sparsegate.checkpoints.families import UnsupportedError
from sparsegate.checkpoints.precision import Precision
from sparsegate.checkpoints.reading import Checkpoint
from sparsegate.checkpoints.tensors import Form, stream_tensors
from sparsegate.models import Tokenizer
from sparsegate.models.decoder import CONFIG_FILE, WEIGHTS_FILE
from sparsegate.models.memory import gibibytes
from sparsegate.models.storage import STAGING, staged
from sparsegate.models.tokenizer import TOKENIZER_FILES

OnProgress = Callable[[int, int], None]
"""Called with the bytes of weights written so far, and their total."""

_LOCK = ".sparsegate-writing"


def quantize(
    model: str | PathLike[str],
    out: str | PathLike[str],
    kind: str = "int8",
    *,
    on_progress: OnProgress = lambda done, total: None,
) -> Path:
    """Store a model in "int8" or "int4", as a folder of ours. Only one tensor is in memory at a time.

    Args:
        model: a folder or a hub id, of a model that our decoder holds.
        out: a new or empty folder.
    """
    precision = Precision(quantize=kind)
    with claimed(Path(out)) as folder:
        try:
            source = Checkpoint(fspath(model))
            tokenizer, forms = source.tokenizer, source.forms(precision)
        except UnsupportedError as error:
            raise ValueError(
                f"{model} cannot be stored as our decoder, because {error}; quantise its experts as it loads instead, "
                f"with --quantize {kind}."
            ) from None
        config = source.config.model_dump_json(indent=2)
        write_model(folder, config, tokenizer, forms, lambda name: source.pieces(name, forms[name].dtype), on_progress)
    return Path(out)


def write_model(
    folder: Path,
    config: str,
    tokenizer: Tokenizer | None,
    forms: Mapping[str, Form],
    pieces: Callable[[str], Iterable[Tensor]],
    on_progress: OnProgress,
) -> None:
    done, total = 0, sum(form.nbytes for form in forms.values())

    def counted(name: str) -> Iterator[Tensor]:
        nonlocal done
        for piece in pieces(name):
            yield piece
            done += piece.nbytes
            on_progress(done, total)

    with staged(folder, last=CONFIG_FILE) as scratch:
        if total > (free := shutil.disk_usage(folder).free):
            raise OSError(f"the model takes {gibibytes(total)}, and the disk has {gibibytes(free)} free; make room.")
        stream_tensors(scratch / WEIGHTS_FILE, forms, counted)
        if tokenizer is not None:
            tokenizer.save(scratch)
        (scratch / CONFIG_FILE).write_text(config + "\n", encoding="utf-8")


@contextmanager
def claimed(folder: Path) -> Iterator[Path]:
    """Hold a new or empty folder for this process alone. What a killed attempt left there is replaced."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file; choose a new or empty folder.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    _leftovers(folder)
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise BlockingIOError(f"Another command is writing to {folder}; choose another folder.") from None
    try:
        for file in _leftovers(folder):  # again: another command may have finished meanwhile
            file.unlink()
        yield folder
    finally:
        lock.release()
        with suppress(OSError):
            (folder / _LOCK).unlink(missing_ok=True)
            if is_new:
                folder.rmdir()  # succeeds only if nothing was made


def _leftovers(folder: Path) -> list[Path]:
    """The files of an attempt that was killed while it moved them into place. Any other file is refused."""
    found = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    was_moving = (folder / _LOCK).exists() and (folder / STAGING / CONFIG_FILE).exists()
    if foreign := [each for each in found if not (was_moving and each.name in (WEIGHTS_FILE, *TOKENIZER_FILES))]:
        raise FileExistsError(f"{folder} already holds {foreign[0].name}; choose a new or empty folder.")
    return found
