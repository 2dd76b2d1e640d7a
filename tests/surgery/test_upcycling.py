import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import sparsegate as sg
from sparsegate.models.tensors import WeightsFile
from tests.checkpoints.samples import IDS, distance, edit_config, our_model, randomized, their_model, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")

SIZES = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "eos_token_id": 0}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "pad_token_id": None}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 3}
FULL_THEN_SLIDING = ["full_attention", "sliding_attention"]
SCALES = {"embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 2.5}


def dense(folder, family="llama", dtype=torch.float32, **options):
    config = AutoConfig.for_model(family, **SIZES | HEADS | options)
    model = randomized(AutoModelForCausalLM.from_config(config, dtype=dtype))
    model.save_pretrained(folder)
    return model


def strictly(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize(
    ("family", "options", "plan", "model_type"),
    [
        ("llama", {"tie_word_embeddings": True, "head_dim": 6}, {}, "mixtral"),
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}}, {"every": 2}, "qwen2_moe"),
        ("llama", {"attention_bias": True, "hidden_act": "gelu_new"}, {"granularity": 2}, "granitemoe"),
        ("mistral", {"sliding_window": 3}, {"experts": 3, "top_k": 3}, "mixtral"),
        ("mistral", {"sliding_window": 3}, {"every": 2}, "qwen2_moe"),
        ("ministral", {"head_dim": 8, "sliding_window": 3, "layer_types": FULL_THEN_SLIDING}, {}, "qwen2_moe"),
        ("phi3", {"sliding_window": 4}, {"every": 2}, "qwen2_moe"),
        ("qwen2", {**WINDOW, "max_window_layers": 1}, {"granularity": 4, "experts": 8, "top_k": 4}, "qwen2_moe"),
        ("qwen3", {"head_dim": 12, "attention_bias": True}, {"every": 2}, "qwen3_moe"),
        ("qwen3", {"head_dim": 8, **WINDOW, "max_window_layers": 0}, {}, "qwen3_moe"),
        ("granite", SCALES, {}, "granitemoe"),
        ("olmo2", {}, {}, "flex_olmo"),
    ],
    ids=str,
)
def test_the_moe_gives_the_dense_logits_in_transformers_and_here(family, options, plan, model_type, tmp_path):
    wanted = dense(tmp_path / "in", family, **options)(IDS).logits
    result = sg.upcycle(tmp_path / "in", tmp_path / "out", **plan)
    sparse = strictly(tmp_path / "out")
    assert sparse.config.model_type == result.model_type == model_type
    assert sparse.num_parameters() == result.total_parameters
    assert result.sparse_layers == [n for n, layer in enumerate(sparse.model.layers) if "Experts(" in str(layer)]
    assert distance(sparse(IDS).logits, wanted) < 1e-5
    assert distance(sg.load(tmp_path / "out")(IDS), wanted) < 1e-5


def test_options_left_to_the_dense_familys_defaults_keep_them_and_stray_ones_stay_idle(tmp_path):
    wanted = dense(tmp_path / "in", num_key_value_heads=4)(IDS).logits
    left_out = ("rope_parameters", "rms_norm_eps", "num_key_value_heads", "head_dim", "dtype")
    edit_config(tmp_path / "in", without=left_out, sliding_window=2, num_experts=3)
    sg.upcycle(tmp_path / "in", tmp_path / "out")
    assert distance(strictly(tmp_path / "out")(IDS).logits, wanted) < 1e-5


@settings(max_examples=12)
@given(st.sampled_from([1, 2, 4]), st.integers(2, 5), st.integers(2, 5), st.integers(1, 3), st.booleans())
def test_our_dense_model_keeps_its_logits_in_any_shape(tmp_path_factory, slices, copies, chosen, every, native):
    folder, ours, chosen = tmp_path_factory.mktemp("shape"), our_model(None, num_layers=3), min(chosen, copies)
    ours.save(folder / "in")
    shape = {"experts": copies * slices, "top_k": chosen * slices, "granularity": slices, "every": every}
    result = sg.upcycle(folder / "in", folder / "out", **shape, native=native)
    sparse = sg.load(folder / "out")
    assert distance(sparse(IDS), ours(IDS)) < 1e-5
    assert list(sparse.config.sparse_layers) == [layer for layer in range(3) if (layer + 1) % every == 0]
    if native:
        assert (result.model_type, result.active_parameters) == (None, sparse.config.active_parameters)
    else:
        assert distance(strictly(folder / "out")(IDS).logits, ours(IDS)) < 1e-5


@pytest.mark.parametrize("plan", [{}, {"granularity": 2, "top_k": 2, "every": 2}], ids=str)
def test_the_task_loss_alone_parts_the_experts_and_then_reaches_the_router(plan, tmp_path):
    dense(tmp_path / "in")
    sg.upcycle(tmp_path / "in", tmp_path / "out", experts=4, **plan)
    model = strictly(tmp_path / "out").train()
    block, optimizer = model.model.layers[1].mlp, torch.optim.SGD(model.parameters(), lr=0.5)
    assert torch.equal(block.experts.down_proj[0], block.experts.down_proj[2])
    for _ in range(2):
        optimizer.zero_grad()
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
    assert distance(block.experts.down_proj[0], block.experts.down_proj[2]) > 1e-3
    assert block.gate.weight.grad.norm() > 1e-5


def test_the_experts_gradients_sum_to_that_of_the_dense_block(tmp_path):
    original = dense(tmp_path / "in")
    sg.upcycle(tmp_path / "in", tmp_path / "out")
    sparse = strictly(tmp_path / "out")
    for model in (original, sparse):
        model(IDS, labels=IDS).loss.backward()
    summed = sparse.model.layers[0].mlp.experts.down_proj.grad.sum(0)
    assert distance(summed, original.model.layers[0].mlp.down_proj.weight.grad) < 1e-5


def test_fine_experts_of_a_16_bit_model_are_routed_in_float32(tmp_path):
    ids = torch.randint(260, (8, 64))  # enough for ties in bfloat16
    dense(tmp_path / "in", dtype=torch.bfloat16)
    wanted = AutoModelForCausalLM.from_pretrained(tmp_path / "in", dtype=torch.float32)(ids).logits
    sg.upcycle(tmp_path / "in", tmp_path / "out", granularity=4)
    assert {each.dtype for each in load_file(tmp_path / "out/model.safetensors").values()} == {torch.bfloat16}
    assert distance(strictly(tmp_path / "out")(ids).logits, wanted) < 1e-5


def test_the_tokenizer_chat_templates_and_generation_config_are_kept(tmp_path):
    dense(tmp_path / "in")
    tokenizer().save(tmp_path / "in")
    original = AutoTokenizer.from_pretrained(tmp_path / "in", model_max_length=77)
    original.chat_template = {"default": "<{{ messages[0].content }}>", "tools": "[]"}
    original.save_pretrained(tmp_path / "in")
    GenerationConfig(do_sample=True, temperature=0.3, eos_token_id=[0, 5]).save_pretrained(tmp_path / "in")
    (tmp_path / "in/optimizer.pt").write_text("not the new model's")
    sg.upcycle(tmp_path / "in", tmp_path / "out")
    kept = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (kept.chat_template, kept.model_max_length) == (original.chat_template, 77)
    assert kept("the cat é").input_ids == original("the cat é").input_ids
    assert strictly(tmp_path / "out").generation_config.temperature == 0.3
    here = sg.load(tmp_path / "out").tokenizer
    assert (here.render_chat([{"role": "user", "content": "hi"}]), here.end_ids) == ("<hi>", (0, 5))
    assert not (tmp_path / "out/optimizer.pt").exists()


def test_a_seed_fixes_the_routers_and_each_layer_has_its_own(tmp_path):
    our_model(None).save(tmp_path / "in")
    routers = []
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        sg.upcycle(tmp_path / "in", tmp_path / name, seed=seed)
        routers.append(torch.stack([block.feed_forward.router.weight for block in sg.load(tmp_path / name).blocks]))
    assert torch.equal(routers[0], routers[1])
    assert not torch.equal(routers[0], routers[2])
    assert not torch.equal(*routers[0])
    assert routers[0].std().item() == pytest.approx(0.02, rel=0.1)


def test_each_matrix_is_read_once_and_no_stack_of_experts_is_ever_made(tmp_path, monkeypatch):
    dense(tmp_path / "in", "granite")  # its MoE family stores the experts stacked
    reads, read, written = [], WeightsFile.read_into, [0]
    monkeypatch.setattr(WeightsFile, "read_into", lambda *args: reads.append(args[2]) or read(*args))
    sg.upcycle(tmp_path / "in", tmp_path / "out", experts=64, on_progress=lambda done, _: written.append(done))
    assert len(reads) == len(set(reads))
    assert torch.tensor(written).diff().max() == 260 * 32 * 4  # the embedding


def test_an_interruption_leaves_no_folder(tmp_path):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    our_model(None).save(tmp_path / "in")
    with pytest.raises(KeyboardInterrupt):
        sg.upcycle(tmp_path / "in", tmp_path / "out", on_progress=interrupt)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("stated", "plan", "reason"),
    [
        ({}, {"top_k": 1}, "top_k=1 cannot keep the logits"),
        ({}, {"top_k": 9}, "top_k=9 exceeds experts=8"),
        ({}, {"experts": 10**9}, "from 2 to 1024"),
        ({}, {"granularity": 3}, "granularity=3"),
        ({}, {"granularity": 32}, "does not divide the feed-forward width, 48"),
        ({}, {"granularity": 2, "top_k": 3}, "top_k=3 is not whole copies"),
        ({}, {"every": 3}, "every=3"),
        ({"mlp_bias": True}, {}, "mixtral lacks mlp_bias=True"),
        ({"is_causal": False}, {}, "is_causal=False"),
        ({"hidden_size": "wide"}, {}, "cannot build .*hidden_size"),
        ({"quantization_config": {"quant_method": "gptq"}}, {}, "quantised by another tool"),
        ({"model_type": "granite"}, {"every": 2}, "lacks dense layers"),
        ({"model_type": "qwen3", **WINDOW, "max_window_layers": 1}, {}, "sliding windows"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.5}, {}, "partial"),
        ({"model_type": "gpt2"}, {}, "no exact match"),
        ({"model_type": "mixtral"}, {}, "has experts already"),
    ],
    ids=str,
)
def test_what_cannot_be_exact_is_refused_from_the_config_alone(stated, plan, reason, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **SIZES, **HEADS, **stated}))
    with pytest.raises(ValueError, match=reason):
        sg.upcycle(tmp_path, tmp_path / "out", **plan)
    assert not (tmp_path / "out").exists()


def test_weights_that_do_not_fit_the_config_are_refused(tmp_path):
    dense(tmp_path / "in")
    edit_config(tmp_path / "in", intermediate_size=24)
    with pytest.raises(ValueError, match=r"implies \[24, 32\]"):
        sg.upcycle(tmp_path / "in", tmp_path / "out")
    dense(tmp_path / "in")
    weights = load_file(tmp_path / "in/model.safetensors")
    save_file(
        {name: each for name, each in weights.items() if "lm_head" not in name}, tmp_path / "in/model.safetensors"
    )
    with pytest.raises(ValueError, match="lacks lm_head"):
        sg.upcycle(tmp_path / "in", tmp_path / "out")


def test_our_sparse_and_quantised_models_and_an_occupied_folder_are_refused(tmp_path):
    our_model().save(tmp_path / "sparse")
    their_model("llama").save_pretrained(tmp_path / "dense")
    sg.quantize(tmp_path / "dense", tmp_path / "small")
    for name, reason in (("sparse", "has experts already"), ("small", "is quantised")):
        with pytest.raises(ValueError, match=reason):
            sg.upcycle(tmp_path / name, tmp_path / "out")
    with pytest.raises(FileExistsError):
        sg.upcycle(tmp_path / "dense", tmp_path / "dense")


def test_the_keys_that_transformers_4_reads_are_kept(tmp_path):
    their_model("llama").save_pretrained(tmp_path / "dense")
    edit_config(tmp_path / "dense", ["rope_parameters"], rope_theta=70.0)
    sg.upcycle(tmp_path / "dense", tmp_path / "out")
    stated = json.loads((tmp_path / "out/config.json").read_text())
    assert (stated["rope_theta"], stated["num_local_experts"]) == (70, 8)
