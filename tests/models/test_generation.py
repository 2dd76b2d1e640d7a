import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sparsegate.models import Tokenizer, generate, stream_text


class Scripted(nn.Module):
    """Gives the next row of `logits` at each call, and notes what it is shown."""

    def __init__(self, logits, tokenizer=None, max_length=64):
        super().__init__()
        self.logits, self.tokenizer, self.max_length = nn.Parameter(logits), tokenizer, max_length
        self.shown = []

    def next_logits(self, ids, cache=None):
        cache = (cache or []) + ids[0].tolist()
        self.shown.append(cache)
        return self.logits[len(self.shown) - 1].expand(len(ids), -1), cache


def saying(ids, tokenizer, **settings):
    return Scripted(nn.functional.one_hot(torch.tensor(ids), tokenizer.vocab_size).float(), tokenizer, **settings)


def test_greedy_decoding_equals_the_argmax_of_full_passes(make_decoder):
    model = make_decoder()
    expected = ids = torch.randint(256, (2, 5))
    for _ in range(12):
        expected = torch.cat([expected, model(expected)[:, -1:].argmax(-1)], dim=1)
    assert torch.equal(model.generate(ids, 12), expected)
    assert torch.equal(model.generate(ids, 0), ids)


def test_a_seed_repeats_a_sample_and_leaves_the_model_and_global_generator_alone(make_decoder):
    model, ids = make_decoder("shazeer").train(), torch.tensor([[1, 2]])
    state = torch.get_rng_state()
    first, again, other = (model.generate(ids, 10, 1.0, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert model.training
    assert torch.equal(torch.get_rng_state(), state)


def test_generation_goes_on_past_the_context_from_its_latest_tokens(tokenizer):
    model = saying(list(range(3, 40)), tokenizer, max_length=8)
    assert generate(model, torch.tensor([[0, 1, 2]]), 37).tolist() == [list(range(40))]
    for newest, shown in enumerate(model.shown, start=2):
        assert 3 <= len(shown) <= 8
        assert shown == list(range(newest + 1 - len(shown), newest + 1))


def test_text_streams_in_whole_characters_and_stops_at_the_end_token(tokenizer):
    ids = [*tokenizer.encode(" 猫 sat"), tokenizer.end_ids[0], 5]
    pieces = list(stream_text(saying(ids, tokenizer), "the"))
    assert "".join(pieces) == " 猫 sat"
    assert len(pieces) == len(ids) - 2


def test_a_model_with_a_chat_template_gets_the_prompt_as_a_message(tokenizer):
    def template(messages, add_generation_prompt):
        return f"<{messages[0]['role']}>{messages[0]['content']}" + "<bot>" * add_generation_prompt

    chatty = Tokenizer(tokenizer.backend, tokenizer.end_ids, template)
    for chat, expected in [(None, "<user>hi<bot>"), (False, "hi")]:
        model = saying([7], chatty)
        list(stream_text(model, "hi", 1, chat=chat))
        assert chatty.decode(model.shown[0]) == expected


@given(st.lists(st.integers(1, 270), max_size=12), st.text(max_size=3))
def test_any_tokens_stream_as_they_decode(tokenizer, ids, prompt):
    ids = [*ids, *tokenizer.encode(".")]
    assert "".join(stream_text(saying(ids, tokenizer), prompt, len(ids))) == tokenizer.decode(ids)


def test_broken_logits_and_broken_prompts_are_refused(tokenizer):
    model = Scripted(torch.tensor([[0.0, float("nan")]]), tokenizer)
    with pytest.raises(FloatingPointError, match="not finite"):
        list(stream_text(model, "a"))
    with pytest.raises(ValueError, match="not text"):
        stream_text(model, "caf\udce9")


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        (33, {}, "33 tokens, but the model reads 32"),
        (0, {}, "at least one token"),
        (1, {"temperature": float("nan")}, "temperature=nan"),
        (1, {"top_p": 0}, "top_p=0"),
        (1, {"max_new_tokens": -1}, "negative"),
    ],
)
def test_a_bad_request_is_refused(make_decoder, length, options, message):
    with pytest.raises(ValueError, match=message):
        make_decoder().generate(torch.zeros(1, length, dtype=torch.long), **options)


def test_a_cache_past_the_free_memory_is_refused_at_once(make_decoder):
    with pytest.raises(MemoryError, match="fewer new tokens"):
        make_decoder(max_length=2**50).generate(torch.zeros(1, 1, dtype=torch.long), 2**45)
