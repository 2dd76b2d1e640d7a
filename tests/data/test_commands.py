"""What `train`, `evaluate` and `inspect` make of data, from end to end."""

import json

import pytest
import torch
from transformers import AutoTokenizer

import sparsegate as sg
from sparsegate.models import Decoder, stream_text
from sparsegate.training import Settings, evaluate, train
from tests.data.samples import GLM, byte_tokenizer, turns
from tests.models.test_tokenizer_files import byte_level, ids, write

SIZES = {"d_model": 32, "num_layers": 1, "num_heads": 2, "d_ff": 32, "moe": {"top_k": 2}, "expansion": 2}


def decoder(tokenizer):
    return Decoder(Settings.of(SIZES).decoder_config(tokenizer.vocab_size, 64), tokenizer).eval()


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr("sparsegate.training.plots.plot_run", lambda records, file: None)


def test_a_fine_tune_stops_on_a_token_that_its_base_did_not_know_as_an_end(tmp_path):
    decoder(byte_tokenizer(GLM)).save(tmp_path / "base")
    (tmp_path / "a.json").write_text(json.dumps([{"messages": turns(f"Is {n} fine?", "Yes.")} for n in range(30)]))
    settings = {"from_model": tmp_path / "base", "steps": 30, "learning_rate": 0.02, "checkpoint_every": 30}
    train(tmp_path / "a.json", tmp_path / "run", settings)
    tuned = sg.load(tmp_path / "run")
    assert tuned.tokenizer.decode(tuned.tokenizer.end_ids) == "<end><user>"
    assert stream_text(tuned, "Is 7 fine?", 12).finish() == "\nYes."


def test_a_run_on_conversations_longer_than_its_rows_ends_with_a_sample(tmp_path):
    rows = [{"dialogue": turns(*[f"ab {n}"] * 12)} for n in range(20)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    settings = SIZES | {"column": "dialogue", "context": 16, "vocab_size": 260, "steps": 1}
    assert train(tmp_path / "a.json", tmp_path / "run", settings).sample


def test_each_window_of_text_starts_with_the_beginning_of_text_token(tmp_path):
    model, text = decoder(byte_tokenizer(start=True)), "The owl fears the hen."
    (tmp_path / "a.csv").write_text(f"story\n{text}\n")
    windows = [torch.cat([torch.tensor([256]), each]) for each in torch.tensor(model.tokenizer.encode(text)).split(7)]
    nats = sum(torch.nn.functional.cross_entropy(model(w[None])[0, :-1], w[1:], reduction="sum") for w in windows)

    result = evaluate(model, tmp_path / "a.csv", context=8, column="story")
    assert (result.tokens, result.loss) == (len(text), pytest.approx(nats.item() / len(text), rel=1e-5))
    assert sg.inspect(model, tmp_path / "a.csv", context=8, column="story").tokens == sum(map(len, windows))


def test_an_export_splits_text_as_the_borrowed_tokenizer_that_it_was_trained_with(tmp_path):
    lender = write(tmp_path / "lender", byte_level(), tokenizer_class="GPT2Tokenizer")
    (tmp_path / "a.txt").write_text(" ".join(map(str, range(200))))
    train(tmp_path / "a.txt", tmp_path / "run", SIZES | {"tokenizer": lender, "context": 16, "steps": 1})
    sg.export(sg.load(tmp_path / "run"), tmp_path / "export")
    assert ids(AutoTokenizer.from_pretrained(tmp_path / "export")) == ids(AutoTokenizer.from_pretrained(lender))
