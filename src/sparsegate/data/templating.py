"""A conversation in a chat template, with nothing that it holds left out or garbled.

Templates differ in the form that they take of the same data, and say nothing when they get another: they print a
Python list, or "None", or skip a message. So each form is tried, with a marker in every field that must be shown.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from sparsegate.data.conversations import REASONING_KEYS, Conversation, Message, is_reply, parsed, text_of
from sparsegate.models.tokenizer import Messages, Tokenizer

_MARKER = re.compile(r"@@(\d+)@@")
# What a template prints of a value in a form that it does not expect: a Python literal, parts as JSON, or JSON twice.
_GARBLED = re.compile(r"""None|\{'|"type": "text"|\\"|"\{""")


class _LeftOutError(ValueError):
    """The template takes a form of the conversation, but does not show all of it."""


class Renderer:
    """Writes parts of one conversation.

    Attributes:
        turns: the indices of the replies that have a prompt.
        opening: the messages before the assistant's first. Any stretch that starts with a reply can follow them.
    """

    def __init__(self, conversation: Conversation, tokenizer: Tokenizer) -> None:
        self.messages, self._variables, self._tokenizer = conversation.messages, conversation.variables, tokenizer
        self.turns = [turn for turn, message in enumerate(self.messages) if turn and is_reply(message)]
        first = next(turn for turn, message in enumerate(self.messages) if turn and message["role"] == "assistant")
        self.opening = self.messages[:first]

    def text(self, messages: Messages) -> str:
        return self._tokenizer.render_chat(messages, **self._variables)

    def prompt(self, messages: Messages) -> str:
        return self._tokenizer.render_chat(messages, add_generation_prompt=True, **self._variables)


def fit(conversation: Conversation, tokenizer: Tokenizer) -> Renderer:
    """Choose the form of the conversation that the template shows whole and garbles least, or refuse it."""
    shown, refusals = [], []
    for form in _forms(conversation):
        try:
            text = _render_marked(form, tokenizer)
        except ValueError as error:
            refusals.append(error)
        else:
            shown.append((form, len(_GARBLED.findall(text))))
    if not shown:
        raise next((each for each in refusals[::-1] if isinstance(each, _LeftOutError)), refusals[0])
    best, _ = min(shown, key=lambda each: each[1])
    return Renderer(best, tokenizer)


def _forms(conversation: Conversation) -> Iterator[Conversation]:
    """Yield the conversation as given; then with plain strings as content, and with arguments parsed or dumped."""
    seen = []
    for arguments in (lambda value: value, parsed, _dumped):
        messages = [_with_calls(message, "arguments", arguments) for message in conversation.messages]
        for form in (messages, [_plain(message) for message in messages]):
            if form not in seen:
                seen.append(form)
                yield replace(conversation, messages=form)


def _dumped(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _plain(message: Message) -> Message:
    role = "system" if message["role"] == "developer" else message["role"]
    return message | {"role": role, "content": text_of(message["content"])}


def _with_calls(message: Message, key: str, change: Callable[[Any], Any]) -> Message:
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [_with_function(call, key, change) for call in message["tool_calls"]]}


def _with_function(call: Message, key: str, change: Callable[[Any], Any]) -> Message:
    return call | {"function": call["function"] | {key: change(call["function"].get(key, {}))}}


def _render_marked(conversation: Conversation, tokenizer: Tokenizer) -> str:
    """Render the conversation with its markers, and refuse it if the model would never see one of them."""
    marks = _Marks()
    render = Renderer(marks.conversation(conversation), tokenizer)
    whole = render.text(render.messages)
    missing = set(range(len(marks.fields))).difference(map(int, _MARKER.findall(whole)))
    # A template may show a field only while its turn is the last, as many do with reasoning.
    for start, turn in pairwise([len(render.opening), *render.turns]):
        if missing:
            history = [*render.opening, *render.messages[start:turn]]
            seen = render.prompt(history) + render.text([*history, render.messages[turn]])
            missing.difference_update(map(int, _MARKER.findall(seen)))
    if missing:
        raise _LeftOutError(
            f"The model's chat template leaves out {marks.fields[min(missing)]}. Remove that from the data, or give "
            "the model a chat_template.jinja that shows it."
        )
    return whole


class _Marks:
    """Puts a numbered marker after each text of a conversation. `fields` describes them."""

    def __init__(self) -> None:
        self.fields: list[str] = []

    def conversation(self, conversation: Conversation) -> Conversation:
        variables = dict(conversation.variables)
        if isinstance(tools := variables.get("tools"), list):
            variables["tools"] = [self._values(tool, "name", "the tools") for tool in tools]
        if isinstance(documents := variables.get("documents"), list):
            variables["documents"] = [self._values(document, "text", "the documents") for document in documents]
        messages = [self._message(message, number) for number, message in enumerate(conversation.messages, start=1)]
        return replace(conversation, messages=messages, variables=variables)

    def _message(self, message: Message, number: int) -> Message:
        which = f"message {number} ({message['role']})"
        marked = self._values(message, "content", f"the content of {which}")
        if isinstance(message["content"], list):
            marked["content"] = [self._values(part, "text", f"a part of {which}") for part in message["content"]]
        if is_reply(message) and (reasoning := message.get(REASONING_KEYS[0])):
            marked |= dict.fromkeys(REASONING_KEYS, self._text(reasoning, f"the reasoning of {which}"))
        elif is_reply(message) and isinstance(content := marked["content"], str):
            thought, end, answer = content.partition("</think>")
            if end and thought.replace("<think>", "").strip():
                marked["content"] = self._text(thought, f"the reasoning of {which}") + end + answer
        return _with_calls(marked, "name", lambda name: self._text(name, f"a tool call of {which}"))

    def _values(self, item: Any, key: str, field: str) -> Any:
        """Mark `key` in an object, or in the function that it wraps."""
        if not isinstance(item, dict):
            return item
        if key not in item and "function" in item:
            return item | {"function": self._values(item["function"], key, field)}
        return item | ({key: self._text(item[key], field)} if isinstance(item.get(key), str) else {})

    def _text(self, text: str, field: str) -> str:
        if not text or text.isspace():
            return text
        self.fields.append(field)
        return f"{text}@@{len(self.fields) - 1}@@"
