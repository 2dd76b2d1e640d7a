import tracemalloc

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sparsegate.data import documents, find_files, read_documents, standard_library
from tests.data.samples import PNG

PROSE = "“Déjà vu,” said Zoë — the café charged €5 for a crème brûlée.\nShe didn\u2019t pay.\n"


def read(file):
    return "".join(chunk.text for chunk in read_documents([file]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text(PROSE, encoding, newline=newline)
    assert read(tmp_path / "a.txt") == PROSE


@pytest.mark.parametrize("length", [documents.CHUNK - 1, 5 * documents.CHUNK])
def test_the_first_accent_may_come_late(tmp_path, length):
    content = ("plain words\n" * length)[:length] + PROSE
    (tmp_path / "a.txt").write_text(content, "utf-8")
    assert read(tmp_path / "a.txt") == content


@given(st.text(st.characters(codec="utf-8", exclude_categories=["Cc"], exclude_characters="\ufeff"), min_size=1))
@example("1 +AGE- b and ~{<:Ky2;S{#,NpJ)l6HK!#~}")
@example('<meta charset="iso-8859-1">é')
@example("# coding: latin-1\nnaïve")
@example("\x1b[31mred\x1b[0m\n")
@example("N\bNA\bA\a\x1a")
@example("BMW für alle")
@example("MZ ist ein Motorrad für alle")
@example("ID3 tags für alle")
@example("\x1b$B é \x1b(B")
def test_valid_utf8_is_never_misread(tmp_path_factory, content):
    file = tmp_path_factory.getbasetemp() / "utf8.txt"
    file.write_bytes(content.encode())
    assert read(file) == content


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line", ["猫が犬を見る。", "Кошка видит пса.", "القطة ترى الكلب", "बिल्ली 🐈", "a"])
def test_other_scripts_read_the_same_however_they_were_saved(tmp_path, encoding, line):
    (tmp_path / "a.txt").write_text(f"{line}\n" * 5, encoding, newline="\r\n")
    assert read(tmp_path / "a.txt") == f"{line}\n" * 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("lines", [1, 3000])
def test_utf8_with_a_stray_byte_is_refused(tmp_path, encoding, lines):
    (tmp_path / "a.txt").write_bytes((PROSE * lines).encode(encoding) + b"didn\x92t\n" + PROSE.encode())
    with pytest.raises(ValueError, match=r"a\.txt holds .*didn\\x92t.*not UTF-8"):
        read(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1252", PROSE),
        ("gbk", "今天天气很好。我们一起去公园散步吧。"),
        ("shift_jis", "猫が犬を見る。今日はいい天気ですね。"),
        ("euc_kr", "오늘은 날씨가 좋습니다. 같이 공원에 갑시다."),
        ("cp1251", "Сегодня хорошая погода, пойдём гулять."),
    ],
)
def test_a_legacy_encoding_is_neither_guessed_nor_skipped(tmp_path, encoding, line):
    (tmp_path / "a.txt").write_text(f"{line}\n" * 5, encoding)
    with pytest.raises(ValueError, match=r"a\.txt holds .* save it as UTF-8"):
        list(read_documents(find_files([tmp_path])))


def test_a_large_file_of_one_line_is_read_in_little_memory(tmp_path):
    (tmp_path / "a.txt").write_text("word " * 4_000_000)
    tracemalloc.start()
    length = sum(len(chunk.text) for chunk in read_documents([tmp_path / "a.txt"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length == 20_000_000
    assert peak < 2_000_000


def test_a_named_file_that_is_binary_is_refused(tmp_path):
    (tmp_path / "a.txt").write_bytes(PNG)
    with pytest.raises(ValueError, match="not a text file"):
        read(tmp_path / "a.txt")


def test_the_standard_library_is_megabytes_of_readable_text():
    assert sum(len(chunk.text) for chunk in read_documents(standard_library())) > 3_000_000
