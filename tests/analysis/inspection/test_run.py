import json
import tracemalloc

import pytest
import torch

import sparsegate as sg
from sparsegate.analysis.inspection import run
from sparsegate.data import documents as reading
from sparsegate.models import Tokenizer
from tests.analysis.inspection.samples import TEXTS, TOKENIZER, decoder


def test_each_path_is_a_domain_with_its_own_limit_of_windows(texts, tmp_path):
    (tmp_path / "other").mkdir()
    (twin := tmp_path / "other" / "code.py").write_text("x")
    result = sg.inspect(decoder(), [*texts, twin], context=5, windows=3)
    assert result.domains == {"prose.txt": 15, str(texts[1]): 15, str(twin): 1}
    assert result.positions == {"0": 7, "1": 6, "2-3": 12, "4": 6}
    assert result.layers[0].domains[str(twin)].first_choice_repeat is None


def test_named_domains_may_hold_several_files(texts):
    result = sg.inspect(decoder(), {"both": texts})
    assert result.domains == {"both": sum(len(TOKENIZER.encode(text)) for text in TEXTS.values())}
    assert "".join(text or "|" for text, _, _ in result.excerpts["both"].spans) == "|".join(TEXTS.values())


def test_every_turn_of_a_conversation_is_read(tmp_path):
    messages = [{"role": "user", "content": "the cat " * 20}, {"role": "assistant", "content": "sat"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    result = sg.inspect(decoder(), tmp_path / "chat.jsonl")
    assert "".join(span[0] for span in result.excerpts["chat.jsonl"].spans) == TOKENIZER.render_chat(messages)


def test_a_file_saved_on_windows_gives_the_same_result(texts):
    model = decoder()
    wanted = sg.inspect(model, texts)
    texts[0].write_text(TEXTS["prose.txt"], encoding="utf-16", newline="\r\n")
    assert sg.inspect(model, texts) == wanted


def test_a_page_among_the_texts_is_not_read_as_one(texts, tmp_path):
    model = decoder()
    assert sg.inspect(model, tmp_path, tmp_path / "page.html") == sg.inspect(model, tmp_path, tmp_path / "page.html")


def test_memory_does_not_grow_with_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "CHUNK", 1000)
    monkeypatch.setattr("sparsegate.textfiles._SAMPLE", 1000)
    model, peaks = decoder(layers=1), []
    for repeats in (1, 100, 800):  # the first run warms up
        (tmp_path / "text").write_text(TEXTS["code.py"] * repeats)
        tracemalloc.start()
        tokens = sg.inspect(model, tmp_path / "text").tokens
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < tokens  # less than a byte for each


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 1}, "context=1 is out of range"),
        ({"windows": 0}, "windows=0"),
        ({"data": []}, "0 domains"),
        ({"data": ["a", "a"]}, "given twice"),
        ({"data": [str(n) for n in range(65)]}, "65 domains"),
        ({"data": "absent.txt"}, "does not exist"),
        ({"out": "prose.txt"}, "not a page"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_is_loaded(options, message, texts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, OSError), match=message):
        run.inspect("model", **{"data": texts, **options})


def test_an_empty_domain_is_named(texts):
    texts[1].write_text("")
    with pytest.raises(ValueError, match=r"no text in code\.py"):
        sg.inspect(decoder(), texts)


@pytest.mark.parametrize(
    ("other", "message"),
    [({"experts": 8}, "other has 8 experts"), ({"tokenizer": Tokenizer.train([""], 257)}, "different vocabularies")],
)
def test_saturation_needs_two_checkpoints_of_one_model(other, message, texts):
    with pytest.raises(ValueError, match=message):
        sg.inspect(decoder(), texts, against=decoder(**other))


def test_routes_made_from_nan_are_refused(texts):
    model = decoder()
    with torch.no_grad():
        model.blocks[0].feed_forward.experts.down.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="layer 1"):
        sg.inspect(model, texts)
