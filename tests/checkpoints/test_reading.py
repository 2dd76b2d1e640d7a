import json
import shutil
import subprocess
import sys
from dataclasses import fields

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

import sparsegate as sg
from sparsegate import hf
from sparsegate.checkpoints import Checkpoint, Source, UnsupportedError, families
from sparsegate.checkpoints.families.multimodal import Multimodal
from sparsegate.kernels.cpu import isa
from sparsegate.models import Decoder
from tests.checkpoints.samples import FAMILIES, IDS, distance, edit_config, our_model, their_model, tokenizer


@pytest.fixture
def mixtral(tmp_path):
    their_model("mixtral").save_pretrained(tmp_path)
    return tmp_path


def edit_weights(folder, change):
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("saving", [{"max_shard_size": "60KB"}, {"save_original_format": False}], ids=str)
def test_logits_are_those_of_transformers(family, saving, tmp_path):
    theirs = their_model(family)
    theirs.save_pretrained(tmp_path, **saving)
    ours = sg.load(tmp_path)
    assert isinstance(ours, Decoder)
    assert distance(ours(IDS), theirs(IDS).logits) < 1e-5
    assert ours.config.total_parameters == theirs.num_parameters()


@pytest.mark.parametrize("name", FAMILIES)
def test_options_left_out_take_the_defaults_of_transformers(name, tmp_path):
    family = families.FAMILIES[name]
    theirs = their_model(name)
    theirs.config.save_pretrained(tmp_path)
    edit_config(tmp_path, without={*family.defaults, "rope_parameters", "layer_types"})
    bare, filled = json.loads((tmp_path / "config.json").read_text()), type(theirs.config).from_pretrained(tmp_path)
    assert family.read_config(bare) == family.read_config(filled.to_diff_dict())


@pytest.mark.parametrize("name", [name for name, each in families.FAMILIES.items() if not isinstance(each, Multimodal)])
def test_every_option_that_transformers_declares_is_known(name):
    """An unknown field is passed over, which is right only while transformers passes it over too."""
    family = families.FAMILIES[name]
    declared = {field.name for field in fields(CONFIG_MAPPING[name])} - {
        field.name for field in fields(PreTrainedConfig)
    }
    read = {"num_hidden_layers", "max_position_embeddings", "rope_parameters", "layer_types"}
    read |= {"shared_expert_intermediate_size", *family.options.values(), *family.defaults, *family.only}
    for_training = {"initializer_range", "attention_dropout", "pretraining_tp", "router_jitter_noise"}
    for_training |= {"output_router_logits", "router_aux_loss_coef"}
    assert declared - read - for_training == {"use_cache", "bos_token_id", "eos_token_id", "pad_token_id"}


def test_gradients_are_those_of_transformers(tmp_path):
    theirs = their_model("granitemoe")
    theirs.save_pretrained(tmp_path)
    ours = sg.load(tmp_path)
    theirs(IDS, labels=IDS).loss.backward()
    ours.loss(IDS[:, :-1], IDS[:, 1:]).backward()
    assert distance(ours.embedding.grad, theirs.model.embed_tokens.weight.grad) < 1e-4


def test_a_config_as_transformers_4_wrote_it_is_read(mixtral):
    edit_config(mixtral, ["rope_parameters", "dtype"], rope_theta=70.0, rope_scaling=None, torch_dtype="float32")
    assert sg.load(mixtral).config.layers[0].mixer.rotary.theta == 70


@pytest.mark.parametrize(
    ("family", "option"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}}),
        ("llama", {"attention_bias": True}),
        ("llama", {"mlp_bias": True}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"sliding_window": 3}),
        ("mixtral", {"hidden_act": "relu"}),
        ("olmoe", {"clip_qkv": 0.1}),
        ("mixtral", {"sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen3_moe", {"hidden_act": "gelu"}),
        ("granitemoe", {"is_causal": False}),
        ("qwen3_5_text", {"attention_bias": True}),
        ("qwen3_5_moe_text", {"hidden_act": "gelu"}),
    ],
    ids=str,
)
def test_an_option_that_the_decoder_lacks_sends_the_model_to_transformers(family, option, tmp_path, caplog):
    theirs = their_model(family, **option)
    theirs.save_pretrained(tmp_path)
    with caplog.at_level("INFO", "sparsegate"):
        ours = sg.load(tmp_path)
    assert isinstance(ours, hf.CausalLM)
    assert "runs in transformers, because" in caplog.text
    assert distance(ours(IDS), theirs(IDS).logits) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_fields_that_change_no_logit_keep_a_model_on_our_decoder(family, tmp_path):
    their_model(family).save_pretrained(tmp_path)
    unread = {"use_qk_norm": True, "unsloth_fixed": True, "rope_interleaved": True, "auto_map": {"AutoModel": "a.B"}}
    edit_config(tmp_path, attention_dropout=0.1, router_jitter_noise=0.1, quantization_config=None, **unread)
    ours = sg.load(tmp_path)
    assert isinstance(ours, Decoder)
    assert distance(ours(IDS), AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits) < 1e-5


def test_a_weight_with_no_place_is_not_ignored(mixtral):
    edit_weights(mixtral, lambda weights: weights.update({"model.layers.0.self_attn.sinks": torch.ones(4)}))
    with pytest.raises(UnsupportedError, match="sinks"):
        Checkpoint(Source(str(mixtral))).weights()


@pytest.mark.parametrize("scale", [1, 2])
def test_a_tied_model_that_also_stores_its_head_follows_transformers(scale, tmp_path):
    their_model("llama").save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda each: each.update({"lm_head.weight": scale * each["model.embed_tokens.weight"]}))
    ours = sg.load(tmp_path)
    assert ours.config.tie_embeddings == (scale == 1)
    assert distance(ours(IDS), AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits) < 1e-5


def test_a_bfloat16_checkpoint_keeps_its_matrices_and_computes_in_float32(tmp_path, monkeypatch):
    their_model("qwen2_moe").bfloat16().save_pretrained(tmp_path)
    model = sg.load(tmp_path)
    narrow = {name.rpartition(".")[2] for name, each in model.named_parameters() if each.dtype == torch.bfloat16}
    assert narrow == {"embedding", "head", "qkv", "out", "up", "down"}
    expected = sg.load(tmp_path, "float32")(IDS)
    assert model(IDS).dtype == torch.float32
    assert distance(model(IDS), expected) < 2**-7  # a bf16 instruction rounds its input
    monkeypatch.setattr(isa, "for_matmul", lambda dtype: isa.widest())
    assert distance(model(IDS), expected) < 1e-4


def test_changing_a_loaded_model_leaves_its_files(mixtral):
    before = (mixtral / "model.safetensors").read_bytes()
    sg.load(mixtral).embedding.detach().zero_()
    assert (mixtral / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("in_transformers", [False, True])
@pytest.mark.parametrize("ours", [False, True])
def test_copying_over_a_loaded_models_file_leaves_the_model(ours, in_transformers, tmp_path):
    for name in ("live", "other"):
        our_model().save(tmp_path / name) if ours else their_model("granitemoe").save_pretrained(tmp_path / name)
    model = sg.load(tmp_path / "live", prefer_transformers=in_transformers)
    before = model(IDS)
    shutil.copyfile(tmp_path / "other/model.safetensors", tmp_path / "live/model.safetensors")
    assert torch.equal(model(IDS), before)
    (tmp_path / "live/model.safetensors").write_bytes(b"")
    assert torch.equal(model(IDS), before)


def test_loading_imports_neither_transformers_nor_the_compiler(mixtral):
    code = "import sys, sparsegate as sg; sg.load(sys.argv[1]); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code, mixtral], text=True).split()
    assert {"transformers", "torch._dynamo", "triton", "safetensors"}.intersection(imported) == {"safetensors"}


def test_damage_is_named(mixtral):
    edit_config(mixtral, intermediate_size=95)
    with pytest.raises(ValueError, match=r"w1.weight of .* has shape \[96, 64\], but its config.json implies \[95"):
        sg.load(mixtral)
    edit_config(mixtral, intermediate_size=96)
    edit_weights(mixtral, lambda weights: weights.pop("model.layers.1.block_sparse_moe.experts.3.w3.weight"))
    with pytest.raises(ValueError, match=r"lacks model.layers.1.block_sparse_moe.experts.3.w3"):
        sg.load(mixtral)
    file = mixtral / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match="cut short"):
        sg.load(mixtral)
    file.unlink()
    for shard, message in [("part.safetensors", "part.safetensors is missing"), ("../x", "files beside it")]:
        (mixtral / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            sg.load(mixtral)


@pytest.mark.parametrize(
    ("gibibytes", "way_out"), [(60, "--quantize int8"), (30, "--quantize int4"), (8, "a smaller model")]
)
def test_a_model_past_the_memory_is_refused_before_its_download(gibibytes, way_out, tmp_path, monkeypatch):
    type(their_model("mixtral").config)().save_pretrained(tmp_path)  # Mixtral-8x7B
    monkeypatch.setattr("sparsegate.checkpoints.precision.free_memory", lambda device: gibibytes << 30)
    monkeypatch.setattr(Source, "fetch", lambda *_: pytest.fail("began to download"))
    with pytest.raises(MemoryError, match=rf"needs 86\.99 GiB, and cpu has {gibibytes}\.00 GiB free; .*{way_out}"):
        sg.load(tmp_path)


def test_a_model_past_the_memory_is_refused_on_the_transformers_path(mixtral, monkeypatch):
    monkeypatch.setattr("sparsegate.hf.checkpoints.free_memory", lambda device: 1000)
    with pytest.raises(MemoryError, match="to load in transformers"):
        sg.load(mixtral, prefer_transformers=True)


def test_a_tokenizer_class_that_we_cannot_build_is_left_to_transformers(tmp_path):
    their_model("llama", vocab_size=300).save_pretrained(tmp_path)
    tokenizer().save(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GemmaTokenizer", "unk_token": "t"}')
    wanted = AutoTokenizer.from_pretrained(tmp_path).encode("the cat", add_special_tokens=False)
    assert sg.load(tmp_path).tokenizer.encode("the cat") == wanted != tokenizer().encode("the cat")
