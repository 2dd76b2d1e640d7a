import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import sparsegate as sg
from sparsegate.hf.introspection import find_blocks
from sparsegate.layers import PRESETS
from tests.analysis.sizing import configs
from tests.analysis.sizing.configs import MIXTRAL
from tests.checkpoints import samples
from tests.hf.families import FAMILIES, tiny_config, tiny_dense, tiny_model, tokens


@pytest.mark.parametrize(
    ("config", "total", "routed", "active", "less_one_embedding"),
    [
        (MIXTRAL, 46_702_792_704, 45_097_156_608, 12_879_925_248, 12_748_853_248),
        (configs.OLMOE, 6_919_161_856, 6_442_450_944, 1_282_017_280, 1_178_994_688),
        (configs.QWEN3, 30_532_122_624, 28_991_029_248, 3_353_032_704, 3_041_867_776),
        (configs.GPT_OSS, 20_914_757_184, 19_116_933_120, 4_187_440_704, 3_608_307_264),
        (configs.SWITCH_BASE, 619_339_008, 452_984_832, 222_977_280, 198_302_976),
        (configs.SWITCH_C, 1_571_327_875_360, 1_570_347_417_600, 1_747_228_960, 1_680_402_720),
        (configs.DBRX, 131_596_523_520, 126_835_752_960, 36_469_708_800, 35_853_146_112),
        (configs.GRANITE, 1_334_625_280, 1_207_959_552, 428_655_616, 378_323_968),
        (configs.GRANITE | {"vocab_size": 49155}, 1_334_628_352, 1_207_959_552, 428_658_688, 378_323_968),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_published_models_are_counted_exactly(config, total, routed, active, less_one_embedding):
    size = sg.size(config)
    assert (size.total_parameters, size.routed_parameters, size.active_parameters) == (total, routed, active)
    assert size.active_parameters - size.embedding_parameters == less_one_embedding


def test_deepseek_v3_has_its_reported_size_cache_and_cost():
    size = sg.size(configs.DEEPSEEK_V3, "h800", tokens=14.8e12, gpu_hours=2.788e6)
    counts = size.total_parameters, size.routed_parameters, size.active_parameters
    assert counts == (671_026_404_352, 653_908_770_816, 37_552_282_624)
    assert size.cache_bytes_per_sequence == 61 * (512 + 64) * 2 * 4096
    flops = 6 * 36_625_603_584 + 3 * 61 * 128 * 2 * (192 + 128) * 4097 / 2
    assert size.training.utilization == pytest.approx(flops * 14.8e12 / (2.788e6 * 3600 * 989.4e12))
    assert size.training.price == pytest.approx(5.576e6)
    assert "several tokens" in size.notes[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_counted_as_it_is_built(family):
    config = tiny_config(family)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    routed = sum(weight.numel() for block in find_blocks(model) for weight in block.experts.parameters())
    idle = routed * (7 if family == "zaya" else 6) // 8
    size = sg.size(json.loads(config.to_json_string()))  # as its config.json has it
    assert (size.total_parameters, size.active_parameters) == (model.num_parameters(), model.num_parameters() - idle)


def test_llama_4_is_counted_though_its_experts_are_its_own():
    model = tiny_dense("llama4_text", intermediate_size_mlp=40)
    routed = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    size = sg.size(model.config.to_dict())
    assert (size.total_parameters, size.active_parameters) == (
        model.num_parameters(),
        size.total_parameters - routed * 6 // 8,
    )


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek_v3", {}),
        ("deepseek_v32", {}),
        ("gpt_oss", {"sliding_window": 6}),
        ("jamba", {}),
        ("minimax", {}),
        ("qwen3_next", {"attention_bias": True}),  # which our decoder lacks
    ],
)
def test_the_cache_is_what_a_real_pass_leaves(family, settings):
    model = tiny_model(family, "eager", **settings)
    with torch.no_grad():
        cache = model(input_ids=tokens(1, 19), use_cache=True).past_key_values
    held = [each for part in (cache, *cache.layers) for each in tree_leaves(vars(part)) if torch.is_tensor(each)]
    # Between steps a window lacks the token that the next step adds.
    incoming = sum(2 * layer.keys[:, :, 0].nbytes for layer in cache.layers if getattr(layer, "is_sliding", False))
    size = sg.size(model.config.to_dict(), dtype="float32", context=19)
    assert size.cache_bytes_per_sequence == sum(each.nbytes for each in held if each.ndim) + incoming


def test_a_head_that_the_file_unties_is_counted():
    stated = transformers.T5Config(vocab_size=100, d_model=16, num_layers=1).to_dict()
    tied, untied = (sg.size(stated | {"tie_word_embeddings": each}).total_parameters for each in (True, False))
    assert untied - tied == 100 * 16


def test_a_matrix_as_large_as_the_embedding_saves_its_activations():
    stated = tiny_dense("qwen3").config.to_dict()
    same = stated | {"vocab_size": stated["intermediate_size"]}
    first, second = (sg.size(each).training_memory.activation_bytes_per_sequence for each in (stated, same))
    assert first == second


def test_a_cache_that_pools_tokens_is_said_to_be_unknown():
    size = sg.size(tiny_config("deepseek_v4").to_dict())
    assert size.cache_bytes_per_sequence is size.flops_per_token.attention is size.serving.max_batch is None
    assert any("cache" in note for note in size.notes)


def test_flops_are_those_that_torch_counts():
    model, length = tiny_model("deepseek_v3", "eager"), 16
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(input_ids=tokens(1, length))
    flops = sg.size(model.config.to_dict(), context=length).flops_per_token
    # Eager attention multiplies the masked half too. Ours count the norms, which torch does not.
    assert flops.weights + flops.attention == pytest.approx(counter.get_total_flops() / length, rel=0.02)


@pytest.mark.parametrize("preset", [*PRESETS, None])
def test_our_folders_are_counted_as_they_are_stored(preset, tmp_path):
    model = samples.our_model(preset, **{"moe": {"d_expert": 40}, "dense_layers": (0,)} if preset else {})
    model.save(tmp_path / "float32")
    sg.quantize(tmp_path / "float32", tmp_path / "int4", "int4")
    for precision in ("float32", "int4"):
        size = sg.size(tmp_path / precision)
        assert size.precision == precision
        assert size.total_parameters == sum(weight.numel() for weight in model.parameters())
        assert size.active_parameters == model.config.active_parameters
        assert size.weight_bytes[precision] == stored_bytes(tmp_path / precision)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_the_bytes_of_a_checkpoint_are_those_that_quantize_writes(kind, tmp_path):
    model = samples.their_model("qwen2_moe", shared_expert_intermediate_size=50).bfloat16()
    model.save_pretrained(tmp_path / "theirs")
    size = sg.size(tmp_path / "theirs" / "config.json")
    assert (size.precision, size.total_parameters) == ("bfloat16", model.num_parameters())
    assert size.weight_bytes[kind] == stored_bytes(sg.quantize(tmp_path / "theirs", tmp_path / kind, kind))


def stored_bytes(folder):
    return sum(each.nbytes for each in load_file(folder / "model.safetensors").values())


def test_the_families_of_our_decoder_need_no_transformers():
    program = f"import sys, sparsegate as sg; sg.size({MIXTRAL}); print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "my_moe"}, "'my_moe' is not known"),
        ({"model_type": "my_moe", "auto_map": {"AutoConfig": "mine.Config"}}, "custom code"),
        ({"architectures": ["MyMixtralForCausalLM"]}, "architecture is 'MyMixtralForCausalLM'"),
        ({"model_type": "llama"}, "it has experts, and LlamaForCausalLM has none"),
        ({"model_type": "vit"}, "cannot be counted"),
        ({"model_type": None}, "no model_type"),
        ({"num_local_experts": None}, "does not state num_local_experts"),
        ({"hidden_size": None}, "does not state hidden_size"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"intermediate_size": 0}, "no width"),
        ({"num_experts_per_tok": 9}, "choose 9 of 8 experts"),
        ({"num_hidden_layers": 10**9}, "the limit is 1,024"),
        ({"num_local_experts": 10**30}, "the limit is"),
        ({"hidden_size": 2**18, "intermediate_size": 2**18, "num_local_experts": 512}, "parameters are past the limit"),
    ],
)
def test_a_config_that_cannot_be_counted_is_refused(changes, reason):
    with pytest.raises(ValueError, match=reason):
        sg.size({name: value for name, value in (MIXTRAL | changes).items() if value is not None})


@pytest.mark.parametrize(
    ("config", "size"),
    [
        (configs.DBRX | {"ffn_config": {"ffn_hidden_size": 10752, "moe_top_k": 4}}, "moe_num_experts"),
        ({"model_type": "llama4"}, "vocab_size"),
        ({"model_type": "gemma3"}, "hidden_size"),
    ],
)
def test_a_size_that_a_nested_config_leaves_out_is_not_guessed(config, size):
    with pytest.raises(ValueError, match=f"does not state {size}"):
        sg.size(config)


def test_a_count_of_tokens_is_not_held_to_the_limit_on_groups():
    model = samples.our_model("switch", {"capacity_group": 1 << 17})
    assert sg.size(model.config).total_parameters == model.config.total_parameters


def test_what_is_no_config_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"holds no config\.json"):
        sg.size(tmp_path)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "some/base"}))
    with pytest.raises(ValueError, match="give its base model, some/base"):
        sg.size(tmp_path)


def test_of_a_hub_id_only_the_config_is_fetched(tmp_path, monkeypatch):
    asked = []
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL), encoding="utf-8-sig")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **how: asked.append(how) or tmp_path)
    assert sg.size("some/mixtral").total_parameters == 46_702_792_704
    assert [how["allow_patterns"] for how in asked] == [["config.json", "adapter_config.json"]]
