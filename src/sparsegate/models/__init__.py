"""The decoder, its description, its folders on disk, and generation."""

from sparsegate.models.config import DecoderConfig
from sparsegate.models.decoder import Decoder
from sparsegate.models.generation import Speed, generate
from sparsegate.models.interface import IGNORE, LanguageModel
from sparsegate.models.replies import Chat, Replies, Reply, stream_batch, stream_text
from sparsegate.models.tokenizer import Tokenizer

__all__ = [
    "IGNORE",
    "Chat",
    "Decoder",
    "DecoderConfig",
    "LanguageModel",
    "Replies",
    "Reply",
    "Speed",
    "Tokenizer",
    "generate",
    "stream_batch",
    "stream_text",
]
