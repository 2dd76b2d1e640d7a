import dataclasses

import pytest
from torch import nn

from sparsegate.models import Chat, stream_batch, stream_text

PROMPTS = ["the cat sat on the mat", "a", "the dog", "the mat", "and the dog sat"]


class Opaque(nn.Module):
    """A model that offers `next_logits` alone, as a transformers model does."""

    def __init__(self, decoder):
        super().__init__()
        self.decoder, self.tokenizer, self.max_length = decoder, decoder.tokenizer, decoder.max_length
        self.next_logits = decoder.next_logits


@pytest.fixture(params=["decoder", "opaque"])
def make_model(request, make_decoder):
    def make(end_ids=(), **settings):
        model = make_decoder(**settings)
        model.tokenizer = dataclasses.replace(model.tokenizer, end_ids=tuple(end_ids))
        return model if request.param == "decoder" else Opaque(model)

    return make


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1, "top_p": 0.9, "seed": 5}])
def test_each_prompt_of_a_batch_gets_what_it_gets_alone(make_model, options):
    model = make_model(max_length=20)
    endless = stream_batch(model, PROMPTS, 24, **options)
    endless.finish()
    # Whatever weights this torch drew, the first prompt never meets an end and others do.
    ends = set().union(*(ids[2:-1] for ids in endless.ids)) - set(endless.ids[0])
    model.tokenizer = dataclasses.replace(model.tokenizer, end_ids=tuple(sorted(ends)))
    alone = [stream_text(model, prompt, 24, **options) for prompt in PROMPTS]
    replies = stream_batch(model, PROMPTS, 24, **options)
    assert replies.finish() == [reply.finish() for reply in alone]
    assert replies.ids == [reply.ids for reply in alone]
    lengths = {len(ids) for ids in replies.ids}
    assert len(lengths) > 1, "some stop early"
    assert max(lengths) > 19, "and some outgrow the context"


def test_speed_counts_the_prompts_and_the_later_tokens(make_model):
    replies = stream_batch(make_model(), [[1, 2, 3], [4]], 5)
    replies.finish()
    assert (replies.speed.prefill_tokens, replies.speed.decode_tokens) == (4, 8)
    assert replies.speed.decode_tokens_per_second == 8 / replies.speed.decode_seconds


def fresh_reply(model, messages, count):
    ids = model.tokenizer.encode(model.tokenizer.render_chat(messages, add_generation_prompt=True))
    return stream_batch(model, [ids], count).finish()[0], len(ids)


def test_a_chat_replies_as_if_it_read_everything_again(make_model):
    model = make_model(max_length=300)
    chat = Chat(model, 6, system="be brief")
    for message in PROMPTS[:3]:
        text = chat.send(message).finish()
        assert chat.messages[-2:] == [{"role": "user", "content": message}, {"role": "assistant", "content": text}]
        assert text == fresh_reply(model, chat.messages[:-1], 6)[0]
    chat.messages = chat.messages[:1]
    assert chat.send("the end").finish() == fresh_reply(model, chat.messages[:-1], 6)[0]


def test_a_turn_reads_only_what_is_new(make_model):
    model = make_model(max_length=300)
    chat = Chat(model, 1)
    first = chat.send(PROMPTS[0])
    first.finish()
    chat.messages = [chat.messages[0], {"role": "assistant", "content": "yes"}]
    second = chat.send("a")
    second.finish()
    text, length = fresh_reply(model, chat.messages[:-1], 1)
    assert (second.text, second.speed.prefill_tokens) == (text, length - first.speed.prefill_tokens)


def test_a_new_message_ends_the_reply_before_and_a_refused_one_changes_nothing(make_model):
    model = make_model(max_length=120)
    chat = Chat(model, 8)
    first = chat.send("the cat")
    begun = next(first) + next(first)
    with pytest.raises(ValueError, match="start a new chat"):
        chat.send("z" * 200)
    assert chat.messages[1:] == [{"role": "assistant", "content": begun}]
    second = chat.send("the dog")
    assert first.finish() == begun
    assert second.finish() == fresh_reply(model, chat.messages[:-1], 8)[0]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("abc", {}, "not a list"),
        ([], {}, "not a list"),
        ([[1], []], {}, "empty"),
        (["a"], {"chat": False, "system": ""}, "system"),
    ],
)
def test_a_bad_batch_is_refused(make_decoder, prompts, options, message):
    with pytest.raises(ValueError, match=message):
        stream_batch(make_decoder(), prompts, **options)
