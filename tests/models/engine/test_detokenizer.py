import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, normalizers

from sparsegate.models import Tokenizer, stream_batch, stream_text
from tests.models.builders import Scripted


def with_byte_fallback():
    """As Llama 2, Mixtral and Gemma have."""
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return Tokenizer(backend, (0,))


TOKENIZERS = {"byte-level": Tokenizer.train(["a b ab a€"] * 4, 262), "byte fallback": with_byte_fallback()}


@st.composite
def replies(draw, tokenizer):
    """Whole characters, their stray bytes, and any other token."""
    usual = [tokenizer.encode(text) for text in ("a", "b", " a", "\n", "€", "猫")]
    stray = [[token] for ids in usual for token in ids]
    runs = draw(st.lists(st.sampled_from(usual + stray) | st.tuples(st.integers(1, 260)), max_size=10))
    return [token for run in runs for token in run]


@pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)
@settings(max_examples=120)
@given(st.data(), st.booleans(), st.lists(st.sampled_from(["ab", "a a", "\n", "€a", "b"]), max_size=2))
def test_a_stream_is_the_decoding_of_its_tokens_up_to_the_first_stop(tokenizer, data, ends_itself, stops):
    ids = data.draw(replies(tokenizer))
    reply = stream_text(Scripted(ids, tokenizer), "a", len(ids) + ends_itself, chat=True, stop=stops)
    streamed, whole = "".join(reply), tokenizer.decode(reply.ids)
    found = [whole.index(stop) for stop in stops if stop in whole]
    assert streamed == reply.text == whole[: min(found, default=None)]
    assert reply.finish_reason == ("stop" if found or ends_itself else "length")
    assert reply.ids == (ids[: len(reply.ids)] if found else ids)
    assert not any(stop in tokenizer.decode(reply.ids[:-1]) for stop in stops)


def test_text_streams_in_whole_characters_and_stops_at_the_end_token():
    tokenizer = TOKENIZERS["byte-level"]
    assert list(stream_text(Scripted([*tokenizer.encode("猫b"), 0, 5], tokenizer), "a")) == ["", "", "猫", "b"]


@pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)
def test_a_continuation_keeps_its_first_space_and_gets_no_byte_of_the_prompt(tokenizer):
    model = Scripted(
        [token for token in tokenizer.encode("b a") if tokenizer.decode([token]) not in ("b", "")], tokenizer
    )
    assert stream_batch(model, [tokenizer.encode("b猫")[:-1], "b\n"]).finish() == [" a", " a"]
