"""Adapters that PEFT wrote: each option is honoured, through training and saving too, or refused by name."""

import dataclasses
import json
import shutil

import huggingface_hub
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from sparsegate import hf
from tests.hf.families import VOCAB, assert_near, tiny_model, tiny_multimodal, tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
HONOURED = {
    "scaling": {"r": 2, "lora_alpha": 3, "use_rslora": True, "target_parameters": EXPERTS},
    "patterns": {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"q_proj": 20}},
    "some layers": {"layers_to_transform": [1], "layers_pattern": "layers"},
    "exclusions": {"exclude_modules": ["v_proj"]},
    "dropout": {"lora_dropout": 0.5, "fan_in_fan_out": True},
    "biases": {"bias": "all", "lora_bias": True},
    "whole modules": {"modules_to_save": ["lm_head", "input_layernorm"]},
    "tied modules": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "embeddings": {"target_modules": ["embed_tokens", "lm_head"]},
    "single tokens": {"trainable_token_indices": [3, 5, VOCAB + 1]},
    "repeated layers": {"layer_replication": [[0, 2], [1, 2]]},
    "dora": {"use_dora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    "kasa": {"kasa_config": {"beta": 1e-4}},
    "velora": {"velora_config": {"num_groups": 2}},
    "monteclora": {"monteclora_config": {"num_samples": 2}},
    "block-diagonal": {
        "use_bdlora": {"target_modules_bd_a": ["q_proj"], "target_modules_bd_b": ["v_proj"], "nblocks": 2}
    },
}
RESIZED = {"whole modules": VOCAB - 2, "embeddings": VOCAB + 2, "single tokens": VOCAB + 2}
REFUSED = [
    ("task_type", "SEQ_CLS"),
    ("alora_invocation_tokens", [1, 2]),
    ("arrow_config", {"top_k": 2}),
    ("megatron_config", {"tensor_model_parallel_size": 1}),
    ("an_option_of_a_later_peft", True),
    *(("init_lora_weights", start) for start in ("astra", "corda", "loftq", "lora_ga", "pissa_niter_4")),
]
# Records, and settings that act only when an adapter is first made or with one of the options above.
INERT = {
    *("peft_type", "peft_version", "auto_mapping", "inference_mode", "runtime_config", "megatron_core"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("use_qalora", "qalora_group_size"),  # for GPTQ layers alone
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny_model("granitemoe", num_hidden_layers=2, attention_bias=True, tie_word_embeddings=True).save_pretrained(folder)
    return folder


def trained_by_peft(model, folder, **options):
    options = {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options
    return disturbed(get_peft_model(model, LoraConfig(**options), revision=options.get("revision")), folder)


@torch.no_grad()
def disturbed(model, folder=None):
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.1 * torch.randn_like(weight)
    if folder:
        model.save_pretrained(folder)
    return model.eval()


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_every_field_of_pefts_config_is_accounted_for():
    covered = {name for options in HONOURED.values() for name in options} | dict(REFUSED).keys()
    assert {field.name for field in dataclasses.fields(LoraConfig)} - covered - INERT == {
        "base_model_name_or_path",
        "revision",
    }


@pytest.mark.parametrize("name", HONOURED)
def test_an_option_is_honoured_when_loaded_saved_and_merged(base, tmp_path, name):
    model, ids = AutoModelForCausalLM.from_pretrained(base), tokens() % (VOCAB - 2)
    model.resize_token_embeddings(RESIZED.get(name), mean_resizing=False)
    theirs = trained_by_peft(model, tmp_path / "theirs", **HONOURED[name])
    wanted = theirs(ids, use_cache=False).logits
    ours = hf.load(tmp_path / "theirs")
    assert_near(ours(ids), wanted)
    assert_near(ours.loss(ids, ids), torch.nn.functional.cross_entropy(wanted.mT, ids))
    assert torch.equal(ours.generate(ids, 3), theirs.generate(ids, max_new_tokens=3, use_cache=False))

    ours.prepare(lora=2)
    trained = [{name for name, each in one.named_parameters() if each.requires_grad} for one in (ours.model, theirs)]
    assert trained[0] == trained[1]
    wanted = disturbed(ours)(ids)
    ours.save(tmp_path / "ours")
    assert_near(hf.load(tmp_path / "ours")(ids), wanted)

    ours.prepare()
    ours.save(tmp_path / "merged")
    assert_near(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits, wanted)


@pytest.mark.parametrize(("option", "value"), REFUSED)
def test_an_option_that_cannot_be_honoured_is_named(base, tmp_path, option, value):
    trained_by_peft(AutoModelForCausalLM.from_pretrained(base), tmp_path)
    edit(tmp_path / "adapter_config.json", **{option: value})
    with pytest.raises(ValueError, match=f"has {option}="):
        hf.load(tmp_path)


@pytest.mark.parametrize(("targets", "fault"), [(["q_proj"], "v_proj"), (["q_proj", "k_proj", "v_proj"], "k_proj")])
def test_a_weight_too_many_or_too_few_is_named(base, tmp_path, targets, fault):
    trained_by_peft(AutoModelForCausalLM.from_pretrained(base), tmp_path)
    edit(tmp_path / "adapter_config.json", target_modules=targets)
    with pytest.raises(ValueError, match=f"does not fit.*{fault}"):
        hf.load(tmp_path)


def test_the_base_is_taken_at_the_adapters_revision(base, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, newer, older = tmp_path / "models--lab--base", "1" * 40, "2" * 40
    shutil.copytree(base, repository / "snapshots" / older)
    disturbed(AutoModelForCausalLM.from_pretrained(base), repository / "snapshots" / newer)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(newer)
    (repository / "refs/early").write_text(older)
    theirs = trained_by_peft(AutoModelForCausalLM.from_pretrained(base), tmp_path / "theirs", revision="early")
    edit(tmp_path / "theirs/adapter_config.json", base_model_name_or_path="lab/base")
    hf.load(tmp_path / "theirs").save(tmp_path / "ours")
    assert_near(hf.load(tmp_path / "ours")(tokens()), theirs(tokens()).logits)


@pytest.mark.parametrize("start", ["a new adapter", "the text model's", "the whole model's"])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_an_adapter_loads_on_the_class_that_its_base_names(tmp_path, family, start):
    tiny_multimodal(family).save_pretrained(source := tmp_path / "base")
    if start != "a new adapter":
        auto = AutoModelForCausalLM if start == "the text model's" else AutoModelForImageTextToText
        model, source = auto.from_pretrained(source), tmp_path / "start"
        prefix = "model.language_model" if hasattr(model.model, "language_model") else "model"
        trained_by_peft(model, source, target_modules=rf"{prefix}\.layers\.\d\.self_attn\.q_proj")
    ours = hf.load(source)
    ours.prepare(lora=2)
    wanted = disturbed(ours)(tokens())
    ours.save(tmp_path / "out")
    assert_near(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")(tokens()).logits, wanted)
    named = AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    assert_near(
        PeftModel.from_pretrained(named, tmp_path / "out", strict_adapter_check="error")(tokens()).logits, wanted
    )
    assert_near(hf.load(tmp_path / "out")(tokens()), wanted)


def test_an_adapter_that_would_load_as_another_model_is_refused(base, tmp_path):
    trained_by_peft(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter")
    model = hf.load(tmp_path / "adapter")
    model.prepare()  # which merges the adapter into weights that no folder holds
    with pytest.raises(ValueError, match="a base that it no longer is"):
        model.prepare(lora=2)

    model = hf.load(tmp_path / "adapter")
    model.model.load_adapter(tmp_path / "adapter", "other")
    model.model.set_adapter("other")
    with pytest.raises(ValueError, match=r"\['other'\] are on"):
        model.save(tmp_path / "out")
