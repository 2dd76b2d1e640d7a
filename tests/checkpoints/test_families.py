"""Windows and rotary scalings, read and written, against transformers in fp32."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import sparsegate as sg
from sparsegate.checkpoints.families import UnsupportedError, family_of
from sparsegate.models import Decoder
from tests.checkpoints.samples import distance, edit_config, their_model

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")

LONG = torch.randint(260, (2, 150), generator=torch.Generator().manual_seed(0))
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
FULL_THEN_SLIDING = {"layer_types": ["full_attention", "sliding_attention"]}
ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 48}
YARN = {"rope_type": "yarn", **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.5, "high_freq_factor": 5.0, **ORIGINAL}


def check_both_ways(family, options, folder):
    """The config.json is edited, as people edit it. The way back starts from our description alone."""
    their_model(family).save_pretrained(folder / "in")
    edit_config(folder / "in", ["rope_parameters", "layer_types"], rope_theta=300.0)
    edit_config(folder / "in", **options)
    theirs, ours = AutoModelForCausalLM.from_pretrained(folder / "in"), sg.load(folder / "in")
    wanted = theirs(LONG).logits
    assert isinstance(ours, Decoder)
    assert distance(ours(LONG), wanted) < 1e-5
    greedy = theirs.generate(LONG[:, :55], do_sample=False, max_new_tokens=8, eos_token_id=None, pad_token_id=300)
    assert torch.equal(ours.generate(LONG[:, :55], 8), greedy)

    ours.config = ours.config.model_copy(update={"transformers_config": None})
    ours.save(folder / "ours")
    out = sg.export(folder / "ours", folder / "out")
    assert distance(AutoModelForCausalLM.from_pretrained(out)(LONG).logits, wanted) < 1e-5
    assert sg.load(out).max_length == ours.max_length
    return ours


@pytest.mark.parametrize(
    ("family", "options", "windows"),
    [
        ("mistral", {"sliding_window": 7}, [7, 7]),
        ("mistral", {"sliding_window": None}, [None, None]),
        ("mistral", {"sliding_window": 7, **FULL_THEN_SLIDING}, [None, 7]),
        ("mixtral", {"sliding_window": 33}, [33, 33]),
        ("qwen2_moe", WINDOW, [7, None]),
        ("qwen2_moe", WINDOW | {"max_window_layers": 0}, [None, None]),
        ("qwen2_moe", WINDOW | FULL_THEN_SLIDING, [None, 7]),
        ("qwen3", WINDOW | {"max_window_layers": 1}, [None, 7]),
        ("qwen3_moe", WINDOW, [7, 7]),
        ("qwen3_moe", {"sliding_window": 7}, [None, None]),
    ],
    ids=str,
)
def test_sliding_windows(family, options, windows, tmp_path):
    ours = check_both_ways(family, options, tmp_path)
    assert [layer.mixer.window for layer in ours.config.layers] == windows


@pytest.mark.parametrize(
    ("family", "options", "context"),
    [
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.5}}, 160),
        ("llama", {"rope_scaling": LLAMA3, "max_position_embeddings": 500}, 500),
        ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 90.0}}, 64),
        ("qwen3_moe", {"rope_scaling": YARN}, 192),
        ("qwen3_moe", {"rope_scaling": {"type": "yarn", "factor": 3.0}}, 192),
        ("qwen2_moe", {"rope_scaling": YARN, "original_max_position_embeddings": 40}, 160),
        ("mixtral", {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False}}, 192),
        ("olmoe", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.7}}, 192),
        ("granitemoe", {"rope_scaling": YARN | {"attention_factor": 1.5}, "max_position_embeddings": 300}, 300),
        ("mistral", {"rope_scaling": YARN | {"factor": None}}, 64),
        ("qwen3_next", {"rope_scaling": YARN, "full_attention_interval": 2, "partial_rotary_factor": 0.5}, 192),
        (
            "qwen3_5_text",
            {"rope_parameters": YARN | {"partial_rotary_factor": 0.75}, "full_attention_interval": 2},
            192,
        ),
    ],
    ids=str,
)
def test_rotary_scalings(family, options, context, tmp_path):
    assert check_both_ways(family, options, tmp_path).max_length == context
    assert sg.load(tmp_path / "in", prefer_transformers=True).max_length == context


@settings(max_examples=25)
@given(
    family=st.sampled_from(["llama", "mistral", "mixtral", "qwen2_moe", "qwen3_moe"]),
    rope=st.sampled_from([None, YARN, LLAMA3, {"rope_type": "linear", "factor": 2.0}]),
    length=st.integers(200, 900),
)
def test_a_revised_config_reads_back_and_keeps_its_other_keys(family, rope, length):
    base = json.loads(their_model(family).config.to_json_string()) | {"rope_scaling": rope, "a_note": "kept"}
    family = family_of(base)
    config = family.read_config(base)
    assert family.revise_config(base, config) == base
    longer = config.model_copy(update={"max_length": 2 * length})
    revised = family.revise_config(base, longer)
    assert family.read_config(revised) == longer
    assert revised | {"max_position_embeddings": 64} == base


@pytest.mark.parametrize(
    "changes",
    [{"factor": float("inf")}, {"factor": "x"}, {"rope_theta": 1}, {"partial_rotary_factor": 0.5}, {"rope_type": "su"}],
    ids=str,
)
def test_a_scaling_that_the_decoder_cannot_compute_is_refused(changes):
    config = their_model("llama").config.to_diff_dict() | {"rope_scaling": YARN | changes}
    with pytest.raises(UnsupportedError, match="refuses its settings"):
        family_of(config).read_config(config)


def test_size_counts_no_more_of_a_cache_than_its_window():
    config = their_model("qwen2_moe", **WINDOW).config.to_diff_dict()
    keys_and_values = 2 * 2 * 16 * 2  # of two heads of 16 numbers, in 16 bits
    assert sg.size(config, context=50).cache_bytes_per_sequence == (7 + 50) * keys_and_values
