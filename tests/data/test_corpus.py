import gzip
from string import ascii_uppercase

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers

from sparsegate.data import Batch, Corpus, Encoder, Windows, documents, train_tokenizer
from sparsegate.data.conversations import Conversation
from sparsegate.data.documents import Text, chunks
from sparsegate.models import IGNORE, Tokenizer
from tests.data.samples import CHATML, byte_tokenizer, parts, turns

BYTES, WITH_START = byte_tokenizer(), byte_tokenizer(start=True)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6), st.integers(2, 9), st.sampled_from([(), (999,)]))
def test_windows_predict_every_token_once_however_the_stream_is_cut(sizes, context, start):
    stream = np.array([*(~each for each in start), *range(sum(sizes))], dtype=np.int32)
    for overlap in (True, False) if start else (True,):
        windows = Windows(context + 1, start, overlap=overlap)
        rows = [row for chunk in np.split(stream, np.cumsum(sizes)) for row in windows.add(chunk)]
        rows += windows.add(stream[:0], last=True)
        assert [token for row in rows for token in row[1:] if token >= 0] == stream[1:].tolist()
        assert all(len(row) == context + 1 for row in rows[:-1])
        assert all(~row[0] == each for row in rows for each in start)


def test_a_batch_shifts_pads_and_ignores():
    batch = Batch.of([np.array([~5, ~0, 7, 0]), np.array([1, 2])])
    assert batch.ids[batch.mask].tolist() == [5, 0, 7, 1]
    assert batch.targets.tolist() == [[IGNORE, 7, 0], [2, IGNORE, IGNORE]]
    assert (batch.tokens, batch.scored) == (4, 3)
    assert Batch.of([np.array([1, 2])]).mask is None


def sentencepiece(text):
    """As Mixtral's: learnt on words, and run on whole texts with a space put before them."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation(), pre_tokenizers.Split("\n", "isolated")]
    )
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False)
    backend.train_from_iterator([text, "user: assistant"], trainer)
    backend.pre_tokenizer = None
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return Tokenizer(backend, (0,))


@pytest.mark.parametrize("unit", ["The cat  sees\n\n    the dog's 1234 hens. ", "猫が犬を見る。\n\n"])
@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_chunks_tokenise_as_the_whole_does(monkeypatch, unit, kind):
    monkeypatch.setattr(documents, "CHUNK", 101)
    text = unit * 50
    tokenizer = Tokenizer.train([text], 300) if kind == "bytes" else sentencepiece(text)
    encoded = list(Encoder(tokenizer, 64).encode(chunks(text)))
    assert [each.ends_document for each in encoded] == [False] * (len(encoded) - 1) + [True]
    assert [max(t, ~t) for each in encoded for t in each.tokens] == tokenizer.encode(text, add_special_tokens=True)

    (chat,) = Encoder(tokenizer, 64).encode([Conversation(turns(text, text))])
    prompt = tokenizer.encode(tokenizer.render_chat(turns(text), add_generation_prompt=True))
    assert np.maximum(chat.tokens, ~chat.tokens).tolist() == tokenizer.encode(tokenizer.render_chat(turns(text, text)))
    assert (chat.tokens < 0).tolist() == [i < len(prompt) for i in range(len(chat.tokens))]


def test_a_word_longer_than_a_chunk_loses_nothing(monkeypatch):
    monkeypatch.setattr(documents, "CHUNK", 10)
    tokenizer = Tokenizer.train(["a" * 8], 260)
    encoded = Encoder(tokenizer, 64).encode(chunks("a" * 95))
    assert tokenizer.decode([token for each in encoded for token in each.tokens]) == "a" * 95


def test_a_tokenizer_is_learnt_from_a_bounded_sample_of_compressed_text(tmp_path, monkeypatch):
    monkeypatch.setattr("sparsegate.data.tokens._TOKENIZER_SAMPLE", 5000)
    monkeypatch.setattr(Tokenizer, "train", lambda texts, vocab_size: texts)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress("\n".join(["text", *(f"{n:0100}" for n in range(999))]).encode()))
    sample = train_tokenizer([tmp_path / "a.csv.gz"], 300)
    assert list(map(int, sample)) == list(range(0, 999, 16))


def corpus_of(folder, data, context, valid_tokens=10_000, tokenizer=BYTES):
    Corpus.write(folder, data, tokenizer, context, valid_tokens)
    return Corpus(folder, valid_tokens, tokenizer.vocab_size)


def sides(corpus, tokenizer=BYTES):
    """The scored text of each training row, and of each held-out one."""
    both = corpus.rows_of_step(0, corpus.train_rows, 0), corpus.valid_rows()
    return [[parts(tokenizer, row[1:])[1] for row in rows] for rows in both]


def test_an_epoch_reads_each_training_row_once_and_no_held_out_one(tmp_path):
    text = " ".join(map(str, range(10_000, 10_300)))
    corpus = corpus_of(tmp_path, [Text(text)], context=24, valid_tokens=100)
    count = corpus.train_rows

    def read(steps, seed):
        return [tuple(row) for step in steps for row in corpus.rows_of_step(step, 1, seed)]

    first, second, valid = read(range(count), 0), read(range(count, 2 * count), 0), set(map(tuple, corpus.valid_rows()))
    assert len(valid) == 4
    assert len(set(first)) == count
    assert sorted(first) == sorted(second)
    assert second != first != read(range(count), 1)
    assert not valid & set(first)
    assert sum(len(row) - 1 for row in [*first, *valid]) == len(text)
    assert [tuple(row) for row in corpus.rows_of_step(2, 5, 0)] == first[10:15]


def test_each_text_and_each_row_starts_with_the_beginning_of_text_token(tmp_path):
    texts = [f"Letter {n}{'!' * n}" for n in range(40)]
    corpus = corpus_of(tmp_path, map(Text, texts), context=16, tokenizer=WITH_START)
    rows = [parts(WITH_START, row) for row in [*corpus.rows_of_step(0, corpus.train_rows, 0), *corpus.valid_rows()]]
    assert all(whole.startswith("<s>") and "<s><s>" not in whole and "<end>L" not in whole for whole, _ in rows)
    assert sorted("".join(scored for _, scored in rows)) == sorted("".join(f"{text}<end>" for text in texts))


def chats(replies):
    return [Conversation(turns("Who?", reply)) for reply in replies]


def test_conversations_get_rows_of_their_own_and_a_long_one_loses_no_reply(tmp_path, caplog):
    long_reply = " ".join(map(str, range(100, 150)))
    train, valid = sides(corpus_of(tmp_path, chats(["Yes.", long_reply]), context=40))
    assert valid == [" Yes.<end>\n"]
    assert sorted("".join(train)) == sorted(f" {long_reply}<end>\n")
    assert "1 conversation(s) exceed context=40" in caplog.text


@given(st.integers(30, 90))
def test_a_long_prompt_loses_its_start_and_not_its_end(tmp_path_factory, length):
    data = [Conversation(turns("x" * length + "?", reply)) for reply in "ab"]
    (row,) = corpus_of(tmp_path_factory.mktemp("long"), data, context=32, tokenizer=WITH_START).valid_rows()
    assert parts(WITH_START, row)[0][:-7] == f"<s>{'x' * 16}?\nassistant: "


@pytest.mark.parametrize("count", [2, 5, 26])
def test_no_conversation_is_on_both_sides(tmp_path, count):
    data = [Conversation(turns(*["?", letter * 50] * 3)) for letter in ascii_uppercase[:count]]
    train, valid = (set("".join(rows)) & set(ascii_uppercase) for rows in sides(corpus_of(tmp_path, data, context=32)))
    assert len(valid) == max(1, count // 10)
    assert len(train) == count - len(valid)


@pytest.mark.parametrize("valid_tokens", [40, 10_000])
def test_no_text_is_on_both_sides_where_there_are_enough(tmp_path, valid_tokens):
    corpus = corpus_of(tmp_path, [Text(letter * 200) for letter in ascii_uppercase], 16, valid_tokens)
    train, valid = (set("".join(rows)) & set(ascii_uppercase) for rows in sides(corpus))
    assert not train & valid
    assert len(train | valid) == 26
    assert sum(len(row) - 1 for row in corpus.valid_rows()) < min(valid_tokens + 16, 520)


def test_a_few_notes_beside_one_book_are_not_all_of_the_validation(tmp_path):
    book = Text(" ".join(map(str, range(2000))))
    _, valid = sides(corpus_of(tmp_path, [book, *map(Text, ascii_uppercase)], context=16, valid_tokens=400))
    assert sum(map(str.isdigit, "".join(valid))) > 200


def test_a_repeated_conversation_is_never_on_both_sides(tmp_path):
    train, valid = sides(corpus_of(tmp_path, chats(str(10 + n % 30) for n in range(90)), context=64))
    assert (len(train), len(valid)) == (81, 3)
    assert not set(train) & set(valid)


def test_one_conversation_over_and_over_trains_with_a_note(tmp_path, caplog):
    assert list(map(len, sides(corpus_of(tmp_path, chats(["Yes."] * 5), context=64)))) == [4, 1]
    assert "All rows of the data are the same" in caplog.text


@pytest.mark.parametrize("content", ["", "The cat."])
def test_too_little_text_is_refused(tmp_path, content):
    with pytest.raises(ValueError, match="too few"):
        corpus_of(tmp_path, chunks(content), context=16)
    assert not Corpus.exists(tmp_path)


@pytest.mark.parametrize("name", ["tokens.bin", "rows.bin"])
def test_damage_is_named_by_file(tmp_path, name):
    corpus_of(tmp_path, [Text("The cat. " * 20)], context=16)
    with (tmp_path / name).open("r+b") as file:
        file.seek(8)
        file.write(b"A" * 8)
    with pytest.raises(ValueError, match=name):
        Corpus(tmp_path, 100, BYTES.vocab_size)


def test_a_long_conversation_is_counted_once_in_the_note(tmp_path, caplog):
    chats = [Conversation(turns(*[f"Words of chat {number}."] * 200)) for number in range(3)]
    Corpus.write(tmp_path / "tokens", chats, byte_tokenizer(CHATML), 16, 10)
    assert "3 conversation(s) exceed" in caplog.text
