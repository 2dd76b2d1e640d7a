"""The folder that a command writes to: whose it is, and who may write now."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sparsegate.models.storage import LOCK, output_folder

TOKENS_FOLDER = "tokens"
RUN_FILE = "sparsegate-run.json"
COMPARISON_FILE = "sparsegate-compare.json"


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
