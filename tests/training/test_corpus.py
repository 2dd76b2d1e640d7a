import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparsegate.models import IGNORE, Tokenizer
from sparsegate.training.corpus import Corpus
from sparsegate.training.text import Chat
from sparsegate.training.tokens import Batch, Windows, encode_documents

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Who sees?"},
    {"role": "assistant", "content": "(hm)The cat."},
    {"role": "user", "content": "The cat?"},
    {"role": "assistant", "content": "(so)The owl."},
]


def parts(tokenizer, tokens):
    """Return the whole text, and the part of it that is scored."""
    return tokenizer.decode([max(t, ~t) for t in tokens]), tokenizer.decode([t for t in tokens if t >= 0])


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6), st.integers(1, 9))
def test_overlapping_windows_predict_every_token_once_however_the_stream_is_cut(sizes, context):
    stream, windows = np.arange(sum(sizes), dtype=np.int32), Windows(context + 1, stride=context)
    rows = [row for piece in np.split(stream, np.cumsum(sizes)) for row in windows.add(piece)]
    rows += windows.add(stream[:0], last=True)
    assert [token for row in rows for token in row[1:]] == stream[1:].tolist()
    assert all(len(row) == context + 1 for row in rows[:-1])


def test_a_batch_shifts_pads_and_ignores():
    batch = Batch.of([np.array([~5, ~0, 7, 0]), np.array([1, 2])])
    assert batch.ids[batch.mask].tolist() == [5, 0, 7, 1]
    assert batch.targets.tolist() == [[IGNORE, 7, 0], [2, IGNORE, IGNORE]]
    assert (batch.tokens, batch.scored) == (4, 3)
    assert Batch.of([np.array([1, 2])]).mask is None


def test_only_the_replies_of_a_conversation_are_scored(tokenizer):
    (encoded,) = encode_documents([Chat(CHAT)], tokenizer)
    whole, scored = parts(tokenizer, encoded.tokens.tolist())
    assert whole == tokenizer.render_chat(CHAT)
    assert scored == " (hm)The cat.<|endoftext|>\n (so)The owl.<|endoftext|>\n"


def test_a_reply_that_the_template_later_rewrites_is_scored_as_it_was_written(tokenizer):
    def forgetful(messages, add_generation_prompt):
        texts = [m["content"] if m is messages[-1] else m["content"].split(")")[-1] for m in messages]
        turns = "".join(f"{m['role'][0]}\n{text}\n" for m, text in zip(messages, texts, strict=True))
        return turns + "a\n" * add_generation_prompt

    tokenizer = Tokenizer(tokenizer.backend, tokenizer.end_ids, forgetful)
    first, second = (parts(tokenizer, each.tokens.tolist()) for each in encode_documents([Chat(CHAT)], tokenizer))
    assert (first[1], second[1]) == ("(hm)The cat.\n", "(so)The owl.\n")
    assert "(hm)" not in second[0]


def test_an_epoch_reads_each_training_row_once_and_no_held_out_one(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text(" ".join(map(str, range(10_000, 10_300))))
    Corpus.write(tmp_path / "tokens", [tmp_path / "a.txt"], tokenizer, context=24)
    corpus = Corpus(tmp_path / "tokens", valid_tokens=100)
    count = corpus.train_rows

    def read(steps, seed):
        return [tuple(row) for step in steps for row in corpus.rows_of_step(step, 1, seed)]

    first, second, valid = read(range(count), 0), read(range(count, 2 * count), 0), set(map(tuple, corpus.valid_rows()))
    assert len(valid) == 4
    assert len(set(first)) == count
    assert sorted(first) == sorted(second)
    assert second != first != read(range(count), 1)
    assert not valid & set(first)
    assert sum(len(row) - 1 for row in [*first, *valid]) == len(tokenizer.encode((tmp_path / "a.txt").read_text()))
    assert [tuple(row) for row in corpus.rows_of_step(2, 5, 0)] == first[10:15]


def corpus_of(folder, tokenizer, replies, context):
    chats = ([CHAT[1], {"role": "assistant", "content": reply}] for reply in replies)
    (folder / "a.jsonl").write_text("\n".join(json.dumps({"messages": messages}) for messages in chats))
    Corpus.write(folder / "tokens", [folder / "a.jsonl"], tokenizer, context)
    corpus = Corpus(folder / "tokens", valid_tokens=10_000)
    sides = corpus.rows_of_step(0, corpus.train_rows, 0), corpus.valid_rows()
    return [[parts(tokenizer, row[1:].tolist())[1] for row in rows] for rows in sides]


def test_conversations_get_rows_of_their_own_and_a_long_one_loses_no_reply(tmp_path, tokenizer, caplog):
    long_reply = " ".join(map(str, range(100, 150)))
    train, valid = corpus_of(tmp_path, tokenizer, ["Yes.", long_reply], context=40)
    assert " Yes.<|endoftext|>\n" in train + valid
    assert sorted("".join(train + valid)) == sorted(f" Yes.<|endoftext|>\n {long_reply}<|endoftext|>\n")
    assert "1 conversation(s) exceed context=40" in caplog.text


def test_a_repeated_conversation_is_never_on_both_sides(tmp_path, tokenizer):
    train, valid = corpus_of(tmp_path, tokenizer, [str(n % 30) for n in range(90)], context=64)
    assert (len(train), len(set(valid))) == (81, 3)
    assert not set(train) & set(valid)


def test_one_conversation_over_and_over_trains_with_a_note(tmp_path, tokenizer, caplog):
    assert list(map(len, corpus_of(tmp_path, tokenizer, ["Yes."] * 5, context=64))) == [4, 1]
    assert "All rows of the data are the same" in caplog.text


@pytest.mark.parametrize("content", ["", "The cat."])
def test_too_little_text_is_refused(tmp_path, tokenizer, content):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(ValueError, match="too few"):
        Corpus.write(tmp_path / "tokens", [tmp_path / "a.txt"], tokenizer, context=16)
    assert not Corpus.exists(tmp_path / "tokens")
