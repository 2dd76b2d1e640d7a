"""Files against the models of transformers that they were written from."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import sparsegate as sg
from sparsegate import functional
from sparsegate.cli.commands import app
from sparsegate.kernels.quantization import stored
from sparsegate.models import Engine
from tests.checkpoints.gguf.files import ARCHITECTURES, MIXED, model_and_file
from tests.checkpoints.samples import IDS, distance
from tests.models.builders import assert_as_a_full_pass, finish, start

# Rounded activations can tip a choice between experts, so these models use them all.
NO_CHOICE = {"num_experts_per_tok": 5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tiny.gguf"


def exported(model, folder):
    return AutoModelForCausalLM.from_pretrained(sg.export(model, folder))


def assert_same_weights(model, wanted, tolerance=0.0):
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_each_family_gives_the_logits_of_its_original(family, path):
    theirs = model_and_file(path, family, {"attn_k": "F16", "ffn_up": "BF16", "ffn_down": "BF16"})
    assert distance(sg.load(path, "float32")(IDS), theirs(IDS).logits) < 1e-5


def test_yarn_is_read(path):
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 16, "finetuned": False}
    keys = {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}
    theirs = model_and_file(path, options={"rope_parameters": YARN}, keys=keys)
    assert distance(sg.load(path)(IDS), theirs(IDS).logits) < 1e-5


def test_the_scaling_of_llama_3_is_recovered_from_its_divisors(path):
    options = {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192}, "max_position_embeddings": 9000}
    scaled = model_and_file(path, "llama", options=options).model.rotary_emb.inv_freq
    divisors = {"rope_freqs.weight": 5e5 ** -torch.arange(0, 1, 1 / 4) / scaled}
    theirs = model_and_file(path, "llama", options=options, tensors=divisors)
    assert distance(sg.load(path)(IDS), theirs(IDS).logits) < 1e-5


@pytest.mark.parametrize("family", ["llama", "granitemoe", "qwen2_moe"])
def test_mixed_types_are_multiplied_as_stored_in_one_graph(family, path, tmp_path):
    theirs, model = model_and_file(path, family, MIXED, options=NO_CHOICE), sg.load(path)
    assert {each.format.name for each in model.parameters() if functional.is_quantized(each)} == {"q8_0"}
    assert_same_weights(exported(model, tmp_path / "out"), theirs)
    with torch.no_grad():
        assert distance(model(IDS), theirs(IDS).logits) < 0.05  # activations are rounded to 8 bits
    request = start(engine := Engine(model), 5, 3)
    finish(engine)
    assert_as_a_full_pass(model, request, tolerance=0.2)
    assert engine.runner.graph_break is None


def test_every_type_with_a_kernel_keeps_its_numbers(path, tmp_path, caplog):
    types = {"attn_q": "Q4_K", "attn_k": "Q5_K", "attn_v": "Q6_K", "ffn_gate": "IQ4_XS", "ffn_up": "IQ4_NL"}
    theirs = model_and_file(path, types=types | {"ffn_down": "MXFP4"}, options={"hidden_size": 256})
    assert_same_weights(exported(path, tmp_path / "out"), theirs)
    assert "converted" not in caplog.text


def test_other_types_are_converted_with_a_note(path, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("sparsegate.checkpoints.gguf.weights._CHUNK_ROWS", 50)
    theirs = model_and_file(path, types={"attn_q": "Q5_0", "ffn_gate": "Q4_1", "": "Q8_0"})
    assert_same_weights(exported(sg.load(path), tmp_path / "out"), theirs, tolerance=0.004)
    assert caplog.text.count("4 tensors are in Q4_1, Q5_0") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")
def test_quantised_experts_are_mapped(path):
    model_and_file(path, types=MIXED)
    model = sg.load(path)
    spans = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(path))]
    if not spans:
        pytest.skip("this file system gives no lease")
    mapped = [range(*(int(end, 16) for end in span.split("-"))) for span in spans]
    for weight in model.blocks[1].feed_forward.experts.parameters():
        assert any(stored(weight).data_ptr() in span for span in mapped)


def test_any_part_names_a_split_model(path):
    theirs = model_and_file(path, split_max_tensors=10)
    first, second, third = sorted(path.parent.iterdir())
    assert distance(sg.load(second)(IDS), theirs(IDS).logits) < 1e-5
    with pytest.raises(ValueError, match="is not part 1 of 1"):
        sg.load(third.rename(path))
    with pytest.raises(FileNotFoundError, match=r"00003-of-00003.gguf does not exist; put all the parts"):
        sg.load(first)


def test_a_file_needs_no_suffix(tmp_path):
    model_and_file(blob := tmp_path / "sha256-0123")
    assert sg.load(blob).config.moe.num_experts == 5


def test_the_commands_take_a_file(tmp_path, monkeypatch):
    def run(command):
        return json.loads(CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False).stdout)

    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("".join(f"The cat sees {count} dogs.\n" for count in range(40)))
    model_and_file("small.gguf", types=MIXED)
    assert CliRunner().invoke(app, ["generate", "small.gguf", "Hello", "--max-tokens", "2"]).exit_code == 0
    run("inspect small.gguf text.txt --out page.html")
    run("export small.gguf --out wide")
    assert run("eval small.gguf text.txt")["loss"] == pytest.approx(run("eval wide text.txt")["loss"], rel=0.01)
    assert run("prune small.gguf text.txt --out pruned --keep 3 --tokens 400")["experts"] == 3
    for name in "small.gguf", "pruned":
        size, weights = run(f"size {name}"), list(sg.load(name).parameters())
        assert size["weight_bytes"][size["precision"]] == sum(each.nbytes for each in weights)
        assert size["total_parameters"] == sum(math.prod(each.shape) for each in weights)
    with pytest.raises(ValueError, match="quantised already"):
        sg.quantize("small.gguf", "twice", "int4")
    model_and_file("floats.gguf", types={"": "BF16"})
    run("quantize floats.gguf --out int8")
    assert run("eval int8 text.txt") == run("eval floats.gguf text.txt --quantize int8")


def test_adapters_train_on_a_quantised_file(path, tmp_path):
    model_and_file(path, types=MIXED, options=NO_CHOICE)
    (text := tmp_path / "text.txt").write_text("".join(f"The cat sees {count} dogs.\n" for count in range(100)))
    command = f"train {text} --from {path} --out {tmp_path / 'run'} --lora 2 --steps 2 --set learning_rate=0.03"
    assert CliRunner().invoke(app, command.split(), catch_exceptions=False).exit_code == 0
    with torch.no_grad():
        tuned, merged = sg.load(tmp_path / "run")(IDS), exported(tmp_path / "run", tmp_path / "out")(IDS).logits
        assert distance(tuned, merged) < 0.5 * distance(tuned, sg.load(path)(IDS))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"keys": {"general.architecture": "mamba"}}, "its architecture is 'mamba', not one of llama"),
        ({"keys": {"llama.block_count": None}}, "does not state llama.block_count"),
        ({"keys": {"llama.block_count": 10**6}}, "the limit is"),
        ({"keys": {"llama.attention.head_count": [4, 2]}}, "head_count is a list"),
        ({"keys": {"llama.attention.clamp_kqv": 8.0}}, "it has llama.attention.clamp_kqv=8.0"),
        ({"keys": {"llama.rope.dimension_count": 8}}, "it has llama.rope.dimension_count=8"),
        ({"keys": {"llama.expert_count": 4}}, r"gate_inp.weight has shape \[5, 64\], but its metadata implies \[4"),
        ({"keys": {"tokenizer.ggml.pre": "new"}}, "its tokenizer splits text as 'new'"),
        ({"keys": {"tokenizer.ggml.merges": ["no such"]}}, "its merges do not fit its tokens"),
        ({"tensors": {"blk.1.ffn_up_exps.weight": None}}, "it has no tensor blk.1.ffn_up_exps.weight"),
        ({"tensors": {"token_embd.weight": None}}, "it has no tensor token_embd.weight"),
        ({"tensors": {"blk.0.attn_sinks.weight": torch.ones(4)}}, "attn_sinks.weight', that the decoder has no place"),
        ({"tensors": {"rope_freqs.weight": torch.rand(12) + 1}}, "is not the scaling of Llama 3"),
    ],
)
def test_what_the_decoder_cannot_hold_is_refused_by_name(changes, cause, path):
    model_and_file(path, **changes)
    with pytest.raises(ValueError, match=rf"tiny\.gguf .*{cause}"):
        sg.load(path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "does not begin as a GGUF file does"),
        (lambda data: b"<!DOCTYPE html>", "does not begin as a GGUF file does"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "give a little-endian file"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "its header has a list of"),
        (lambda data: data[:1000], "its header runs past its end"),
        (lambda data: data[:-1000], r"cut short or damaged \(it has [\d,]+ bytes, and its 'output.weight' ends at"),
        (lambda data: data.replace(b"\4\1\0\0\0\0\0\0\0\0", b"\4\1\0\0\0\0\0\0\xc8\0"), "is of type 200"),
    ],
)
def test_a_damaged_file_is_refused_by_its_fault(damage, cause, path):
    model_and_file(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=cause):
        sg.load(path)
