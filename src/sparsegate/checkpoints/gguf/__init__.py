"""GGUF files, as llama.cpp's converter writes them, read as a model of our own format."""

from sparsegate.checkpoints.gguf.model import GgufModel

__all__ = ["GgufModel"]
