import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from sparsegate import hf
from sparsegate.models.tokenizer import Tokenizer
from sparsegate.models.tokenizer_files import END_OF_TEXT
from tests.hf.families import TOP_K, assert_near, gradients, padding, tiny_dense, tiny_model, tiny_multimodal, tokens

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role.') }}{% endif %}"
    "<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
MODELS = {
    "scaled": lambda: tiny_model("granitemoe", "eager", logits_scaling=6.0),
    "soft-capped": lambda: tiny_model("gemma4_text", "eager", final_logit_softcapping=0.1),
    "hybrid": lambda: tiny_model("jamba", "eager"),
    "outside the interface": lambda: tiny_dense("jetmoe", kv_channels=8),
    "dense": tiny_dense,
    "recurrent": lambda: tiny_dense("mamba"),
    "without a cache": lambda: tiny_dense("openai-gpt", n_embd=16, n_layer=1, n_head=2),
}


@pytest.fixture
def checkpoint(tmp_path):
    folder = tmp_path / "base"
    model = tiny_model("granitemoe", vocab_size=260)
    model.generation_config.eos_token_id = [5, 0]
    model.save_pretrained(folder)
    backend = Tokenizer.train(["hello"], 257).backend
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_TEXT, chat_template=TEMPLATE).save_pretrained(
        folder
    )
    return folder


def fine_tune(model, **how):
    model.prepare(**how)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=1.0)
    balancer = model.balancer(optimizer)
    loss = model.loss(tokens(), tokens(seed=1), padding().bool())
    (balancer.attach(loss) if balancer else loss).backward()
    optimizer.step()
    return model.eval()


@pytest.mark.parametrize("name", MODELS)
def test_logits_loss_and_generation_are_those_of_transformers(name):
    theirs, ours = MODELS[name](), hf.CausalLM(MODELS[name]())
    logits = theirs(tokens()).logits
    assert_near(ours(tokens()), logits)

    targets = tokens(seed=1).where(padding() == 1, -100)
    losses = ours.loss(tokens(), targets, padding().bool()), torch.nn.functional.cross_entropy(logits.mT, targets)
    sum(losses).backward()
    assert_near(*losses)
    assert_near(gradients(ours.model), gradients(theirs), 1e-3)
    assert torch.equal(ours.generate(tokens(), 4), theirs.generate(tokens(), max_new_tokens=4))


def test_the_tokenizer_has_the_chat_template_and_every_stop_token(checkpoint):
    tokenizer = hf.load(checkpoint).tokenizer
    prompt = tokenizer.render_chat([{"role": "user", "content": "hé"}], add_generation_prompt=True)
    assert tokenizer.decode(tokenizer.encode(prompt)) == f"<user>hé{END_OF_TEXT}<assistant>"
    assert tokenizer.end_ids == (0, 5)
    with pytest.raises(ValueError, match="refuses this conversation: No system role"):
        tokenizer.render_chat([{"role": "system", "content": ""}])
    (checkpoint / "tokenizer_config.json").unlink()
    assert hf.load(checkpoint).tokenizer.end_ids == (0, 5)
    (checkpoint / "tokenizer.json").unlink()
    assert hf.load(checkpoint).tokenizer is None


def test_a_fully_tuned_model_loads_in_transformers(checkpoint, tmp_path):
    model = fine_tune(hf.load(checkpoint), freeze=["router"])
    model.save(tmp_path / "out")
    loaded, base = (AutoModelForCausalLM.from_pretrained(each) for each in (tmp_path / "out", checkpoint))
    assert_near(loaded(tokens()).logits, model(tokens()))
    for (name, new), old in zip(loaded.named_parameters(), base.parameters(), strict=True):
        assert torch.equal(new, old) == (".router." in name)
    assert hf.load(tmp_path / "out", torch.bfloat16)(tokens()).dtype == torch.bfloat16


def test_an_adapter_loads_from_anywhere_goes_on_training_and_merges(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = fine_tune(hf.load("base"), lora=2)
    model.save(tmp_path / "out")
    wanted = model(tokens())
    assert not torch.allclose(wanted, hf.load("base")(tokens()), atol=1e-4)
    assert_near(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "out")(tokens()).logits, wanted)

    monkeypatch.chdir(tmp_path / "out")
    loaded = hf.load(".")
    assert loaded.tokenizer.chat_template is not None
    assert_near(loaded(tokens()), wanted)
    with pytest.raises(ValueError, match="adapter of rank 2, not 4"):
        loaded.prepare(lora=4)
    model.zero_grad()
    assert_near(fine_tune(loaded, lora=2)(tokens()), fine_tune(model, lora=2)(tokens()))
    loaded.prepare()
    assert all(each.requires_grad and "lora" not in name for name, each in loaded.named_parameters())
    assert_near(loaded.eval()(tokens()), model(tokens()))


def test_a_dense_model_gets_adapters_on_its_linear_layers():
    model = fine_tune(hf.CausalLM(tiny_dense(num_hidden_layers=1)), lora=2)
    assert len(gradients(model)) == 2 * 7


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe"])
def test_a_multimodal_model_is_balanced_without_its_padding(family):
    model = hf.CausalLM(tiny_multimodal(family).train())
    optimizer = torch.optim.SGD(model.parameters())
    balancer = model.balancer(optimizer)
    for mask in (padding(), None, padding(real=2)):
        balancer.attach(model.loss(tokens(), tokens(seed=1), mask)).backward()
        optimizer.step()
        assert sum(balancer.metrics()[0]["load"]) == TOP_K * (tokens().numel() if mask is None else mask.sum())


def test_unreadable_routers_train_unbalanced_with_a_warning():
    with pytest.warns(UserWarning, match="cannot be read"):
        assert gradients(fine_tune(hf.CausalLM(tiny_model("phimoe"))))


def test_a_pickle_is_not_loaded(checkpoint):
    torch.save(load_file(checkpoint / "model.safetensors"), checkpoint / "pytorch_model.bin")
    (checkpoint / "model.safetensors").unlink()
    with pytest.raises(OSError, match="safetensors"):
        hf.load(checkpoint)


def test_remote_code_is_not_run(checkpoint):
    (checkpoint / "custom.py").write_text("raise SystemExit")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.A", "AutoModelForCausalLM": "custom.B"}}
    (checkpoint / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="needs custom code"):
        hf.load(checkpoint)


def test_broken_checkpoints_are_named(checkpoint, tmp_path):
    fine_tune(hf.load(checkpoint), lora=2).save(tmp_path / "out")
    file = checkpoint / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items() if name != "model.norm.weight"}
    save_file(tensors, file)
    with pytest.raises(ValueError, match=r"lacks 1 of the weights .* model\.norm\.weight"):
        hf.load(checkpoint)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match="cut short"):
        hf.load(checkpoint)
    shutil.rmtree(checkpoint)
    with pytest.raises(ValueError, match="set base_model_name_or_path"):
        hf.load(tmp_path / "out")
    (tmp_path / "out/adapter_model.safetensors").rename(tmp_path / "out/adapter_model.bin")
    with pytest.raises(ValueError, match="not a LoRA adapter in"):
        hf.load(tmp_path / "out")
