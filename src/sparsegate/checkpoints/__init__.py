"""Stored models as our decoder: our own folders and those of transformers, read and written a tensor at a time."""

from sparsegate.checkpoints.adapters import open_checkpoint
from sparsegate.checkpoints.exporting import export
from sparsegate.checkpoints.families import UnsupportedError
from sparsegate.checkpoints.quantizing import quantize
from sparsegate.checkpoints.reading import Checkpoint
from sparsegate.checkpoints.source import Source

__all__ = ["Checkpoint", "Source", "UnsupportedError", "export", "open_checkpoint", "quantize"]
