import importlib.util
import sys

import huggingface_hub.constants
import pytest
import torch

import sparsegate as sg
from sparsegate.models import Decoder, DecoderConfig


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


def test_a_transformers_model_without_the_extra_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "mixtral"}')
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "transformers" else find_spec(name))
    monkeypatch.delitem(sys.modules, "sparsegate.hf", raising=False)
    monkeypatch.delitem(vars(sg), "hf", raising=False)
    with pytest.raises(ImportError, match=r"pip install 'sparsegate\[hf\]'"):
        sg.load(tmp_path)
