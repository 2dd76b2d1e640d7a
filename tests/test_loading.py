import importlib.util
import json
import sys

import huggingface_hub.constants
import pytest
import torch

import sparsegate as sg
from sparsegate.models import Decoder, DecoderConfig
from tests.checkpoints.samples import IDS, edit_config, our_model, their_model, tokenizer


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty cache of the hub, with no network behind it."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path


def test_a_hub_id_finds_a_model_of_ours(hub_cache):
    model = Decoder(DecoderConfig(vocab_size=9, max_length=4, d_model=4, num_layers=1, num_heads=1, d_ff=4))
    repository, commit = hub_cache / "models--someone--tiny", "a" * 40
    model.save(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    assert torch.equal(sg.load("someone/tiny").embedding, model.embedding)


def test_a_missing_model_without_a_network_says_both(hub_cache):
    with pytest.raises(FileNotFoundError, match="not a folder here, and could not be fetched"):
        sg.load("someone/absent")


def test_a_broken_download_is_one_plain_fault(monkeypatch):
    def snapshot_download(*args, **kwargs):
        raise RuntimeError("connection reset")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    with pytest.raises(OSError, match=r"download of someone/tiny failed \(connection reset\)"):
        sg.load("someone/tiny")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("in_transformers", [False, True])
def test_json_files_that_a_windows_editor_saved_give_the_same_model(tmp_path, encoding, in_transformers):
    their_model("mixtral", hidden_act="relu").save_pretrained(tmp_path) if in_transformers else our_model().save(
        tmp_path
    )
    tokenizer().save(tmp_path)
    model = sg.load(tmp_path)
    for file in tmp_path.glob("*.json"):
        file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    loaded = sg.load(tmp_path, device=torch.device("cpu"))
    assert torch.equal(loaded(IDS), model(IDS))
    assert loaded.tokenizer.encode("the café") == model.tokenizer.encode("the café")
    assert loaded.tokenizer.end_ids == model.tokenizer.end_ids
    assert not in_transformers or loaded.model.name_or_path == str(tmp_path)  # which an adapter records


@pytest.mark.parametrize(
    "stated",
    [
        {"model_type": "mixtral", "num_hidden_layers": 10**6},
        {"model_type": "gemma3", "text_config": {"hidden_size": 10**19}},
        {"format_version": 1, "vocab_size": 10**19},
        {"format_version": 1, "moe": {"num_experts": 10**9}},
        {"format_version": 2, "layers": [{"feed_forward": {"num_experts": 10**9}}]},
    ],
)
def test_a_config_past_a_limit_is_refused_before_any_model_is_outlined(tmp_path, stated):
    (tmp_path / "config.json").write_text(json.dumps(stated))
    with pytest.raises(ValueError, match="but the limit is"):
        sg.load(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_config(folder, hidden_size="wide"), "cannot load .*hidden_size"),
        (
            lambda folder: edit_config(folder, head_dim=8),
            r"has shape \[48, 64\], but its config.json implies \[16, 64\]",
        ),
        (lambda folder: (folder / "tokenizer.json").write_text('{"version": '), "JSON file of .* is cut short"),
    ],
)
def test_a_damaged_model_for_transformers_is_one_plain_fault(tmp_path, damage, message):
    their_model("mixtral", hidden_act="relu").save_pretrained(tmp_path)
    tokenizer().save(tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match=message):
        sg.load(tmp_path)


def test_a_transformers_model_without_the_extra_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "mixtral"}')
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "transformers" else find_spec(name))
    monkeypatch.delitem(sys.modules, "sparsegate.hf", raising=False)
    monkeypatch.delitem(vars(sg), "hf", raising=False)
    with pytest.raises(ImportError, match=r"pip install 'sparsegate\[hf\]'"):
        sg.load(tmp_path)
