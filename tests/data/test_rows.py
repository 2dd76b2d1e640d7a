import bz2
import csv
import gzip
import json
import lzma
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparsegate.data import read_documents, rows
from sparsegate.data.conversations import Conversation
from sparsegate.data.documents import Text
from tests.data.samples import turns

CALLS = [{"type": "function", "function": {"name": "tide", "arguments": {key: 1.5}}} for key in ("port", "day")]
CHAT = [*turns('Déjà "vu", ou?'), {"role": "assistant", "content": None, "tool_calls": CALLS}]
ROWS = [{"text": "007"}, {"text": 'a\u2028é, "b";\n\tc'}, {"messages": CHAT}]
DOCUMENTS = [Text(ROWS[0]["text"]), Text(ROWS[1]["text"]), Conversation(CHAT)]
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
COMPRESSORS[".zst"] = lambda data: pyarrow.compress(data, "zstd", asbytes=True)


def write_lines(file, data):
    file.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n \n" for row in data), "utf-8-sig", newline="\r\n")


def write_table(file, data, delimiter=","):
    with file.open("w", encoding="utf-8-sig", newline="") as handle:
        table = csv.DictWriter(handle, list({name: 0 for row in data for name in row}), delimiter=delimiter)
        table.writeheader()
        table.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in data)


def arrow_table(data):
    return pyarrow.Table.from_struct_array(pyarrow.array(data))


def write_arrow(file, data):
    with pyarrow.ipc.new_stream(file, arrow_table(data).schema) as stream:
        stream.write(arrow_table(data))


WRITERS = {
    "A B.JSONL": write_lines,
    "lines.json": write_lines,
    "array.json": lambda file, data: file.write_text(json.dumps(data, indent=2), "utf-16"),
    "array.jsonl": lambda file, data: file.write_text(json.dumps(data)),
    "indented.json": lambda file, data: file.write_text("\n".join(json.dumps(row, indent=1) for row in data)),
    "a.csv": write_table,
    "semicolons.csv": lambda file, data: write_table(file, data, ";"),
    "a.tsv": lambda file, data: write_table(file, data, "\t"),
    "a.parquet": lambda file, data: pyarrow.parquet.write_table(arrow_table(data), file),
    "a.arrow": write_arrow,
}


def read(file, column=None):
    return list(read_documents([file], column))


@pytest.mark.parametrize("name", WRITERS)
def test_rows_read_the_same_in_any_container(tmp_path, name):
    WRITERS[name](tmp_path / name, ROWS)
    assert read(tmp_path / name) == DOCUMENTS
    WRITERS[name](tmp_path / name, [{"text": "no", "Body": "yes"}])
    assert read(tmp_path / name, "Body") == [Text("yes")]
    with pytest.raises(ValueError, match="no column 'story' among the columns 'text', 'Body'"):
        read(tmp_path / name, "story")


@pytest.mark.parametrize("suffix", list(COMPRESSORS)[1:])
@pytest.mark.parametrize("name", ["lines.json", "array.json", "a.csv"])
def test_compressed_files_are_read_whole_or_refused(tmp_path, name, suffix):
    WRITERS[name](tmp_path / name, ROWS)
    data, file = (tmp_path / name).read_bytes(), tmp_path / f"{name}{suffix}"
    packed = COMPRESSORS[suffix](data[:40]) + COMPRESSORS[suffix](data[40:])  # as parallel compressors write them
    file.write_bytes(packed)
    assert read(file) == DOCUMENTS
    for damaged in (packed[:-12], data):
        file.write_bytes(damaged)
        with pytest.raises(ValueError, match=rf"{file.name} is cut short"):
            read(file)


@given(st.lists(st.text(' \t\n",;aé', min_size=1).filter(str.strip), min_size=1), st.sampled_from(list(WRITERS)))
def test_any_text_survives_any_container(tmp_path_factory, texts, name):
    file = tmp_path_factory.getbasetemp() / name
    WRITERS[name](file, [{"id": "1", "text": text} for text in texts])
    assert read(file) == list(map(Text, texts))


BRIEF = [{"role": "system", "content": "Be brief."}, *turns("Add.\n\n2, 2", "4")]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"conversations": [{"from": "Human", "value": "a"}, {"from": "gpt", "value": "b"}]}, turns("a", "b")),
        ({"conversations": turns("Add.\n\n2, 2", "4"), "system": "Be brief."}, BRIEF),
        ({"messages": BRIEF, "system": "Be brief."}, BRIEF),
        ({"instruction": "Add.", "input": "2, 2", "output": "4", "system": "Be brief."}, BRIEF),
        ({"Instruction": "c", "Input": "", "Output": "d", "history": [["a", "b"]]}, turns(*"abcd")),
        ({"prompt": "a", "completion": "b", "text": None}, turns("a", "b")),
        (
            {"prompt": turns("a"), "completion": turns("a", "b")[1:]},
            [turns("a")[0] | {"weight": 0}, turns("a", "b")[1]],
        ),
        ({"messages": [*turns("a"), {"role": "assistant", "content": None, "refusal": "No."}]}, turns("a", "No.")),
        (
            {
                "conversations": [
                    {"from": "human", "value": CHAT[0]["content"]},
                    {"from": "function_call", "value": json.dumps([call["function"] for call in CALLS])},
                    {"from": "observation", "value": {"at": 6}},
                ]
            },
            [*CHAT, {"role": "tool", "content": '{"at": 6}'}],
        ),
    ],
)
def test_each_layout_gives_its_messages(tmp_path, row, messages):
    write_lines(tmp_path / "a.jsonl", [row])
    (conversation,) = read(tmp_path / "a.jsonl")
    assert conversation.messages == messages


def test_a_space_before_a_cell_is_text_unless_the_header_has_one_too(tmp_path):
    (tmp_path / "a.csv").write_text('id, text\n1, "a, b"\n')
    (tmp_path / "b.csv").write_text("id,text\n1, a\n")
    assert read(tmp_path / "a.csv") + read(tmp_path / "b.csv") == [Text("a, b"), Text(" a")]


def test_a_file_without_rows_gets_a_note(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("text\n")
    assert read(tmp_path / "a.csv") == []
    assert "a.csv holds no rows" in caplog.text


def test_tools_may_be_a_string_and_lack_their_envelope(tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"messages": CHAT, "tools": '[{"name": "tide"}]'}])
    assert read(tmp_path / "a.jsonl")[0].variables == {"tools": [{"type": "function", "function": {"name": "tide"}}]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "is not JSON"),
        ('{"text": "\\ud800"}', "is not JSON"),
        ("3", "not an object"),
        ('{"body": "a"}', "the columns 'body'.*--column"),
        ('{"text": 3}', "text=3"),
        ('{"text": "", "prompt": "a", "completion": null}', "completion=None"),
        ('{"messages": "hello"}', "not a list of objects"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "nothing to learn"),
        ('{"messages": [{"role": "user"}]}', "Message 1 has no content"),
        ('{"messages": [{"role": "narrator", "content": "a"}]}', "the role 'narrator'"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "only text"),
        ('{"messages": [{"role": "gpt", "tool_calls": [{}]}]}', "has no name"),
        ('{"text": "' + "a" * 200 + '"}', "limit"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(rows, "MAX_ROW", 100)
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n\n' + line)
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 3\b.*{message}"):
        read(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[{"text": "a"}, {"text": "cu', "row 2 cannot be read"),
        ("a.json", '[{"text": "a"}, {"text": "' + "a" * 999 + '"}]', "row 2 .*limit"),
        ("a.csv", "text\nOne, two\n", "line 2: it has 2 cells"),
        ("a.csv", 'id,text\n1,"cut\n', "line 2: unexpected end"),
        ("a.csv", "text,text\na,b\n", "two columns"),
        ("a.parquet", "PAR1", "cut short"),
    ],
)
def test_a_damaged_container_is_refused(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(rows, "MAX_ROW", 100)
    monkeypatch.setattr(rows, "_BLOCK", 32)
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=rf"{name}.*{message}"):
        read(tmp_path / name)


def test_a_large_array_is_read_in_little_memory(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "word " * 2000}] * 3000))
    tracemalloc.start()
    count = sum(1 for _ in read_documents([tmp_path / "a.json"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3000
    assert peak < 8_000_000


@pytest.mark.parametrize("name", WRITERS)
def test_a_named_column_may_hold_messages_in_any_container(tmp_path, name):
    WRITERS[name](tmp_path / name, [{"chosen": CHAT, "answer": '[{"port": "Brest"}]'}])
    assert read(tmp_path / name, "chosen") == [Conversation(CHAT)]
    assert read(tmp_path / name, "answer") == [Text('[{"port": "Brest"}]')]


@pytest.mark.parametrize("name", ["lines.json", "array.json"])
def test_the_other_columns_of_a_text_are_ignored(tmp_path, name):
    data = [{"text": "a", "conversation": "Thread 12"}, {"text": "", "prompt": "b"}, {"text": "c", "hash": 2**64 - 1}]
    WRITERS[name](tmp_path / name, data)
    assert read(tmp_path / name) == [Text("a"), Text("c")]
