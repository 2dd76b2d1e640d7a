import random

import pytest

from sparsegate.models import Tokenizer


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    """A text file with a grammar that a tiny model can learn."""
    draw = random.Random(0).choice
    animals, verbs = ["cat", "dog", "owl", "fox", "hen"], ["sees", "follows", "fears", "likes"]
    file = tmp_path_factory.mktemp("data") / "story.txt"
    file.write_text("".join(f"The {draw(animals)} {draw(verbs)} the {draw(animals)}.\n" for _ in range(1500)))
    return file


@pytest.fixture(scope="session")
def tokenizer(story):
    return Tokenizer.train([story.read_text()], 300)


@pytest.fixture(scope="session")
def small():
    """Settings whose steps take milliseconds."""
    model = {"d_model": 16, "num_layers": 2, "num_heads": 2, "d_ff": 36, "vocab_size": 300}
    return model | {"context": 16, "batch_size": 4, "steps": 6, "checkpoint_every": 2, "valid_tokens": 64}


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes longer than the runs of these tests."""
    monkeypatch.setattr("sparsegate.training.plots.plot_run", lambda records, file: None)
