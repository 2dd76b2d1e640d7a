import pytest

from sparsegate.layers import MoEConfig
from sparsegate.models import Decoder, DecoderConfig, Tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer.train(["the cat sat on the mat, and the dog sat on the cat.\n"] * 4, 280)


@pytest.fixture
def make_decoder(tokenizer):
    """Build a small decoder with no two sizes alike, so that a transposed weight cannot pass."""

    def make(preset="mixtral", **settings):
        moe = preset and MoEConfig.preset(preset, d_model=24, d_expert=10, num_experts=16)
        sizes = {"max_length": 32, "d_model": 24, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2, "d_ff": 20}
        config = DecoderConfig(**sizes | {"vocab_size": tokenizer.vocab_size, "moe": moe} | settings)
        return Decoder(config, tokenizer).eval()

    return make
