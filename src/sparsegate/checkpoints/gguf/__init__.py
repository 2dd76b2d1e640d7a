"""GGUF files, as llama.cpp's converter writes them, read as a model of our own format."""

from sparsegate.checkpoints.gguf.model import GgufModel
from sparsegate.checkpoints.gguf.naming import tagged_file

__all__ = ["GgufModel", "tagged_file"]
