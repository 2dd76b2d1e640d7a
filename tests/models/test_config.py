import json

import pytest
import torch

import sparsegate as sg
from sparsegate.layers import MoEConfig
from sparsegate.models import AttentionConfig, Decoder, DecoderConfig, DenseConfig, LayerConfig, RotaryConfig
from tests.checkpoints.samples import IDS, randomized

SIZES = {"vocab_size": 260, "max_length": 32, "d_model": 32}
MOE = MoEConfig(d_model=32, d_expert=8, num_experts=4, top_k=2)
NARROW = AttentionConfig(num_heads=2, num_kv_heads=1, head_dim=8, window=3, qk_norm="all")
WIDE = AttentionConfig(num_heads=4, num_kv_heads=4, head_dim=16, qkv_bias=True, rotary=RotaryConfig(theta=50))
MIXED = DecoderConfig(
    **SIZES,
    layers=[
        LayerConfig(mixer=NARROW, feed_forward=DenseConfig(d_ff=24)),
        LayerConfig(mixer=WIDE, feed_forward=MOE),
        LayerConfig(mixer=NARROW, feed_forward=MoEConfig(d_model=32, d_expert=16, num_experts=6, top_k=1)),
    ],
)


def test_layers_that_differ_are_stored_and_counted(tmp_path):
    model = randomized(Decoder(MIXED))
    model.save(tmp_path)
    loaded, size = sg.load(tmp_path), sg.size(tmp_path)
    assert loaded.config == MIXED
    assert torch.equal(loaded(IDS), model(IDS))
    assert MIXED.total_parameters == size.total_parameters == sum(weight.numel() for weight in model.parameters())
    idle = 3 * 32 * (2 * 8 + 5 * 16)
    assert MIXED.active_parameters == size.active_parameters == MIXED.total_parameters - idle


def test_layers_that_differ_are_not_exported_as_alike(tmp_path):
    with pytest.raises(ValueError, match=r"moe\.top_k=\[2, 1\]"):
        sg.export(Decoder(MIXED), tmp_path)


def test_every_field_of_version_1_reaches_its_layers(tmp_path):
    attention = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 6, "qkv_bias": True, "qk_norm": "head"}
    scales = {"norm_eps": 0.1, "embedding_scale": 2.0, "residual_scale": 0.5, "logit_divisor": 3.0}
    mixer = AttentionConfig(**attention, scale=0.3, rotary=RotaryConfig(theta=77))
    layers = [LayerConfig(mixer=mixer, feed_forward=block) for block in (MOE, DenseConfig(d_ff=24))]
    config = DecoderConfig(**SIZES, **scales, tie_embeddings=True, layers=layers)
    Decoder(config).save(tmp_path)
    old = {"format_version": 1, **SIZES, **attention, **scales, "tie_embeddings": True, "num_layers": 2, "d_ff": 24}
    old |= {"moe": MOE.model_dump(), "dense_layers": [1], "rope_theta": 77.0, "attention_scale": 0.3}
    (tmp_path / "config.json").write_text(json.dumps(old))
    assert sg.load(tmp_path).config == config
    assert config.format_version == 2


def test_the_uniform_form_and_layers_cannot_be_mixed():
    with pytest.raises(ValueError, match="num_heads"):
        DecoderConfig(**dict(MIXED), num_heads=2)
