"""The decoder, its description, its folders on disk, and generation."""

from sparsegate.models.attention import AttentionConfig
from sparsegate.models.config import DecoderConfig, DenseConfig, LayerConfig
from sparsegate.models.decoder import Decoder
from sparsegate.models.delta_net import DeltaNetConfig
from sparsegate.models.engine import Engine, Sampling, Speed
from sparsegate.models.generation import Chat, Replies, Reply, generate, stream_batch, stream_text
from sparsegate.models.interface import IGNORE, LanguageModel
from sparsegate.models.rotary import RotaryConfig
from sparsegate.models.tokenizer import Tokenizer

__all__ = [
    "IGNORE",
    "AttentionConfig",
    "Chat",
    "Decoder",
    "DecoderConfig",
    "DeltaNetConfig",
    "DenseConfig",
    "Engine",
    "LanguageModel",
    "LayerConfig",
    "Replies",
    "Reply",
    "RotaryConfig",
    "Sampling",
    "Speed",
    "Tokenizer",
    "generate",
    "stream_batch",
    "stream_text",
]
