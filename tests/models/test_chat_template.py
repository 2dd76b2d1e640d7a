import json
from dataclasses import replace

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from sparsegate.models import Tokenizer
from sparsegate.models.chat_template import ChatTemplate

TEMPLATE = """{{ bos_token }}{% set seen = namespace(count=0) %}
  {% if tools is none and documents is none and 'citations' not in controls %}
Year {{ strftime_now('%Y') }}, {{ dict(z='<é>', a=1) | tojson }} {{ dict.fromkeys('ab') | tojson(indent=1) }}
  {% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    <{{ message['role'] }} {{ seen.count }}>{% generation %}{{ message.content | trim + eos_token }}{% endgeneration %}

{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}
"""
MESSAGES = [{"role": role, "content": f" {{{{ a }}}} <b>{role}"} for role in ("system", "user", "assistant", "user")]


@pytest.fixture
def folder(tokenizer, tmp_path):
    backend = type(tokenizer.backend).from_str(tokenizer.backend.to_str())
    tokens = {"bos_token": "<s>", "eos_token": "<end>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **tokens).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 0]}')
    return tmp_path


def as_transformers_4_saved(folder):
    """The template in a list inside the config, a token as an object, and one that tokenizer.json lacks."""
    (folder / "chat_template.jinja").unlink()
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    config["bos_token"] = {"__type": "AddedToken", "content": "<s>"}
    config["added_tokens_decoder"] = {Tokenizer.load(folder).vocab_size: {"content": "<user", "special": True}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("age", [lambda folder: None, as_transformers_4_saved])
def test_a_conversation_gives_the_text_and_ids_of_transformers_also_after_saving(folder, age):
    age(folder)
    (folder / "again").mkdir()
    Tokenizer.load(folder).save(folder / "again")
    theirs = AutoTokenizer.from_pretrained(folder)
    for ours in map(Tokenizer.load, (folder, folder / "again")):
        assert ours.end_ids == (theirs.eos_token_id, 7, 0)
        for prompt in (False, True):
            text = ours.render_chat(MESSAGES, add_generation_prompt=prompt)
            assert text == theirs.apply_chat_template(MESSAGES, add_generation_prompt=prompt, tokenize=False)
            assert ours.encode(text) == theirs.apply_chat_template(MESSAGES, add_generation_prompt=prompt).input_ids


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate.') }}", "Roles must alternate"),
        ("{% for %}", "Expected an expression"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ namespace(_private=1) }}", "may not hold"),
    ],
)
def test_a_template_that_refuses_or_oversteps_gives_a_plain_error(source, message):
    with pytest.raises(ValueError, match=message):
        ChatTemplate(source)(MESSAGES)


@pytest.mark.parametrize("content", ["m.content[0].text", "m.content | map(attribute='text') | map('trim') | join"])
def test_a_template_that_takes_only_parts_is_given_a_string_as_one(content):
    template = ChatTemplate("{% for m in messages %}[{{ " + content + " }}]{% endfor %}")
    assert template([{"role": "user", "content": "Who?"}]) == "[Who?]"


def test_a_template_that_was_replaced_is_the_one_that_is_saved(folder):
    as_transformers_4_saved(folder)
    (folder / "again").mkdir()
    replace(Tokenizer.load(folder), chat_template=ChatTemplate("plain", tool_use="armed")).save(folder / "again")
    theirs = AutoTokenizer.from_pretrained(folder / "again")
    for tools, text in ((None, "plain"), ([{"name": "tide"}], "armed")):
        assert theirs.apply_chat_template(MESSAGES, tools=tools, tokenize=False) == text
        assert Tokenizer.load(folder / "again").render_chat(MESSAGES, tools=tools) == text
