import dataclasses

import pytest
import torch

from sparsegate.models import Chat, Engine, Tokenizer, generate, stream_batch, stream_text
from tests.models.builders import Opaque, Scripted

PROMPTS = ["the cat sat on the mat", "a", "the dog", "the mat", "and the dog sat"]


@pytest.fixture(params=["decoder", "opaque"])
def make_model(request, make_decoder):
    def make(end_ids=(), **settings):
        model = make_decoder(**settings)
        model.tokenizer = dataclasses.replace(model.tokenizer, end_ids=tuple(end_ids))
        return model if request.param == "decoder" else Opaque(model)

    return make


def test_greedy_decoding_equals_the_argmax_of_full_passes(make_model):
    model = make_model()
    expected = ids = torch.randint(256, (2, 5))
    for _ in range(12):
        expected = torch.cat([expected, model(expected)[:, -1:].argmax(-1)], dim=1)
    assert torch.equal(generate(model, ids, 12), expected)
    assert torch.equal(generate(model, ids, 0), ids)


def test_a_seed_repeats_a_sample_and_leaves_the_model_and_global_generator_alone(make_decoder):
    model, ids = make_decoder("shazeer").train(), torch.tensor([[1, 2], [1, 2]])
    state = torch.get_rng_state()
    first, again, other = (model.generate(ids, 10, 1.0, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not torch.equal(*first), "a repeated prompt draws other numbers"
    assert model.training
    assert torch.equal(torch.get_rng_state(), state)


def test_at_the_end_of_the_context_a_reply_stops_and_says_so(make_model, caplog):
    model = make_model()
    replies = stream_batch(model, [[1] * 30, [1] * 32], 5)
    replies.finish()
    assert ([len(ids) for ids in replies.ids], replies.finish_reasons) == ([2, 0], ["length"] * 2)
    assert generate(model, torch.tensor([[1, 2]]), 99).shape == (1, 32)
    assert caplog.text.count("end of the model's context of 32 tokens") == 3


def test_the_models_generation_config_is_honoured(make_decoder):
    model = make_decoder()
    usual = stream_text(model, "the", 1)
    usual.finish()
    model.tokenizer = dataclasses.replace(model.tokenizer, sampling={"suppress_tokens": usual.ids, "top_k": 1})
    greedy, sampled = (stream_text(model, "the", 9, temperature) for temperature in (0, 1))
    assert greedy.finish() == sampled.finish()
    assert usual.ids[0] not in greedy.ids


def test_a_model_with_a_chat_template_gets_the_prompt_as_a_message(tokenizer):
    def template(messages, add_generation_prompt):
        return f"<{messages[0]['role']}>{messages[0]['content']}" + "<bot>" * add_generation_prompt

    chatty = Tokenizer(tokenizer.backend, tokenizer.end_ids, template)
    for chat, expected in [(None, "<user>hi<bot>"), (False, "hi")]:
        model = Scripted([7], chatty)
        list(stream_text(model, "hi", 1, chat=chat))
        assert chatty.decode(model.shown[0]) == expected


def test_broken_logits_and_broken_prompts_are_refused(tokenizer):
    model = Scripted([7], tokenizer)
    model.logits.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="not finite"):
        list(stream_text(model, "a"))
    with pytest.raises(ValueError, match="not text"):
        stream_text(model, "caf\udce9")


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1, "top_p": 0.9, "seed": 5}])
def test_each_prompt_of_a_batch_gets_what_it_gets_alone(make_model, options):
    model = make_model(max_length=50)
    endless = stream_batch(model, PROMPTS, 24, **options)
    endless.finish()
    # Whatever weights this torch drew, the first prompt never meets an end and others do.
    ends = set().union(*(ids[2:-1] for ids in endless.ids)) - set(endless.ids[0])
    model.tokenizer = dataclasses.replace(model.tokenizer, end_ids=tuple(sorted(ends)))
    alone = [stream_text(model, prompt, 24, **options) for prompt in PROMPTS]
    replies = stream_batch(model, PROMPTS, 24, **options)
    assert replies.finish() == [reply.finish() for reply in alone]
    assert replies.ids == [reply.ids for reply in alone]
    assert set(replies.finish_reasons) == {"stop", "length"}


def test_speed_counts_the_prompts_and_the_later_tokens(make_model):
    replies = stream_batch(make_model(), [[1, 2, 3], [4]], 5)
    replies.finish()
    assert (replies.speed.prefill_tokens, replies.speed.decode_tokens) == (4, 8)
    assert replies.speed.decode_tokens_per_second == 8 / replies.speed.decode_seconds


def test_a_stream_runs_only_while_it_is_read_and_frees_its_state_when_dropped(make_decoder):
    model = make_decoder()
    waiting = stream_text(model, "the cat", 9, min_new_tokens=9)
    next(waiting)
    stream_text(model, "a", 9).finish()
    assert (len(waiting.ids), waiting.finish_reason) == (1, None)
    del waiting
    Engine.of(model).clear_prefixes()
    assert Engine.of(model).cache.nbytes == 0


def fresh_reply(model, messages, count):
    Engine.of(model).clear_prefixes()
    ids = model.tokenizer.encode(model.tokenizer.render_chat(messages, add_generation_prompt=True))
    return stream_batch(model, [ids], count).finish()[0], len(ids)


def test_a_chat_replies_as_if_it_read_everything_again(make_model):
    model = make_model(max_length=300)
    chat = Chat(model, 6, system="be brief")
    texts = [chat.send(message).finish() for message in PROMPTS[:3]]
    assert chat.messages[-2:] == [{"role": "user", "content": PROMPTS[2]}, {"role": "assistant", "content": texts[2]}]
    assert texts == [fresh_reply(model, chat.messages[:stop], 6)[0] for stop in (2, 4, 6)]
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
    assert (first.finish(), first.finish_reason) == (begun, "abort")
    assert second.finish() == fresh_reply(model, chat.messages[:-1], 8)[0]


@pytest.mark.parametrize(
    ("reply", "fields"),
    [
        (
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>OK",
            {"thinking": "Hm.", "content": "OK"},
        ),
        ("<|channel|>analysis<|message|>Cut o", {"thinking": "Cut o", "content": ""}),
        ("<|channel|>fin", {"content": ""}),
    ],
)
def test_a_chat_keeps_the_channels_of_a_reply_as_the_fields_of_its_message(tokenizer, reply, fields):
    chat = Chat(Scripted(tokenizer.encode(reply), tokenizer), 150)
    chat.send("a").finish()
    assert chat.messages[-1] == {"role": "assistant", **fields}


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
