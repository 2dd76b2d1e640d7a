"""Qwen3-Next and Qwen3.5, under the classes that they are published as, against transformers in fp32."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import sparsegate as sg
from sparsegate.checkpoints.families import UnsupportedError, family_of
from sparsegate.layers import MoEConfig
from sparsegate.models import AttentionConfig, Decoder, DecoderConfig, DeltaNetConfig, Engine
from sparsegate.training import train
from sparsegate.training.checkpoint import began_in_transformers
from tests.checkpoints.samples import IDS, distance, multimodal, their_model, tokenizer
from tests.checkpoints.test_reading import edit_weights
from tests.models.builders import assert_as_a_full_pass, finish, start

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TEXT = "the cat sat on the mat. " * 60
TUNING = {"batch_size": 2, "steps": 1, "learning_rate": 0.01, "valid_tokens": 32, "context": 16, "precision": "float32"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each has a head for multi-token prediction, as the published ones do."""
    root = tmp_path_factory.mktemp("hybrids")
    torch.manual_seed(0)
    for family in ("qwen3_next", "qwen3_5", "qwen3_5_moe"):
        model = their_model(family) if family == "qwen3_next" else multimodal(family)
        model.config.get_text_config().update({"max_position_embeddings": 512, "dtype": torch.float32})
        model.save_pretrained(root / family, save_original_format=family == "qwen3_next")
        edit_weights(root / family, lambda weights: weights.update({"mtp.fc.weight": torch.randn(3, 3)}))
        tokenizer().save(root / family)
    return root


@pytest.fixture(params=["qwen3_next", "qwen3_5", "qwen3_5_moe"])
def base(request, folders):
    return folders / request.param


@pytest.fixture
def moe(folders):
    return folders / "qwen3_5_moe"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def reference(folder):
    auto = AutoModelForImageTextToText if "text_config" in config(folder) else AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, experts_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"]
    return lambda ids: model(ids).logits


def config(folder):
    return json.loads((folder / "config.json").read_text())


def test_batches_that_mix_prefill_and_decoding_past_every_page_are_captured_whole(base):
    engine, theirs = Engine(model := sg.load(base), max_batch_tokens=50), reference(base)
    requests = [start(engine, length, 12) for length in (1, 2, 60, 64, 125)]
    engine.step(), engine.step()
    requests.append(start(engine, 65))
    finish(engine)
    assert engine.runner.graph_break is None
    for request in requests:
        assert_as_a_full_pass(theirs, request)
    ids = torch.randint(260, (2, 200))
    assert distance(model(ids), wanted := theirs(ids)) < 1e-5
    with torch.no_grad():
        assert distance(model(ids), wanted) < 1e-5


def test_later_prompts_start_from_snapshots(moe):
    engine, theirs = Engine(model := sg.load(moe)), reference(moe)
    first = start(engine, 150)
    finish(engine)
    prompts = {
        0: first.prompt,
        3: [*first.prompt, 7, 8, 9],
        2: first.prompt + first.ids + [7],
        13: [*first.prompt[:140], 99],
    }
    for read, prompt in prompts.items():
        request = start(engine, prompt)
        finish(engine)
        assert request.speed.prefill_tokens == read
        assert_as_a_full_pass(theirs, request)
    assert {spec.recurrent for spec in model.state_specs()} == {False, True}


def test_a_side_request_does_not_evict_a_conversation_whose_snapshots_are_large(tmp_path, monkeypatch):
    monkeypatch.setattr("sparsegate.models.engine.cache._USUAL_PREFIXES", 0)
    their_model("qwen3_5_text", layer_types=["linear_attention"] * 2, max_position_embeddings=99).save_pretrained(
        tmp_path
    )
    engine = Engine(model := sg.load(tmp_path))
    for prompt in [1] * 70, [2] * 70, [1] * 72:
        request = start(engine, prompt)
        finish(engine)
    assert request.speed.prefill_tokens == 2
    assert_as_a_full_pass(model, request)


def test_the_torch_forms_decode_as_on_another_device(moe):
    engine, theirs = Engine(model := sg.load(moe, "float64"), max_batch_tokens=50), reference(moe)
    requests = [start(engine, length) for length in (2, 60, 125)]
    finish(engine)
    assert model.state_specs()[0].dtype == torch.float64
    for request in requests:
        assert_as_a_full_pass(theirs, request)


def test_an_export_has_its_bases_config_and_every_tensor(base, tmp_path):
    out = sg.export(base, tmp_path)
    got, wanted = (load_file(each / "model.safetensors") for each in (out, base))
    torch.testing.assert_close(got, wanted, rtol=0, atol=2e-7)
    assert config(out).items() >= config(base).items()


@pytest.mark.parametrize(("sparse_layers", "family"), [(0, "qwen3_5_text"), (1, "qwen3_next"), (2, "qwen3_5_moe_text")])
@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
def test_a_new_hybrid_is_exported_as_the_first_family_that_holds_it(sparse_layers, family, tmp_path):
    delta_net = DeltaNetConfig(num_heads=4, num_key_heads=2, key_dim=8, value_dim=4, conv_taps=2)
    attention = AttentionConfig(num_heads=2, num_kv_heads=1, head_dim=8, qk_norm="head", output_gate=True)
    blocks = [MoEConfig(d_model=16, d_expert=8, num_experts=4, top_k=2)] * sparse_layers + [{"d_ff": 8}] * 2
    layers = [
        {"mixer": mixer, "feed_forward": block} for mixer, block in zip((attention, delta_net), blocks, strict=False)
    ]
    ours = Decoder(DecoderConfig(vocab_size=260, max_length=32, d_model=16, layers=layers)).eval()
    out = sg.export(ours, tmp_path / "out")
    assert config(out)["model_type"] == family
    assert distance(reference(out)(IDS), ours(IDS)) < 1e-5
    with pytest.raises(ValueError, match="lacks residual_scale"):
        sg.export(Decoder(ours.config.model_copy(update={"residual_scale": 0.5})), tmp_path / "refused")


def test_norms_in_bfloat16_lose_nothing_to_their_offset(folders, tmp_path):
    sg.export(folders / "qwen3_5", tmp_path / "in", "bfloat16")
    edit_weights(tmp_path / "in", lambda weights: weights["model.language_model.norm.weight"].uniform_(0.001, 0.002))
    got, wanted = (
        load_file(each / "model.safetensors")
        for each in (sg.export(tmp_path / "in", tmp_path / "out"), tmp_path / "in")
    )
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_a_quantised_folder_keeps_its_decays_in_floats_and_exports_its_text_model(moe, tmp_path, caplog):
    model = sg.load(sg.quantize(moe, tmp_path / "int8"))
    mixer = model.blocks[0].delta_net
    assert {name for name, each in mixer.named_parameters() if sg.functional.is_quantized(each)} == {"qkv", "out"}
    assert distance(model(IDS), reference(moe)(IDS)) < 0.1
    assert sg.size(moe).weight_bytes["int8"] == sum(each.nbytes for each in model.state_dict().values())
    model.generate(IDS, 2)
    assert Engine.of(model).runner.graph_break is None
    theirs = AutoModelForCausalLM.from_pretrained(sg.export(tmp_path / "int8", tmp_path / "out"))
    assert distance(theirs(IDS).logits, model(IDS)) < 0.1
    assert "vision tower" in caplog.text


def test_size_counts_a_state_that_does_not_grow(moe):
    short, long = (sg.size(moe, dtype="float32", context=each).cache_bytes_per_sequence for each in (1, 101))
    token, state = 2 * 2 * 32, 6 * 8 * 16 + 3 * (2 * 2 * 8 + 6 * 16)
    assert (short, long) == (4 * (state + token), 4 * (state + 101 * token))


def test_a_text_model_that_transformers_took_out_of_a_multimodal_one_is_read(moe, tmp_path):
    AutoModelForCausalLM.from_pretrained(moe).save_pretrained(tmp_path)
    assert isinstance(model := sg.load(tmp_path), Decoder)
    assert distance(model(IDS), reference(moe)(IDS)) < 1e-5


@pytest.mark.parametrize("changes", [{"quantization_config": {"quant_method": "fp8"}}, {"text_config": None}], ids=str)
def test_the_outer_config_can_send_a_model_to_transformers(moe, changes):
    with pytest.raises(UnsupportedError, match=next(iter(changes))):
        family_of(config(moe)).read_config(config(moe) | changes)


def test_a_full_fine_tune_keeps_the_vision_tower(moe, text, tmp_path):
    train(text, run := tmp_path / "run", TUNING | {"from_model": moe})
    got, before = (load_file(each / "model.safetensors") for each in (run, moe))
    assert not began_in_transformers(run)
    assert got.keys() == before.keys()
    kept = {name for name in got if torch.equal(got[name], before[name])}
    assert kept == {name for name in before if name.startswith(("mtp.", "model.visual."))}
    assert distance(sg.load(run)(IDS), reference(run)(IDS)) < 1e-5


def test_a_new_adapter_loads_on_the_class_that_its_base_names(moe, text, tmp_path):
    train(text, run := tmp_path / "run", TUNING | {"from_model": moe, "lora": 2})
    theirs = AutoPeftModelForCausalLM.from_pretrained(run)(IDS).logits
    assert not began_in_transformers(run)
    assert isinstance(model := sg.load(run), Decoder)
    assert distance(model(IDS), theirs) < 1e-5 < 0.01 < distance(sg.load(moe)(IDS), theirs)


@pytest.mark.parametrize("auto", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_an_adapter_of_either_class_is_added_in(moe, auto, tmp_path):
    options = LoraConfig(r=2, target_modules=["q_proj", "in_proj_z", "in_proj_a"], init_lora_weights=False)
    theirs = get_peft_model(auto.from_pretrained(moe), options)
    theirs.save_pretrained(tmp_path)
    assert isinstance(model := sg.load(tmp_path), Decoder)
    assert distance(model(IDS), theirs(IDS).logits) < 1e-5


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_pruned_model_is_the_same_here_and_in_transformers(moe, text, is_ours, tmp_path):
    if is_ours:
        sg.load(moe).save(moe := tmp_path / "ours")
    sg.prune(moe, out := tmp_path / "out", text, keep=3, tokens=200)
    assert config(out)["text_config"]["num_experts"] == 3
    assert distance(sg.load(out)(IDS), AutoModelForCausalLM.from_pretrained(out)(IDS).logits) < 1e-5
