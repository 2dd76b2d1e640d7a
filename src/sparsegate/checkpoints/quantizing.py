"""Storing a model with quantised weights."""

from os import PathLike, fspath
from pathlib import Path

from sparsegate.checkpoints.adapters import open_checkpoint
from sparsegate.checkpoints.families import UnsupportedError
from sparsegate.checkpoints.precision import Precision
from sparsegate.checkpoints.source import Source
from sparsegate.models.lazy_checkpoint import own_format
from sparsegate.models.storage import output_folder
from sparsegate.models.tensors import OnProgress


def quantize(
    model: str | PathLike[str],
    out: str | PathLike[str],
    kind: str = "int8",
    *,
    on_progress: OnProgress = lambda done, total: None,
) -> Path:
    """Store a model in "int8" or "int4", as a folder of ours. Only one tensor is in memory at a time.

    Args:
        model: a folder or a hub id, of a model or an adapter that our decoder holds.
        out: a new or empty folder.
    """
    precision = Precision(quantize=kind)
    with output_folder(Path(out)) as folder:
        try:
            checkpoint = open_checkpoint(Source(fspath(model)))
            tokenizer, weights = checkpoint.tokenizer, checkpoint.weights(precision)
        except UnsupportedError as error:
            raise ValueError(
                f"{model} cannot be stored as our decoder, because {error}; quantise it as it loads instead, "
                f"with --quantize {kind}."
            ) from None
        own_format(checkpoint.config, weights, tokenizer).write(folder, on_progress)
    return Path(out)
