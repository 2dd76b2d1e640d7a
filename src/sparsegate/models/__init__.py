"""The decoder, its description, its folders on disk, and generation."""

from sparsegate.models.config import DecoderConfig
from sparsegate.models.decoder import Decoder
from sparsegate.models.engine import Engine, Sampling, Speed
from sparsegate.models.generation import Chat, Replies, Reply, generate, stream_batch, stream_text
from sparsegate.models.interface import IGNORE, LanguageModel
from sparsegate.models.tokenizer import Tokenizer

__all__ = [
    "IGNORE",
    "Chat",
    "Decoder",
    "DecoderConfig",
    "Engine",
    "LanguageModel",
    "Replies",
    "Reply",
    "Sampling",
    "Speed",
    "Tokenizer",
    "generate",
    "stream_batch",
    "stream_text",
]
