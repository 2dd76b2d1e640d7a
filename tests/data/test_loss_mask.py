import json
from dataclasses import replace
from functools import cache
from itertools import count, groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from sparsegate.data import Encoder
from sparsegate.data.conversations import from_completion, from_turns
from tests.data.samples import CHATML, GEMMA, GLM, HARMONY, LLAMA3, MISTRAL, QWEN3, ROUNDS, byte_tokenizer, parts, turns

TEMPLATES = {"chatml": CHATML, "qwen3": QWEN3, "llama3": LLAMA3, "gemma": GEMMA, "mistral": MISTRAL}
TEMPLATES |= {"harmony": HARMONY, "glm": GLM, "rounds": ROUNDS}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
SYSTEM = {"role": "system", "content": "Be brief."}


def using_a_tool(call=CALL, content=None, **more):
    asking = {"role": "assistant", "content": content, "tool_calls": [call], **more}
    return [*turns("When?"), asking, {"role": "tool", "content": "6:40"}, {"role": "assistant", "content": "Soon."}]


def learnt(template, messages, context=4096, **row):
    """Each reply with all the text before it, the number of sequences, and the stop tokens that were found."""
    tokenizer = byte_tokenizer(template)
    encoder, pairs = Encoder(tokenizer, context), []
    sequences = list(encoder.encode([from_turns({"messages": messages, **row}, "messages", "a.jsonl, line 7")]))
    for sequence in sequences:
        before = ""
        for is_scored, tokens in groupby(sequence.tokens.tolist(), lambda token: token >= 0):
            text = parts(tokenizer, list(tokens))[0]
            pairs += [(before, text)] * is_scored
            before += text
    return pairs, len(sequences), {tokenizer.decode([each]) for each in encoder.stop_ids}


@cache
def theirs(template):
    backend = byte_tokenizer().backend
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<end>", chat_template=template)


def prompts(template, messages, **variables):
    """What transformers gives the model before each reply."""
    histories = [messages[:turn] for turn, message in enumerate(messages) if message["role"] == "assistant"]
    return theirs(template).apply_chat_template(histories, add_generation_prompt=True, tokenize=False, **variables)


@pytest.mark.parametrize(
    ("name", "reply", "sequences", "stops"),
    [
        ("chatml", "{}<stop>\n", 1, {"<stop>"}),
        ("qwen3", "<think></think>{}<stop>\n", 3, {"<stop>"}),
        ("llama3", "{}<stop>", 1, {"<stop>"}),
        ("gemma", "{}<stop>\n", 1, {"<stop>"}),
        ("mistral", " {}<end>", 3, set()),
        ("harmony", " final {}<return>", 3, {"<return>"}),
        ("glm", "\n{}<user>", 1, {"<user>"}),
        ("rounds", " {}\n<end>", 3, set()),
    ],
)
def test_each_reply_follows_the_prompt_of_transformers_and_ends_in_a_stop_token(name, reply, sequences, stops):
    messages = [SYSTEM] * (name != "gemma") + turns("Who?", "Cat.", "And?", "Owl.", "Then?", "Hen.")
    wanted = zip(prompts(TEMPLATES[name], messages), map(reply.format, ("Cat.", "Owl.", "Hen.")), strict=True)
    assert learnt(TEMPLATES[name], messages) == (list(wanted), sequences, stops)


@pytest.mark.parametrize(
    ("name", "more", "call", "stops"),
    [
        ("qwen3", {"reasoning_content": "Hm."}, '<think>Hm.</think><call>tide{"port": "Brest"}</call><stop>\n', set()),
        ("llama3", {}, '{"name": "tide", "arguments": {"port": "Brest"}}<handoff>', {"<handoff>"}),
        (
            "harmony",
            {"thinking": "Hm."},
            ' analysis Hm.<stop><turn>assistant to=tide{"port": "Brest"}<handoff>',
            {"<handoff>"},
        ),
        ("glm", {}, '\n<call>tide{"port": "Brest"}</call><tool>', {"<tool>"}),
    ],
)
def test_tools_calls_and_reasoning_reach_the_template(name, more, call, stops):
    messages = using_a_tool(**more)
    pairs, _, found = learnt(TEMPLATES[name], messages, tools=TOOLS)
    assert [prompt for prompt, _ in pairs] == prompts(TEMPLATES[name], messages, tools=TOOLS)
    assert pairs[0][1] == call
    assert found == stops | learnt(TEMPLATES[name], turns("Who?", "Cat."))[2]


@given(
    st.lists(st.sampled_from(["answer", "think", "call"]), min_size=1, max_size=7), st.sampled_from([QWEN3, HARMONY])
)
def test_any_conversation_is_learnt_as_transformers_writes_it_turn_by_turn(kinds, template):
    messages = turns("Go.")
    for number, kind in enumerate(kinds):
        reply = {"role": "assistant", "content": f"Reply {number}."}
        reply |= {"content": "", "tool_calls": [CALL]} if kind == "call" else {}
        reply |= dict.fromkeys(("thinking", "reasoning_content"), f"Hm {number}.") if kind != "answer" else {}
        messages += [reply, {"role": "tool" if kind == "call" else "user", "content": f"More {number}."}]
    pairs, *_ = learnt(template, messages[:-1])
    wholes = [
        theirs(template).apply_chat_template(messages[:end], tokenize=False) for end in range(2, len(messages), 2)
    ]
    assert [prompt for prompt, _ in pairs] == prompts(template, messages)
    assert [reply for _, reply in pairs] == [
        whole[-len(reply) :] for whole, (_, reply) in zip(wholes, pairs, strict=True)
    ]
    assert [reply.count("Hm") for _, reply in pairs] == [kind != "answer" for kind in kinds]


def test_a_template_that_numbers_its_turns_is_followed():
    template = CHATML.replace("{{ m.role }}", "{{ loop.index if m.role == 'user' else m.role }}")
    messages = turns(*"abcdefghij")
    assert learnt(template, messages)[0] == [
        (p, f"{r}<stop>\n") for p, r in zip(prompts(template, messages), "bdfhj", strict=True)
    ]


def test_a_prompt_that_opens_a_reply_otherwise_than_the_template_writes_it_does_not_hide_the_reply():
    template = CHATML.replace("assistant\n{% endif", "assistant\n[thinking]{% endif")
    pairs, sequences, _ = learnt(template, turns("Who?", "Cat.", "And?", "Owl."))
    assert ([reply for _, reply in pairs], sequences) == (["Cat.<stop>\n", "Owl.<stop>\n"], 1)


def test_the_token_that_closes_each_turn_is_an_end_token_although_the_last_has_another_after_it():
    template = CHATML.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}")
    pairs, _, stops = learnt(template, turns("Who?", "Cat."))
    assert (pairs[0][1], stops) == ("Cat.<stop>\n<end>", {"<stop>"})
    assert not learnt(CHATML.replace("<stop>", "</call>{{ eos_token }}"), turns("Who?", "Cat."))[2]


def test_the_variables_of_a_row_reach_the_template():
    pairs, *_ = learnt(QWEN3, turns("Who?", "Cat."), chat_template_kwargs={"enable_thinking": False})
    assert pairs == [(*prompts(QWEN3, turns("Who?", "Cat."), enable_thinking=False), "Cat.<stop>\n")]


def as_part(text):
    return [{"type": "text", "text": text}]


ONLY_PARTS = CHATML.replace("m.content", "m.content[0].text")
AS_PARTS = [{"type": "text", "text": "Ca"}, {"type": "text", "text": "t."}]
AS_STRING = {"type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
JOINS_ARGUMENTS = QWEN3.replace("arguments | tojson", "arguments")
TAKES_EITHER = QWEN3.replace(
    "call.function.arguments | tojson",
    "(call.function.arguments | items | map('join', '=') | join if call.function.arguments is mapping else STRING)",
)
PRINTS_STRING = TAKES_EITHER.replace("STRING", "call.function.arguments")
DROPS_STRING = TAKES_EITHER.replace("STRING", "''")
CODE = {"name": "run", "arguments": {"code": 'print("a", "b")'}}
CODE_AS_STRING = {"type": "function", "function": CODE | {"arguments": json.dumps(CODE["arguments"])}}
NOT_JSON = {"name": "tide", "arguments": "port=Brest"}
PRINTS_NULL = QWEN3.replace("m.content if m.content is string else ''", "m.content")


@pytest.mark.parametrize(
    ("template", "given", "same"),
    [
        (CHATML, turns("Who?", AS_PARTS), turns("Who?", "Cat.")),
        (QWEN3, turns(AS_PARTS, "Yes."), turns("Cat.", "Yes.")),
        (MISTRAL, turns("Who?", AS_PARTS), turns("Who?", "Cat.")),
        (GEMMA, turns("Who?", AS_PARTS), turns("Who?", "Ca|t.")),
        (QWEN3, using_a_tool(AS_STRING), using_a_tool()),
        (QWEN3, using_a_tool(CALL["function"]), using_a_tool()),
        (JOINS_ARGUMENTS, using_a_tool(), using_a_tool(AS_STRING)),
        (PRINTS_STRING, using_a_tool(AS_STRING), using_a_tool()),
        (DROPS_STRING, using_a_tool(AS_STRING), using_a_tool()),
        (ONLY_PARTS, turns("Who?", AS_PARTS), turns(as_part("Who?"), as_part("Cat."))),
        (QWEN3.replace("arguments | tojson", "arguments | string"), using_a_tool(CODE), using_a_tool(CODE_AS_STRING)),
        (PRINTS_NULL, using_a_tool(), using_a_tool(content="")),
        (QWEN3, using_a_tool(thinking="Hm."), using_a_tool(reasoning_content="Hm.")),
        (QWEN3, [SYSTEM | {"role": "developer"}, *turns("Who?", "Cat.")], [SYSTEM, *turns("Who?", "Cat.")]),
    ],
    ids=count(),
)
def test_data_takes_the_form_that_the_template_reads(template, given, same):
    pairs, *_ = learnt(template, given)
    assert pairs == learnt(template, same)[0]
    assert [prompt for prompt, _ in pairs] == prompts(template, same)


DROPS_REASONING = CHATML.replace("m.content", "m.content.split('</think>')[-1]")


@pytest.mark.parametrize(
    ("template", "messages", "row", "fault"),
    [
        (CHATML, turns("Who?", "Cat."), {"tools": TOOLS}, "leaves out the tools"),
        (CHATML, turns("Who?", "Cat."), {"documents": [{"text": "Cats."}]}, "leaves out the documents"),
        (JOINS_ARGUMENTS.replace("if tools", "if false"), using_a_tool(AS_STRING), {"tools": TOOLS}, "out the tools"),
        (CHATML, using_a_tool(), {}, "leaves out a tool call of message 2"),
        (LLAMA3, using_a_tool(content="Let me see."), {}, "leaves out the content of message 2"),
        (LLAMA3, using_a_tool(tool_calls=[CALL, CALL]), {}, "leaves out a tool call"),
        (DROPS_STRING, using_a_tool(NOT_JSON), {}, "leaves out the arguments in message 2"),
        (GLM, using_a_tool(reasoning="Hm."), {}, "leaves out the reasoning of message 2"),
        (DROPS_REASONING, turns("Who?", "<think>Hm.</think>Cat."), {}, "leaves out the reasoning"),
        (MISTRAL, [*turns("Who?", "Cat."), SYSTEM, *turns("And?", "Owl.")], {}, r"message 3 \(system\)"),
        (GEMMA, [SYSTEM, *turns("Who?", "Cat.")], {}, "Roles must alternate"),
    ],
    ids=count(),
)
def test_what_a_template_would_drop_is_refused_by_row(template, messages, row, fault):
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 7: .*{fault}"):
        learnt(template, messages, **row)


def test_messages_that_are_not_scored_are_asked_for_or_noted(caplog):
    messages = turns("Who?", "Dog.", "No.", "Cat.")
    messages[1]["weight"] = 0
    assert [reply for _, reply in learnt(CHATML, messages)[0]] == ["Cat.<stop>\n"]
    assert not caplog.text
    assert [reply for _, reply in learnt(CHATML, turns("", "Hello.", "Who?", "Cat.", "Bye.")[1:])[0]] == [
        "Cat.<stop>\n"
    ]
    assert "line 7 opens with the assistant" in caplog.text
    assert "line 7 goes on after its last reply" in caplog.text


def test_a_greeting_after_the_system_message_is_scored_if_the_template_has_a_prompt_for_it(caplog):
    messages = [SYSTEM, *turns("", "Hello.", "Who?", "Cat.")[1:]]
    assert [reply for _, reply in learnt(CHATML, messages)[0]] == ["Hello.<stop>\n", "Cat.<stop>\n"]
    assert not caplog.text
    needs_user = "{{ '' if messages | selectattr('role', 'eq', 'user') | list else raise_exception('No user.') }}"
    assert learnt(needs_user + CHATML, messages)[0] == [(prompts(CHATML, messages)[1], "Cat.<stop>\n")]
    assert "line 7 opens with the assistant" in caplog.text


def test_a_model_without_a_template_learns_everything_as_lines():
    pairs, sequences, _ = learnt(None, using_a_tool(reasoning="Hm."), tools=TOOLS)
    call = '<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>'
    assert [reply for _, reply in pairs] == [f" <think>Hm.</think>{call}<end>\n", " Soon.<end>\n"]
    assert pairs[0][0].startswith('tools: [{"type": "function"')
    assert sequences == 1


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        (None, ("<s>2 + 2 = 4<end>", " 4<end>")),
        (LLAMA3, ("<s><turn>user\n\n2 + 2 =<stop><turn>assistant\n\n4<stop>", "4<stop>")),
    ],
    ids=["plain", "chat"],
)
def test_a_completion_follows_its_prompt_as_generation_gives_it(template, wanted):
    tokenizer = byte_tokenizer(template, start=True)
    (encoded,) = Encoder(tokenizer, 64).encode([from_completion({"prompt": "2 + 2 =", "completion": " 4"}, "")])
    assert parts(tokenizer, encoded.tokens) == wanted


def test_a_tokenizer_that_cannot_end_a_reply_is_refused():
    conversation = from_turns({"messages": turns("Who?", "Cat.")}, "messages", "")
    with pytest.raises(ValueError, match="set eos_token"):
        list(Encoder(replace(byte_tokenizer(ROUNDS), end_ids=()), 64).encode([conversation]))


@pytest.mark.parametrize("name", ["chatml", "qwen3", "rounds"])
def test_the_work_grows_as_the_conversation_does(name):
    tokenizer, work = byte_tokenizer(TEMPLATES[name]), []

    def counting(messages, **variables):
        work[-1] += len(messages) ** 2  # as for a template that looks back from each message
        return tokenizer.chat_template(messages, **variables)

    for replies in (100, 500):
        work.append(0)
        conversation = from_turns({"messages": turns(*["word " * 4] * 2 * replies)}, "messages", "")
        encoded = list(Encoder(replace(tokenizer, chat_template=counting), 32).encode([conversation]))
        assert "".join(parts(tokenizer, each.tokens)[1] for each in encoded).count("word") == 4 * replies
    assert work[1] < 6 * work[0]
