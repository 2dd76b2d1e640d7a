"""The decoder, its description, its folders on disk, and generation."""

from sparsegate.models.config import DecoderConfig
from sparsegate.models.decoder import Decoder
from sparsegate.models.generation import generate, stream_text
from sparsegate.models.interface import IGNORE, LanguageModel
from sparsegate.models.tokenizer import Tokenizer

__all__ = ["IGNORE", "Decoder", "DecoderConfig", "LanguageModel", "Tokenizer", "generate", "stream_text"]
