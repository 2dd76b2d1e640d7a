"""A tuned checkpoint is read by whatever read its base, and one that is widened as it loads is counted so."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from sparsegate import hf
from tests.hf.families import assert_near, tiny_model, tiny_multimodal, tokens
from tests.hf.test_adapters import disturbed, edit

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def tuned(base, out):
    model = hf.load(base, torch.float32)
    model.prepare()
    disturbed(model).save(out)
    return model


def config(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def test_the_bases_config_and_sampling_settings_are_kept_as_they_were_stated(tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    tiny_model("qwen3_moe").bfloat16().save_pretrained(base)
    stated = {key: value for key, value in config(base).items() if key not in ("rope_parameters", "dtype")}
    stated |= {"rope_theta": 5e5, "torch_dtype": "bfloat16", "num_experts": stated.pop("num_local_experts")}
    stated.pop("num_local_experts", None)
    (base / "config.json").write_text(json.dumps(stated))
    (base / "generation_config.json").write_text('{"temperature": 0.7}')  # without do_sample, it does not validate
    model = tuned(base, out)
    assert config(out) == stated | {"torch_dtype": "float32"}
    assert config(out, "generation_config.json")["temperature"] == 0.7
    assert_near(AutoModelForCausalLM.from_pretrained(out)(tokens()).logits, model(tokens()))

    model.model.resize_token_embeddings(100)
    model.save(tmp_path / "resized")
    assert_near(AutoModelForCausalLM.from_pretrained(tmp_path / "resized")(tokens()).logits, model(tokens()))


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_the_parts_that_text_does_not_use_are_kept(tmp_path, family, stacked):
    base, out = tmp_path / "base", tmp_path / "out"
    tiny_multimodal(family).save_pretrained(base, save_original_format=not stacked)
    before = {name: each.clone() for name, each in load_file(base / "model.safetensors").items()}
    save_file(before := before | {"mtp.fc.weight": torch.randn(3, 3)}, base / "model.safetensors")
    edit(base / "config.json", auto_map={"AutoModel": "modeling_own.Model"})
    (base / "modeling_own.py").write_text("raise SystemExit")
    model = tuned(base, out)
    after = load_file(out / "model.safetensors")
    assert after.keys() == before.keys()
    assert torch.equal(after["mtp.fc.weight"], before["mtp.fc.weight"])
    assert config(out)["architectures"] == config(base)["architectures"]
    assert (out / "modeling_own.py").exists()
    assert_near(AutoModelForImageTextToText.from_pretrained(out)(tokens()).logits, model(tokens()))


def test_a_widened_checkpoint_is_saved_as_a_plain_one(tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    tiny_model("qwen3_moe", hidden_size=128, moe_intermediate_size=128, num_hidden_layers=1).save_pretrained(base)
    plain = {name: each.clone() for name, each in load_file(base / "model.safetensors").items()}
    packed = {name: each.to(torch.float8_e4m3fn) for name, each in plain.items() if name.endswith("_proj.weight")}
    save_file(plain | packed | {f"{name}_scale_inv": torch.ones(1, 1) for name in packed}, base / "model.safetensors")
    edit(base / "config.json", quantization_config=FP8)
    model = tuned(base, out)
    assert load_file(out / "model.safetensors").keys() == plain.keys()
    assert_near(AutoModelForCausalLM.from_pretrained(out)(tokens()).logits, model(tokens()))


@pytest.mark.parametrize(
    ("quantization", "options", "bytes_each"),
    [
        (FP8, {}, 2),
        ({"quant_method": "mxfp4"}, {}, 2),
        ({"quant_method": "mxfp4"}, {"dtype": torch.float32}, 4),
        ({"quant_method": "one that transformers ignores"}, {}, 2),
        (None, {"dtype": torch.float32, "quantize": "int4"}, 2.5),
    ],
)
def test_memory_is_checked_for_the_weights_as_they_will_be_held(
    tmp_path, monkeypatch, quantization, options, bytes_each
):
    model = tiny_model("gpt_oss", vocab_size=4096, intermediate_size=32).bfloat16()
    model.save_pretrained(tmp_path)
    edit(tmp_path / "config.json", quantization_config=quantization)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sparsegate.hf.checkpoints.free_memory", lambda _: model.num_parameters() * bytes_each - 1)
    with pytest.raises(MemoryError, match="to load in transformers"):
        hf.load(tmp_path, **options)
