"""A conversation in a chat template, with nothing that it holds left out or garbled.

Templates differ in the form that they take of the same data, and say nothing when they get another: they print a
Python list, or "None", or skip a message. So each form is tried, with a marker in every field that must be shown.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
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
        opening: the messages before the assistant's first that has a prompt. Any stretch that starts with a reply can
            follow them.
        turns: the indices of the replies after the opening.
    """

    def __init__(self, conversation: Conversation, tokenizer: Tokenizer) -> None:
        self.messages, self._variables, self._tokenizer = conversation.messages, conversation.variables, tokenizer
        first, *later = (turn for turn, message in enumerate(self.messages) if turn and message["role"] == "assistant")
        if later and not self._has_prompt(self.messages[:first]):
            first = later[0]
        self.opening = self.messages[:first]
        self.turns = [turn for turn, message in enumerate(self.messages) if turn >= first and is_reply(message)]

    def _has_prompt(self, messages: Messages) -> bool:
        """Some templates write no prompt for a greeting after the system message, since no user has spoken."""
        with suppress(ValueError):
            return bool(self.prompt(messages))
        return False

    def text(self, messages: Messages) -> str:
        return self._tokenizer.render_chat(messages, **self._variables)

    def prompt(self, messages: Messages) -> str:
        return self._tokenizer.render_chat(messages, add_generation_prompt=True, **self._variables)


def fit(conversation: Conversation, tokenizer: Tokenizer) -> Renderer:
    """Choose the form of the conversation that the template shows whole and garbles least, or refuse it."""
    shown, refusals = [], []
    for form in _forms(conversation):
        try:
            shown.append((form, _count_garbled(form, tokenizer)))
        except ValueError as error:
            refusals.append(error)
    if not shown:
        raise next((each for each in refusals[::-1] if isinstance(each, _LeftOutError)), refusals[0])
    best, _ = min(shown, key=lambda each: each[1])
    return Renderer(best, tokenizer)


def _forms(conversation: Conversation) -> Iterator[Conversation]:
    """Yield the conversation with arguments as objects, which transformers asks for, and then as strings of JSON.

    Each comes with its content as given, and then as plain strings.
    """
    seen = []
    for arguments in (parsed, _dumped):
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


def _count_garbled(conversation: Conversation, tokenizer: Tokenizer) -> int:
    """Render the conversation with its markers, and refuse it if the model would never see one of them."""
    marks = _Marks()
    render = Renderer(marks.conversation(conversation), tokenizer)
    missing, garbled = set(range(len(marks.fields))), 0
    # Turn by turn, since a template may show a field only while its turn is the last, as many do with reasoning.
    for start, turn in pairwise([len(render.opening), *render.turns]):
        history = [*render.opening, *render.messages[start:turn]]
        seen = render.prompt(history) + render.text([*history, render.messages[turn]])
        missing.difference_update(map(int, _MARKER.findall(seen)))
        garbled += len(_GARBLED.findall(seen))
    if missing:
        raise _LeftOutError(
            f"The model's chat template leaves out {marks.fields[min(missing)]}. Remove that from the data, or give "
            "the model a chat_template.jinja that shows it."
        )
    return garbled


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
        marked = _with_calls(marked, "name", lambda name: self._text(name, f"a tool call of {which}"))
        return _with_calls(marked, "arguments", lambda value: self._arguments(value, f"the arguments in {which}"))

    def _arguments(self, arguments: Any, field: str) -> Any:
        """Keep the form but not the values, whose own quotes would count as garbled."""
        if isinstance(values := parsed(arguments), dict):
            marked = {name: self._text("value", field) for name in values}
            return _dumped(marked) if isinstance(arguments, str) else marked
        return self._text(arguments, field) if isinstance(arguments, str) else arguments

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
