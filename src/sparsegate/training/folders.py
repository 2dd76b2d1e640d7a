"""The folder that a command writes to: whose it is, and who may write now."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from sparsegate.models.storage import STAGING

RUN_FILE = "sparsegate-run.json"
COMPARISON_FILE = "sparsegate-compare.json"
_LOCK = ".sparsegate-lock"


def is_output_folder(folder: Path) -> bool:
    return any((folder / name).exists() for name in (RUN_FILE, COMPARISON_FILE, _LOCK))


@contextmanager
def claim(folder: Path, marker: str, results: str, *, resume: bool) -> Iterator[None]:
    """Hold `folder` for this process alone. The system frees the lock when a process dies, however it dies.

    Args:
        marker: the file that the command writes first, which tells its folders from other people's.
        results: a glob for the files that hold work. A folder without any is started afresh.
        resume: whether work that is there may be continued.

    A new folder is removed again if the command is refused before it has made anything.
    """
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file; choose a new or empty folder.")
    _refuse_foreign(folder, marker)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise BlockingIOError(f"Another run is writing to {folder}; wait for it or choose another folder.") from None
    try:
        if not resume and any(folder.glob(results)):
            raise FileExistsError(f"{folder} already holds a run; continue it with --resume or choose another folder.")
        yield
    except (ValueError, OSError, ImportError, MemoryError):
        if is_new and {file.name for file in folder.rglob("*") if file.is_file()} <= {marker, _LOCK}:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        lock.release()


def _refuse_foreign(folder: Path, marker: str) -> None:
    if folder.exists() and not (folder / marker).exists():
        found = sorted(entry.name for entry in folder.iterdir() if entry.name not in (_LOCK, STAGING))
        if found:
            raise FileExistsError(
                f"{folder} holds files that this command did not make, such as {found[0]}; choose an empty folder."
            )
