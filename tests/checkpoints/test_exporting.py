import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparsegate as sg
from sparsegate.checkpoints.families import UnsupportedError, family_of
from sparsegate.models import Decoder
from tests.checkpoints.samples import FAMILIES, IDS, distance, edit_config, our_model, their_model, tokenizer

SWIGLU = {"activation": "swiglu"}


@pytest.mark.parametrize(
    ("family", "preset", "moe", "settings"),
    [
        ("llama", None, {}, {"tie_embeddings": True}),
        ("mistral", None, {}, {"num_heads": 6, "head_dim": 8}),
        ("mixtral", "mixtral", {"routed_scale": 2.5}, {"head_dim": 10, "rope_theta": 99.0}),
        ("mixtral", "st-moe", {}, {}),
        ("mixtral", "shazeer", SWIGLU, {}),
        ("qwen2_moe", "sinkhorn", SWIGLU, {}),
        ("granitemoe", "mixtral", {}, {"residual_scale": 0.5, "logit_divisor": 3.0}),
        ("olmoe", "olmoe", {}, {"qk_norm": "all"}),
        ("qwen3_moe", "mixtral", {}, {"qk_norm": "head", "dense_layers": [0]}),
        ("qwen2_moe", "olmoe", {}, {}),
        ("qwen2_moe", "switch", SWIGLU, {"dense_layers": [1]}),
        ("qwen2_moe", "deepseek-moe", {}, {}),
        ("qwen2_moe", "deepseek-moe", {"shared_gate": True}, {"qkv_bias": True}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
def test_transformers_gives_our_logits_and_tokens(family, preset, moe, settings, tmp_path):
    ours = our_model(preset, moe, **settings)
    sg.export(ours, tmp_path)
    theirs, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert theirs.config.model_type == family
    assert not any(report.values())
    assert distance(theirs(IDS).logits, ours(IDS)) < 1e-5

    text, their_tokenizer = "the  cat é猫 1234<|endoftext|>", AutoTokenizer.from_pretrained(tmp_path)
    assert their_tokenizer(text).input_ids == tokenizer().encode(text)
    assert their_tokenizer.decode(tokenizer().encode(text)) == text
    assert [their_tokenizer.eos_token_id] == theirs.generation_config.eos_token_id == list(tokenizer().end_ids)

    back = sg.load(tmp_path)
    assert isinstance(back, Decoder)
    assert distance(back(IDS), ours(IDS)) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_keeps_its_config_through_our_own_format(family, tmp_path):
    base = tmp_path / "base"
    their_model(family).save_pretrained(base)
    edit_config(base, ["rope_parameters", "dtype"], rope_theta=70.0, torch_dtype="float32", a_note="kept")
    sg.load(base).save(tmp_path / "saved")
    for number, model in enumerate([base, sg.load(base), tmp_path / "saved", sg.quantize(base, tmp_path / "int8")]):
        out = sg.export(model, tmp_path / str(number))
        wanted = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
        assert json.loads((out / "config.json").read_text()) == wanted | json.loads((base / "config.json").read_text())


def test_a_folder_is_exported_in_the_dtype_asked_for(tmp_path):
    our_model().save(tmp_path / "ours")
    sg.export(tmp_path / "ours", tmp_path / "out", "bfloat16")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(theirs.lm_head.weight, sg.load(tmp_path / "ours").head.bfloat16())


@pytest.mark.parametrize(
    ("preset", "settings", "reason"),
    [
        ("deepseek-v3", {}, "moe.score='sigmoid'"),
        ("switch", {}, "moe.activation='relu'"),
        ("expert-choice", {}, "moe.router='expert-choice'"),
        ("st-moe", {"dense_layers": [0]}, "moe.activation='geglu'"),
        ("mixtral", {"qk_norm": "head", "residual_scale": 0.5}, "qk_norm='head'"),
        (None, {"qkv_bias": True}, "qkv_bias=True"),
    ],
)
def test_a_model_that_no_family_expresses_is_refused_with_the_reason(preset, settings, reason, tmp_path):
    with pytest.raises(ValueError, match=reason):
        sg.export(our_model(preset, **settings), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_checkpoint_of_another_family_needs_no_export(tmp_path):
    their_model("mixtral", hidden_act="relu").save_pretrained(tmp_path / "in")
    with pytest.raises(ValueError, match="needs no export"):
        sg.export(tmp_path / "in", tmp_path / "out")


def test_a_weight_too_large_for_float16_is_refused_and_not_written_as_infinity(tmp_path):
    model = our_model(moe={"routed_scale": 2.5})
    model.blocks[1].feed_forward.experts.down.data[3, 0, 0] = 30_000
    with pytest.raises(ValueError, match="float16 cannot hold"):
        sg.export(model, tmp_path / "out", "float16")
    assert not (tmp_path / "out").exists()


def test_the_token_that_starts_a_text_is_stated(tmp_path):
    model = our_model()
    model.tokenizer = replace(tokenizer(), special_tokens={"bos_token": "a"})
    sg.export(model, tmp_path)
    assert [json.loads((tmp_path / "config.json").read_text())["bos_token_id"]] == tokenizer().encode("a")


@pytest.mark.parametrize("option", ["norm_topk_prob", "num_experts_per_tok"])
def test_a_null_option_is_not_given_our_meaning(option):
    stated = their_model("olmoe").config.to_diff_dict() | {"architectures": ["OlmoeForCausalLM"]}
    assert not family_of(stated).read_config(stated).moe.renormalize
    with pytest.raises(UnsupportedError, match=f"{option}=None"):
        family_of(stated).read_config(stated | {option: None})


def test_an_export_names_no_code_that_it_lacks(tmp_path):
    their_model("llama").save_pretrained(tmp_path / "base")
    edit_config(tmp_path / "base", auto_map={"AutoModelForCausalLM": "modeling_own.Model"})
    out = sg.export(tmp_path / "base", tmp_path / "out")
    assert "auto_map" not in json.loads((out / "config.json").read_text())
