import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from sparsegate.data import find_files, without_copies
from sparsegate.data.documents import Text, read_documents
from sparsegate.training.folders import RUN_FILE
from tests.data.samples import PNG

CARD = "---\nlicense: mit\n---\n" + "About this dataset. " * 50


def lay_out(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.table({"text": [content]}), folder / name)
        else:
            (folder / name).write_text(content)


def found(folder, **options):
    return [file.relative_to(folder).as_posix() for file in find_files(folder, **options)]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"),
        ("train/0.parquet", "validation/0.parquet"),
        ("wiki.train.raw", "wiki.valid.raw"),
        ("alpaca_train.json", "alpaca_dev.json"),
    ],
)
def test_a_dataset_gives_one_side_of_its_splits_and_not_its_card(tmp_path, train, test):
    about = {
        "README.md": CARD,
        "LICENSE": "Free.",
        "dataset_infos.json": "{}",
        f"{tmp_path.name}.py": "import datasets",
    }
    lay_out(tmp_path, {train: '[{"text": "a"}]', test: '[{"text": "b"}]', **about})
    assert found(tmp_path) == [train]
    assert found(tmp_path, held_out=True) == [test]


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({"README.md": "Hello.", "chats.json": '[{"text": "a"}]'}, ["chats.json"]),
        ({"README.md": CARD, "poems.txt": "a"}, ["poems.txt"]),
        ({"README.md": CARD, "poems.txt": "a" * 9, "scripts/clean.py": "b", "stats.md": "c"}, ["poems.txt"]),
        ({"README.md": CARD, "post.md": "a" * 9, "robots.txt": "b"}, ["post.md", "robots.txt"]),
        ({"model.py": "import torch", "train_config.json": '{"lr": 1}'}, ["model.py"]),
        ({"train.txt": "a"}, ["train.txt"]),
        ({"test.jsonl": '{"text": "a"}'}, ["test.jsonl"]),
        ({"README.md": "Hello.", "test_a.py": "a", "train.py": "b"}, ["README.md", "test_a.py", "train.py"]),
        ({"test pilot.txt": "a", "the train.txt": "b"}, ["test pilot.txt", "the train.txt"]),
    ],
)
def test_a_readme_is_text_only_among_plain_text_and_a_lone_split_is_read(tmp_path, files, wanted):
    lay_out(tmp_path, files)
    assert found(tmp_path) == found(tmp_path, held_out=True) == wanted


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("rows.json", '{"data": [{"text": "All the data."}]}', "the columns 'data'"),
        ("rows.csv", "body\nAll of the data is here.", "--column"),
        ("book.pdf", "%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n", "not text"),
        ("all.zip", None, "unpack"),
    ],
)
def test_a_remnant_is_never_taken_for_the_data(tmp_path, name, content, reason):
    lay_out(tmp_path, {"README.md": "A long description. " * 100, "notes.txt": "To do."})
    if content:
        (tmp_path / name).write_text(content)
    else:
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("a.txt", "All the data.")
    with pytest.raises(ValueError, match=rf"Most of .*{name}.*{reason}"):
        find_files(tmp_path)


def test_data_that_was_never_fetched_is_refused(tmp_path):
    lay_out(tmp_path, {"a.txt": "text", "b.txt": "version https://git-lfs.github.com/spec/v1\nsize 7\n"})
    with pytest.raises(ValueError, match=r"b\.txt is a pointer"):
        find_files(tmp_path)
    (tmp_path / "b.txt").unlink()
    (tmp_path / "b.parquet").symlink_to(tmp_path / "gone")
    with pytest.raises(FileNotFoundError, match=r"b\.parquet is a link"):
        find_files(tmp_path)


def test_paths_without_data_are_refused(tmp_path):
    (tmp_path / "cover.png").write_bytes(PNG)
    with pytest.raises(ValueError, match="no data"):
        find_files([tmp_path])
    with pytest.raises(FileNotFoundError, match="does not exist"):
        find_files([tmp_path / "b.txt"])
    (tmp_path / "b.txt").write_text("text")
    with pytest.raises(ValueError, match="plain text"):
        find_files([tmp_path], column="body")


def test_a_folder_gives_its_text_files_in_order_and_nothing_else(tmp_path, caplog):
    for name in ("b.txt", "a", "sub/c.md", ".git/d", ".hidden", "run/metrics.jsonl", f"run/{RUN_FILE}", "info.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    (tmp_path / "cover.png").write_bytes(PNG)
    assert find_files([tmp_path, tmp_path / "a"]) == [tmp_path / name for name in ("a", "b.txt", "sub/c.md")]
    assert "cover.png" in caplog.text


def test_linked_folders_are_read_once(tmp_path):
    for name in ("data", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere/a.txt").write_text("text")
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    assert find_files([tmp_path / "data"]) == [tmp_path / "data/more/a.txt"]


def test_a_link_has_the_format_that_its_own_name_tells(tmp_path):
    (tmp_path / "0a1b2c").write_text('{"text": "one"}\n{"text": "two"}\n')  # as in the hub's cache
    (tmp_path / "train.jsonl").symlink_to(tmp_path / "0a1b2c")
    assert list(read_documents(find_files([tmp_path / "train.jsonl"]))) == [Text("one"), Text("two")]


def test_copies_of_a_file_are_left_out_with_a_note(tmp_path, caplog):
    for name, content in {"a.txt": "one", "b.txt": "two", "c.txt": "one"}.items():
        (tmp_path / name).write_text(content)
    assert without_copies(find_files([tmp_path])) == [tmp_path / "a.txt", tmp_path / "b.txt"]
    assert "c.txt of a.txt" in caplog.text


def test_the_test_split_is_never_taken_for_a_training_split_that_cannot_be_read(tmp_path):
    lay_out(tmp_path, {"train.csv": "body\na", "test.csv": "text\nMuch more than the other file."})
    with pytest.raises(ValueError, match=r"train\.csv.*--column"):
        find_files(tmp_path)


def test_a_file_of_data_is_not_skipped_for_one_bad_row(tmp_path):
    lay_out(tmp_path, {"a.txt": "text " * 99, "b.json": '[{"messages": [{"role": "narrator"}]}, {"text": "b"}]'})
    with pytest.raises(ValueError, match=r"b\.json, row 1: .*'narrator'"):
        list(read_documents(find_files(tmp_path)))
