import json
import shutil

import pytest
import torch
from torch.testing import assert_close

import sparsegate as sg
from sparsegate.layers import MoEConfig
from sparsegate.models import Decoder, DecoderConfig, stream_text
from sparsegate.training import Settings, evaluate, train
from sparsegate.training.fine_tuning import choose_trained_parts
from sparsegate.training.metrics import read_records

pytestmark = pytest.mark.usefixtures("no_plots")

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
TUNING = {"batch_size": 4, "steps": 4, "checkpoint_every": 2, "learning_rate": 0.01, "valid_tokens": 64, "context": 32}


@pytest.fixture(scope="module")
def ours(tmp_path_factory, small, tokenizer):
    folder = tmp_path_factory.mktemp("ours")
    config = Settings.of(small | {"preset": "deepseek-v3"}).decoder_config(tokenizer.vocab_size, 16)
    torch.manual_seed(0)
    Decoder(config, tokenizer).save(folder)
    return folder


@pytest.fixture(scope="module")
def theirs(tmp_path_factory, tokenizer):
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("theirs")
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "num_local_experts": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
    config = transformers.MixtralConfig(**sizes, **heads, vocab_size=300, eos_token_id=0, initializer_range=0.2)
    torch.manual_seed(0)
    transformers.MixtralForCausalLM(config).save_pretrained(folder)
    special = {"eos_token": "<|endoftext|>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend, **special).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def foreign(tmp_path_factory, theirs):
    """A model that our decoder does not hold."""
    folder = shutil.copytree(theirs, tmp_path_factory.mktemp("foreign") / "model")
    config = json.loads((folder / "config.json").read_text()) | {"hidden_act": "mish"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(params=["ours", "theirs", "foreign"])
def base(request):
    return request.getfixturevalue(request.param)


def changed(before, after):
    """Name the kinds of weight that differ between two model folders."""
    old, new = sg.load(before).state_dict(), sg.load(after).state_dict()
    kinds = {".router.": "router", ".gate.": "router", ".experts.": "experts"}
    names = [name for name in old if not torch.equal(old[name], new[name])]
    return {next((kind for part, kind in kinds.items() if part in name), "rest") for name in names}


@pytest.mark.parametrize("lora", [None, 2])
def test_fine_tuning_lowers_the_loss_and_resumes_bit_for_bit(base, story, tmp_path, lora):
    def stop(progress):
        if progress.record["step"] == 3:
            raise KeyboardInterrupt

    settings = TUNING | {"from_model": base, "lora": lora, "steps": 8}
    result = train([story], tmp_path / "straight", settings)
    assert result.valid_loss < result.initial_valid_loss
    assert "balance_loss" in read_records(tmp_path / "straight")[0]
    before, after = (evaluate(sg.load(model), story, 16, windows=8).loss for model in (base, tmp_path / "straight"))
    assert after < before

    with pytest.raises(KeyboardInterrupt):
        train([story], tmp_path / "resumed", settings, on_step=stop)
    assert train([], tmp_path / "resumed", resume=True).valid_loss == result.valid_loss
    (weights,) = (tmp_path / "straight").glob("*model.safetensors")
    assert weights.read_bytes() == (tmp_path / "resumed" / weights.name).read_bytes()


@pytest.mark.parametrize("part", ["router", "experts"])
def test_a_frozen_part_stays_while_the_others_move(base, story, tmp_path, part):
    train([story], tmp_path, TUNING | {"from_model": base, "freeze": [part], "steps": 2})
    assert changed(base, tmp_path) == {"router", "experts", "rest"} - {part}


def test_lora_on_our_decoder_is_saved_merged_into_its_experts(ours, tmp_path):
    model, ids = sg.load(ours), torch.randint(256, (2, 9))
    choose_trained_parts(model, Settings.of({"from_model": str(ours), "lora": 3}))
    assert_close(model(ids), sg.load(ours)(ids))
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.2)
    model.save(tmp_path)
    assert changed(ours, tmp_path) == {"experts"}
    assert_close(sg.load(tmp_path)(ids), model(ids), rtol=1e-4, atol=1e-5)


def test_lora_trains_float32_adapters_on_a_bfloat16_base(theirs, story, tmp_path):
    result = train([story], tmp_path, TUNING | {"from_model": theirs, "lora": 2, "precision": "bfloat16"})
    assert result.valid_loss < result.initial_valid_loss
    adapters = pytest.importorskip("safetensors.torch").load_file(tmp_path / "adapter_model.safetensors")
    assert {weight.dtype for weight in adapters.values()} == {torch.float32}


def test_chat_tuning_teaches_the_reply_and_not_the_question(theirs, tmp_path):
    messages = [{"role": "user", "content": "Who sees?"}, {"role": "assistant", "content": "The owl."}]
    (tmp_path / "chats.jsonl").write_text((json.dumps({"messages": messages}) + "\n") * 40)
    settings = {"from_model": theirs, "steps": 25, "learning_rate": 0.03, "batch_size": 2, "checkpoint_every": 25}
    result = train(tmp_path / "chats.jsonl", tmp_path / "run", settings)
    model = sg.load(tmp_path / "run")
    assert "".join(stream_text(model, "Who sees?")) == "The owl."
    assert result.sample.startswith("<user>Who sees?<|endoftext|><assistant>")

    replies = evaluate(model, tmp_path / "chats.jsonl", windows=1)
    (tmp_path / "question.txt").write_text("<user>Who sees?")
    assert replies.tokens == len(model.tokenizer.encode("The owl.")) + 1
    assert replies.loss < 0.5 < 4 < evaluate(model, tmp_path / "question.txt").loss


def test_balancing_can_be_set_for_the_run(base, story, tmp_path):
    train([story], tmp_path, TUNING | {"from_model": base, "steps": 1, "moe": {"z_loss": 0.1, "balance_loss": 0}})
    assert read_records(tmp_path)[0].keys() & {"z_loss", "balance_loss"} == {"z_loss"}


def test_a_context_past_a_pretrained_models_length_is_refused(theirs, story, tmp_path):
    with pytest.raises(ValueError, match="context=65 exceeds the 64"):
        train([story], tmp_path / "run", {"from_model": theirs, "context": 65})
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def wide(tmp_path_factory, tokenizer):
    """A model of ours that is wide enough to quantise, as it is, in 4 bits, and for transformers."""
    folder, moe = tmp_path_factory.mktemp("wide"), MoEConfig(d_model=32, d_expert=32, num_experts=4, top_k=4)
    sizes = {"max_length": 32, "d_model": 32, "num_layers": 1, "num_heads": 2, "d_ff": 32}
    torch.manual_seed(0)
    Decoder(DecoderConfig(**sizes, vocab_size=tokenizer.vocab_size, moe=moe), tokenizer).save(folder / "ours")
    sg.quantize(folder / "ours", folder / "stored", "int4")
    sg.export(folder / "ours", folder / "theirs")
    return folder


@pytest.mark.parametrize(("name", "quantize"), [("ours", "int4"), ("stored", None), ("theirs", "int4")])
def test_lora_trains_on_a_quantised_base(wide, story, tmp_path, name, quantize):
    result = train([story], tmp_path, TUNING | {"from_model": wide / name, "lora": 2, "quantize": quantize})
    assert result.valid_loss < result.initial_valid_loss
    assert (tmp_path / "adapter_config.json").exists() == (name == "theirs")
    before, after = (sg.load(model, quantize="int4") for model in (wide / name, tmp_path))
    assert any(sg.functional.is_quantized(each) and each.format.name == "int4" for each in after.parameters())
    assert evaluate(after, story, 16, windows=8).loss < evaluate(before, story, 16, windows=8).loss


def test_adapters_on_quantised_experts_are_saved_exactly_and_train_on(wide, story, tmp_path):
    model, ids = sg.load(wide / "stored"), torch.randint(256, (2, 9))
    choose_trained_parts(model, Settings.of({"from_model": "stored", "lora": 3}))
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.2)
    model.save(tmp_path / "tuned")
    with torch.no_grad():  # frozen weights and trainable ones otherwise take different kernels
        assert torch.equal(sg.load(tmp_path / "tuned")(ids), model(ids))
    merged = sg.load(sg.export(tmp_path / "tuned", tmp_path / "merged"))(ids)
    assert (merged - model(ids)).norm() < 0.1 * (sg.load(wide / "stored")(ids) - model(ids)).norm()

    settings = TUNING | {"from_model": tmp_path / "tuned", "steps": 1}
    train([story], tmp_path / "more", settings | {"lora": 3})
    assert changed(tmp_path / "tuned", tmp_path / "more") == {"experts"}
    for more, message in [({"lora": 2}, "rank 3, not 2"), ({}, "add --lora"), ({"quantize": "int4"}, "needs --from")]:
        with pytest.raises(ValueError, match=message):
            train([story], tmp_path / "refused", settings | more)
