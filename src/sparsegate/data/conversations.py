"""Conversations in the layouts of OpenAI, ShareGPT, Alpaca and prompt/completion, as messages for a chat template."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Templates differ in which they read, so a message gets all."""

_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_VARIABLES = ("enable_thinking", "reasoning_effort")


@dataclass(frozen=True)
class Conversation:
    """Messages in the form that transformers' chat templates take.

    Attributes:
        variables: what else the template is given, such as `tools`.
        origin: the file and the row, for messages.
        is_completion: whether it is a prompt and its continuation, which a model without a template reads as they are.
    """

    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)
    origin: str = field(default="The conversation", compare=False)
    is_completion: bool = False


def is_reply(message: Message) -> bool:
    """Whether a message is to be learnt. OpenAI's layout gives the weight 0 to those that are only to be read."""
    return message["role"] == "assistant" and message.get("weight") != 0


def text_of(content: str | list[Message] | None) -> str:
    return "".join(part["text"] for part in content) if isinstance(content, list) else content or ""


def holds_turns(value: Any) -> bool:
    items = parsed(value)
    first = parsed(items[0]) if isinstance(items, list) and items else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def from_turns(row: Mapping[str, Any], column: str, origin: str) -> Conversation:
    return _conversation(row, _objects(row[column], column), origin)


def from_alpaca(row: Mapping[str, Any], origin: str) -> Conversation:
    parts = [_string(row, name) for name in ("instruction", "input") if row.get(name)]
    history = parsed(row.get("history")) or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise ValueError(f"history={history!r:.60} is not a list of [prompt, reply] pairs.")
    pairs = [*history, ["\n\n".join(parts), row["output"]]]
    return _conversation(row, [turn for pair in pairs for turn in _exchange(*pair)], origin)


def from_completion(row: Mapping[str, Any], origin: str) -> Conversation:
    if isinstance(row["prompt"], list):
        prompt = [turn | {"weight": 0} for turn in _objects(row["prompt"], "prompt")]
        is_turns = isinstance(row["completion"], list)
        completion = _objects(row["completion"], "completion") if is_turns else _exchange("", row["completion"])[1:]
        return _conversation(row, prompt + completion, origin)
    turns = _exchange(_string(row, "prompt"), _string(row, "completion"))
    return _conversation(row, turns, origin, is_completion=True)


def parsed(value: Any) -> Any:
    """A list or an object, also where it is stored as a string of JSON, as tables and OpenAI's tool calls have it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return from_json(value)
    return value


def _exchange(prompt: Any, reply: Any) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def _string(row: Mapping[str, Any], name: str) -> str:
    if not isinstance(value := row[name], str):
        raise ValueError(f"{name}={value!r:.60} is not a string.")
    return value


def _objects(value: Any, name: str) -> list[Message]:
    value = parsed(value)
    items = [parsed(each) for each in value] if isinstance(value, list) else [value]
    if not all(isinstance(each, dict) for each in items):
        raise ValueError(f"{name}={value!r:.60} is not a list of objects.")
    return items


def _conversation(
    row: Mapping[str, Any], turns: list[Message], origin: str, *, is_completion: bool = False
) -> Conversation:
    messages = [_message(turn, number) for number, turn in enumerate(turns, start=1)]
    if not any(map(is_reply, messages[1:])):
        raise ValueError('No reply has the role "assistant", so there is nothing to learn.')
    if row.get("system") and messages[0] != (system := {"role": "system", "content": _string(row, "system")}):
        messages.insert(0, system)

    variables = {name: row[name] for name in _VARIABLES if row.get(name) not in (None, "")}
    for stated in _objects(row.get("chat_template_kwargs") or [], "chat_template_kwargs"):
        variables |= {
            name: value for name, value in stated.items() if name not in ("messages", "add_generation_prompt")
        }
    if tools := _objects(row.get("tools") or row.get("functions") or [], "tools"):
        variables["tools"] = [_as_function(tool, "a tool") for tool in tools]
    if documents := parsed(row.get("documents")):
        variables["documents"] = documents
    return Conversation(messages, variables, origin, is_completion and len(messages) == 2 and not variables)


def _message(turn: Message, number: int) -> Message:
    message = {key: value for key, value in turn.items() if value is not None}
    stated = message.pop("role", None) or message.pop("from", None)
    if (name := str(stated).strip().lower()) not in _ROLES:
        raise ValueError(f"Message {number} has the role {stated!r:.60}; rename it to system, user, assistant or tool.")
    content = next((message.pop(key) for key in ("content", "value", "refusal") if key in message), None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if name == "function_call":
        content, calls = None, content
    if calls and (listed := _objects(calls, "tool_calls")):
        message["tool_calls"] = [_as_function(call, f"a tool call of message {number}") for call in listed]
    if key := next((key for key in REASONING_KEYS if message.get(key)), None):
        message |= dict.fromkeys(REASONING_KEYS, _string(message, key))
    if content is None and not (key or "tool_calls" in message):
        raise ValueError(f"Message {number} has no content, tool calls or reasoning.")
    return {"role": _ROLES[name], "content": _content(content, _ROLES[name], number), **message}


def _content(content: Any, role: str, number: int) -> str | list[Message] | None:
    if content is None or isinstance(content, str):
        return content
    if isinstance(content, list):
        parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
        if all(map(_is_text_part, parts)):
            return [part | {"type": "text"} for part in parts]
    if role == "tool":  # a result that was left as an object
        return json.dumps(content, ensure_ascii=False, default=str)
    raise ValueError(f"The content of message {number}, {content!r:.80}, is not text; only text can be learnt.")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)


def _as_function(stated: Message, what: str) -> Message:
    """A tool or a call in OpenAI's envelope, which some data leaves out."""
    if "function" not in stated:
        outer: Message = {key: stated[key] for key in ("type", "id") if key in stated}
        stated = {"type": "function", **outer, "function": {k: v for k, v in stated.items() if k not in outer}}
    if not (isinstance(stated["function"], dict) and isinstance(stated["function"].get("name"), str)):
        raise ValueError(f"The function of {what} has no name: {stated['function']!r:.60}.")
    return stated
