import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest

import sparsegate as sg
from sparsegate.checkpoints.gguf.naming import tagged_file
from tests.checkpoints.gguf.files import model_and_file
from tests.checkpoints.samples import IDS, distance

NAMES = [
    *("README.md", "mmproj-F16.gguf", "m-F16.gguf", "m-BF16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"),
    *("Q8_0/m-Q8_0-00001-of-00002.gguf", "m.q4_0.gguf", "other.q4_0.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("F16", "m-F16.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("m.q4_0.gguf", "m.q4_0.gguf"),
    ],
)
def test_a_tag_is_the_end_of_a_name(tag, name):
    assert tagged_file(NAMES, tag, "a/b") == name


@pytest.mark.parametrize(
    ("names", "tag", "cause"),
    [
        (NAMES, "Q4_K", "has no GGUF models whose names end in Q4_K; .* m-BF16, "),
        (NAMES, "Q4_0", "has 2 GGUF models .*: m.q4_0, other.q4_0"),
        (["model.safetensors"], "Q4_0", "has no GGUF files"),
    ],
)
def test_a_tag_must_name_one_model(names, tag, cause):
    with pytest.raises(FileNotFoundError, match=cause):
        tagged_file(names, tag, "a/b")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository, and the snapshot into which its files are fetched."""
    repository, snapshot = tmp_path / "repository", tmp_path / "commit"
    repository.mkdir(), snapshot.mkdir()

    def snapshot_download(repo, allow_patterns, **_):
        assert repo == "someone/tiny"
        for name in set(allow_patterns) - {".gitattributes"}:
            shutil.copy(repository / name, snapshot)
        return snapshot

    def model_info(repo, **_):
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file.name) for file in repository.iterdir()])

    remote = SimpleNamespace(open=lambda name: (repository / name.removeprefix("someone/tiny@commit/")).open("rb"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "HfFileSystem", lambda: remote)
    return repository, snapshot


def test_only_the_tagged_files_are_fetched_and_they_then_load_with_no_network(hub, monkeypatch):
    repository, snapshot = hub
    model_and_file(repository / "tiny-Q8_0.gguf")
    theirs = model_and_file(repository / "tiny-F32.gguf", split_max_tensors=20)
    assert distance(sg.load("someone/tiny:F32")(IDS), theirs(IDS).logits) < 1e-5
    assert sorted(snapshot.iterdir()) == [snapshot / f"tiny-F32-0000{number}-of-00002.gguf" for number in (1, 2)]
    shutil.rmtree(repository)
    assert distance(sg.load("someone/tiny:F32")(IDS), theirs(IDS).logits) < 1e-5


def test_sizing_and_refusals_fetch_nothing(hub, monkeypatch):
    repository, snapshot = hub
    theirs = model_and_file(repository / "tiny-F32.gguf")
    model_and_file(repository / "tiny-F16.gguf", keys={"general.architecture": "mamba"})
    assert sg.size("someone/tiny:F32").total_parameters == theirs.num_parameters()
    with pytest.raises(ValueError, match="someone/tiny:F16 cannot be loaded, because its architecture"):
        sg.load("someone/tiny:F16")
    monkeypatch.setattr("sparsegate.checkpoints.precision.free_memory", lambda device: 1000)
    with pytest.raises(MemoryError):
        sg.load("someone/tiny:F32")
    assert not any(snapshot.iterdir())
