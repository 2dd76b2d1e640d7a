from functools import partial

import pytest
import torch
from peft import PeftModel

import sparsegate as sg
from sparsegate import functional, hf
from sparsegate.hf.introspection import is_experts
from sparsegate.hf.quantization import choose_formats
from tests.hf.families import gradients, tiny_dense, tiny_model, tokens

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
SHARED = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}


def stacks(model):
    return [each for experts in filter(is_experts, model.modules()) for each in experts.parameters() if each.ndim == 3]


def distance(got, wanted):
    return (got - wanted).norm() / wanted.norm()


def pair(family, kind):
    """A quantised model, and one on transformers' own code with the numbers that those codes stand for."""
    ours, theirs = tiny_model(family, "eager", **WIDE), tiny_model(family, "eager", **WIDE)
    hf.quantize_experts(ours, kind)
    for codes, stack in zip(stacks(ours), stacks(theirs), strict=True):
        numbers = functional.dequantize(codes)
        stack.data = numbers.mT.contiguous() if family == "gpt_oss" else numbers
    return ours, theirs


@pytest.mark.parametrize(("family", "kind"), [("mixtral", "int8"), ("gpt_oss", "int4")])
def test_quantised_experts_run_and_train_adapters_that_peft_reads(family, kind, tmp_path):
    ours, theirs = pair(family, kind)
    assert distance(ours(tokens()).logits, theirs(tokens()).logits) < 0.03

    ours = hf.add_lora(ours, rank=2, init_lora_weights=False)
    assert all(map(functional.is_quantized, stacks(ours)))
    ours.save_pretrained(tmp_path)
    theirs = PeftModel.from_pretrained(theirs, tmp_path, is_trainable=True)
    for model in (ours, theirs):
        model(tokens(), labels=tokens()).loss.backward()
    got, wanted = gradients(ours), gradients(theirs)
    assert len(wanted) == 4
    assert all(distance(got[name], wanted[name]) < 0.1 for name in wanted)

    again = hf.load_lora(pair(family, kind)[0], tmp_path)
    assert torch.allclose(again(tokens()).logits, ours(tokens()).logits)


def test_four_bit_experts_take_under_30_percent_of_bfloat16():
    ours, theirs = pair("mixtral", "int4")
    assert sum(each.nbytes for each in stacks(ours)) < 0.3 * sum(2 * each.numel() for each in stacks(theirs))


def formats(model):
    return {name: each.format.name for name, each in model.named_parameters() if functional.is_quantized(each)}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("make", [partial(tiny_model, "qwen2_moe", **SHARED), tiny_dense], ids=["sparse", "dense"])
def test_a_model_in_transformers_is_quantised_as_our_decoder_is(make, tied, tmp_path):
    make(**WIDE, tie_word_embeddings=tied).bfloat16().save_pretrained(tmp_path)
    ours, theirs = (sg.load(tmp_path, "float32", "int4", prefer_transformers=each) for each in (False, True))
    assert isinstance(theirs, hf.CausalLM)

    def bytes_by_format(model):
        names = formats(model)
        return {kind: sum(model.get_parameter(n).nbytes for n in names if names[n] == kind) for kind in names.values()}

    assert bytes_by_format(theirs) == bytes_by_format(ours)
    assert set(formats(theirs).values()) == {"int4", "int8"}
    assert distance(theirs(tokens()), ours(tokens())) < 0.03


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "kimi_linear"])
def test_other_families_run_quantised_in_the_bytes_that_size_says(family, tmp_path):
    tiny_model(family, **WIDE | {"num_hidden_layers": 4}).bfloat16().save_pretrained(tmp_path)
    model = sg.load(tmp_path, quantize="int8", prefer_transformers=True)
    assert not any(name.endswith(("gate.weight", "router.weight")) for name in formats(model))
    got, wanted = (
        each(tokens()).float().flatten(0, 1) for each in (model, sg.load(tmp_path, prefer_transformers=True))
    )
    assert torch.stack(list(map(distance, got, wanted))).median() < 0.1  # a few tokens choose other experts
    assert model.generate(tokens(), 2).shape[1] == tokens().shape[1] + 2
    assert sg.size(tmp_path).weight_bytes["int8"] == sum(each.nbytes for each in model.state_dict().values())


def test_what_would_lose_data_or_do_nothing_is_refused(tmp_path):
    model = pair("mixtral", "int4")[0]
    for refused, message in [
        (lambda: hf.quantize_experts(tiny_dense(), "int8"), "has no experts"),
        (lambda: choose_formats(tiny_dense("llama4_text"), "int8"), "nor feed-forward blocks"),
        (lambda: hf.quantize_experts(tiny_model(hidden_size=24), "int8"), "none can be quantised"),
        (lambda: hf.quantize_experts(model, "int8"), "quantised already"),
        (lambda: model.save_pretrained(tmp_path), "save the adapters alone"),
        (lambda: hf.CausalLM(model).prepare(), "only adapters can train"),
        (lambda: hf.add_lora(model).merge_and_unload(), "cannot merge"),
    ]:
        with pytest.raises(ValueError, match=message):
            refused()
