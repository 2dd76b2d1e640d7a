import json

import pytest
import torch
from torch.testing import assert_close

import sparsegate as sg
from sparsegate.layers import PRESETS, MoEConfig
from sparsegate.models import IGNORE, Engine
from tests.models.builders import assert_as_a_full_pass, finish, start


def in_transformers_names(config, tensors):
    """Rename our weights, or their gradients, to those of Mixtral or Llama."""
    renamed = {
        "model.embed_tokens.weight": tensors["embedding"],
        "model.norm.weight": tensors["norm.weight"],
        "lm_head.weight": tensors["head"],
    }
    for layer in range(config.num_layers):
        ours = {name.removeprefix(f"blocks.{layer}."): tensor for name, tensor in tensors.items()}
        heads = [24, 12, 12]
        theirs = {
            f"self_attn.{p}_proj.weight": w for p, w in zip("qkv", ours["attention.qkv"].split(heads), strict=True)
        }
        theirs["self_attn.o_proj.weight"] = ours["attention.out"]
        theirs["input_layernorm.weight"] = ours["attention_norm.weight"]
        theirs["post_attention_layernorm.weight"] = ours["feed_forward_norm.weight"]
        if config.moe:
            theirs["mlp.gate.weight"] = ours["feed_forward.router.weight"]
            theirs["mlp.experts.gate_up_proj"] = ours["feed_forward.experts.up"]
            theirs["mlp.experts.down_proj"] = ours["feed_forward.experts.down"]
        else:
            theirs["mlp.gate_proj.weight"], theirs["mlp.up_proj.weight"] = ours["feed_forward.up"][0].chunk(2)
            theirs["mlp.down_proj.weight"] = ours["feed_forward.down"][0]
        renamed |= {f"model.layers.{layer}.{name}": tensor for name, tensor in theirs.items()}
    return renamed


@pytest.mark.parametrize("preset", ["mixtral", None])
def test_logits_loss_and_gradients_equal_those_of_transformers(make_decoder, preset):
    transformers = pytest.importorskip("transformers")
    model = make_decoder(preset)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    config = model.config
    sizes = {
        "vocab_size": config.vocab_size,
        "hidden_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rms_norm_eps": config.norm_eps,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
    }
    if preset:
        described = transformers.MixtralConfig(**sizes, intermediate_size=10, num_local_experts=16)
        described._experts_implementation = "eager"
    else:
        described = transformers.LlamaConfig(**sizes, intermediate_size=20)
    peer = transformers.AutoModelForCausalLM.from_config(described).eval()
    peer.load_state_dict(in_transformers_names(config, model.state_dict()))

    ids = torch.randint(config.vocab_size, (3, 17))
    expected = peer(ids, labels=ids)
    loss = model.loss(ids[:, :-1], ids[:, 1:])
    assert_close(model(ids), expected.logits, rtol=1e-4, atol=1e-5)
    assert_close(loss, expected.loss)
    (loss + expected.loss).backward()
    gradients = in_transformers_names(config, {name: weight.grad for name, weight in model.named_parameters()})
    assert_close(gradients, {name: weight.grad for name, weight in peer.named_parameters()}, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("preset", [None, *PRESETS])
def test_cached_decoding_equals_the_full_pass(make_decoder, preset):
    model = make_decoder(preset)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)  # some routers start at zero, where all experts tie
    engine = Engine(model, max_batch_tokens=5)
    requests = [start(engine, length) for length in (3, 13)]
    finish(engine)
    for request in requests:
        assert_as_a_full_pass(model, request)


@pytest.mark.compiles
def test_the_decoder_compiles_as_one_graph(make_decoder):
    model, ids = make_decoder(), torch.randint(256, (2, 9))
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(ids), model(ids))


def test_padding_does_not_change_the_loss(make_decoder):
    model, ids = make_decoder(), torch.randint(256, (1, 12))
    mask = (torch.arange(11) < 6)[None]
    padded = model.loss(ids[:, :-1], ids[:, 1:].where(mask, IGNORE), mask)
    assert_close(padded, model.loss(ids[:, :6], ids[:, 1:7]))


@pytest.mark.parametrize("preset", [None, "deepseek-v3", "shazeer", "hash"])
@pytest.mark.parametrize("settings", [{}, {"tie_embeddings": True, "dense_layers": (0,), "head_dim": 10}])
def test_the_config_counts_the_parameters_of_the_built_model(make_decoder, preset, settings):
    model = make_decoder(preset, **settings)
    assert model.config.total_parameters == sum(weight.numel() for weight in model.parameters())


def test_the_counts_of_mixtral_8x7b_are_the_known_ones(make_decoder):
    moe = MoEConfig.preset("mixtral", d_model=4096, d_expert=14336)
    with torch.device("meta"):
        model = make_decoder(vocab_size=32000, d_model=4096, num_layers=32, num_heads=32, num_kv_heads=8, moe=moe)
    assert (model.config.total_parameters, model.config.active_parameters) == (46_702_792_704, 12_879_925_248)


def test_routing_across_the_batch_is_refused(make_decoder):
    with pytest.raises(ValueError, match="causal=false"):
        make_decoder(moe=MoEConfig.preset("expert-choice", d_model=24, d_expert=8, causal=False))


@pytest.mark.parametrize("settings", [{}, {"tie_embeddings": True, "dense_layers": (1,)}])
def test_a_saved_model_loads_with_the_same_logits(make_decoder, tmp_path, settings):
    model, ids = make_decoder("deepseek-v3", **settings), torch.randint(256, (2, 9))
    model.blocks[0].feed_forward.router.bias.normal_()
    model.save(tmp_path / "model")
    loaded = sg.load(tmp_path / "model")
    assert torch.equal(loaded(ids), model(ids))
    assert loaded.tokenizer.encode("the cat") == model.tokenizer.encode("the cat")
    assert json.loads((tmp_path / "model/config.json").read_text())["format_version"] == 2
    assert len({file.stat().st_mode for file in (tmp_path / "model").iterdir()}) == 1


def test_loading_in_bfloat16_keeps_routing_biases_exact(make_decoder, tmp_path):
    model = make_decoder("deepseek-v3")
    bias = model.blocks[0].feed_forward.router.bias.normal_()
    model.save(tmp_path)
    loaded = sg.load(tmp_path, "bfloat16")
    assert (loaded.embedding.dtype, loaded(torch.tensor([[1, 2]])).dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(loaded.blocks[0].feed_forward.router.bias, bias)


def test_saving_never_overwrites_a_folder(make_decoder, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(FileExistsError, match="already holds"):
        make_decoder().save(tmp_path)
    assert (tmp_path / "config.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-100], "model.safetensors is cut short"),
        ("config.json", lambda data: data[:50], "config.json is cut short"),
        ("tokenizer.json", lambda data: data[:50], "tokenizer.json is damaged"),
        ("config.json", lambda data: data.replace(b'"format_version": 2', b'"format_version": 3, "new": 0'), "upgrade"),
        ("config.json", lambda data: data.replace(b'"head_dim": 6', b'"head_dim": 8'), "does not fit"),
        ("config.json", lambda data: data.replace(b'"head_dim": 6', b'"head_dim": 9999999'), "head_dim=9999999"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(make_decoder, tmp_path, file, damage, message):
    make_decoder().save(tmp_path)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(ValueError, match=message):
        sg.load(tmp_path)
