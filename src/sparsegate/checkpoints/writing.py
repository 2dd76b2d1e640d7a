"""Writing a converted model: into a folder that is whole or plainly not, and never over anything else."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Protocol

from torch import Tensor

from sparsegate.checkpoints.families import UnsupportedError
from sparsegate.checkpoints.precision import Precision
from sparsegate.checkpoints.reading import Checkpoint
from sparsegate.checkpoints.tensors import Form, stream_tensors
from sparsegate.models.storage import CONFIG_FILE, WEIGHTS_FILE, output_folder, staged

OnProgress = Callable[[int, int], None]
"""Called with the bytes of weights written so far, and their total."""


class TokenizerFiles(Protocol):
    """A `Tokenizer`, or the files of one that are copied as they are."""

    def save(self, folder: Path) -> None: ...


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
    with output_folder(Path(out)) as folder:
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
    tokenizer: TokenizerFiles | None,
    forms: Mapping[str, Form],
    pieces: Callable[[str], Iterable[Tensor]],
    on_progress: OnProgress,
) -> None:
    """Fill an `output_folder`. `config` is the text of its config.json, and `pieces` gives each weight of `forms`."""
    done, total = 0, sum(form.nbytes for form in forms.values())

    def counted(name: str) -> Iterator[Tensor]:
        nonlocal done
        for piece in pieces(name):
            yield piece
            done += piece.nbytes
            on_progress(done, total)

    with staged(folder) as scratch:
        if total > (free := shutil.disk_usage(folder).free):
            raise OSError(f"the model takes {total / 1e6:,.1f} MB, and the disk has {free / 1e6:,.1f} free; make room.")
        stream_tensors(scratch / WEIGHTS_FILE, forms, counted)
        if tokenizer is not None:
            tokenizer.save(scratch)
        (scratch / CONFIG_FILE).write_text(config + "\n", encoding="utf-8")
