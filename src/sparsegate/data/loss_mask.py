"""Which characters of a conversation's text the model is to learn.

A reply is what the template adds after the prompt for it, and ends with a token on which generation stops. Replies
share one sequence for as long as the template leaves earlier turns as they were. Where it rewrites them (it drops old
reasoning, say), a reply starts a new sequence, with the prompt that the model would have seen.

Rendering the whole history for each reply would take quadratic time. So a turn is rendered after the opening alone, and
one rendering of each sequence confirms the result. A sequence ends after several rows, since some templates themselves
take quadratic time.
"""

import logging
import operator
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import NamedTuple

from sparsegate.data.conversations import Conversation, Message, is_reply
from sparsegate.data.templating import Renderer, fit
from sparsegate.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MARK = "@@@@"
_CHARACTERS_PER_TOKEN = 8
"""Twice the usual, to bound how much history can fit in a row."""
_ROWS_PER_SEQUENCE = 8
_LONGEST_TOKEN = 256


class MaskedText(NamedTuple):
    """A sequence's text, and the character ranges of its replies."""

    text: str
    spans: list[tuple[int, int]]


class _Step(NamedTuple):
    """A reply, and what follows it up to the next."""

    reply: str
    after: str


class LossMasker:
    """Finds replies in one tokenizer's template, for rows of `context` tokens.

    Attributes:
        stop_ids: the tokens to add to the tokenizer's end tokens, for generation to stop after the replies so far.
    """

    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self.stop_ids: set[int] = set()
        self._tokenizer, self._reach = tokenizer, _CHARACTERS_PER_TOKEN * context
        self._ends = tuple(text for each in tokenizer.end_ids if (text := tokenizer.decode([each]).strip()))
        self._added = tokenizer.backend.get_added_tokens_decoder()
        self._probes: dict[bool, _Step] = {}
        self._notes: set[str] = set()

    def sequences(self, conversation: Conversation) -> Iterator[MaskedText]:
        try:
            yield from self._sequences(conversation)
        except ValueError as error:
            raise ValueError(f"{conversation.origin}: {error}") from None

    def _sequences(self, conversation: Conversation) -> Iterator[MaskedText]:
        if conversation.is_completion and self._tokenizer.chat_template is None:
            prompt, completion = (message["content"] for message in conversation.messages)
            prompt = self._tokenizer.decode(self._tokenizer.start_ids) + prompt
            text = prompt + completion + self._end_of_text()
            yield MaskedText(text, [(len(prompt), len(text))])
            return
        render = fit(self._up_to_last_reply(conversation), self._tokenizer)
        if any(map(is_reply, render.opening)):
            self._note(conversation, "opens with the assistant, whose first message has no prompt and is not scored")
        first, steps, size = 0, [], 0
        for index, turn in enumerate(render.turns):
            has_room = index + 1 < len(render.turns) and size < _ROWS_PER_SEQUENCE * self._reach
            if has_room and (step := self._step(render, turn, render.turns[index + 1])):
                steps.append(step)
                size += len(step.reply) + len(step.after)
            else:
                yield from self._confirmed(render, render.turns[first : index + 1], steps)
                first, steps, size = index + 1, [], 0

    def _up_to_last_reply(self, conversation: Conversation) -> Conversation:
        messages = conversation.messages
        end = 1 + max(turn for turn, message in enumerate(messages) if is_reply(message))
        if end < len(messages):
            self._note(conversation, "goes on after its last reply, and that part is left out")
        return replace(conversation, messages=messages[:end])

    def _note(self, conversation: Conversation, note: str) -> None:
        if note not in self._notes:
            self._notes.add(note)
            log.warning("%s %s. The same goes for any later row like it.", conversation.origin, note)

    def _step(self, render: Renderer, turn: int, following: int) -> _Step | None:
        """The text from one reply to the next, or None if the template rewrites the first."""
        prompt, reply = self._split(render, render.opening, render.messages[turn])
        history = [*render.opening, *render.messages[turn:following]]
        longer, _ = self._split(render, history, render.messages[following])
        return _Step(reply, longer[len(prompt) + len(reply) :]) if longer.startswith(prompt + reply) else None

    def _confirmed(self, render: Renderer, turns: list[int], steps: list[_Step]) -> Iterator[MaskedText]:
        """Yield the turns as one sequence if the template agrees with the steps between them, and else as several."""
        history = self._history(render, turns[0])
        prompt, reply = self._split(render, history, render.messages[turns[0]])
        parts = [prompt, *(part for step in steps for part in step)]
        if steps:
            history += render.messages[turns[0] : turns[-1]]
            last_prompt, reply = self._split(render, history, render.messages[turns[-1]])
            if last_prompt != "".join(parts):
                half = len(turns) // 2
                yield from self._confirmed(render, turns[:half], steps[: half - 1])
                yield from self._confirmed(render, turns[half:], steps[half:])
                return
        if turns[0] != render.turns[0]:  # an earlier sequence has had what is cut off
            parts[0] = prompt[-self._reach :]
        parts.append(reply)
        bounds = list(accumulate(map(len, parts)))
        yield MaskedText("".join(parts), list(zip(bounds[::2], bounds[1::2], strict=True)))

    def _history(self, render: Renderer, turn: int) -> list[Message]:
        """The messages before a turn, less those too far back to share a row with it."""
        start, size = turn, 0
        while start > len(render.opening) and (size < self._reach or render.messages[start]["role"] != "assistant"):
            start -= 1
            size += len(str(render.messages[start]))
        return [*render.opening, *render.messages[start:turn]]

    def _split(self, render: Renderer, history: list[Message], message: Message) -> tuple[str, str]:
        """Return the prompt for a message, and the reply with its stop token."""
        prompt, whole = render.prompt(history), render.text([*history, message])
        if whole.startswith(prompt):
            reply = whole[len(prompt) :]
        else:
            # The template moves the system prompt, or opens a reply otherwise when it prompts for one. So compare the
            # two from the end of the last message on.
            marked = [*history[:-1], history[-1] | {"content": _MARK}]
            asked, answered = _after_mark(render.prompt(marked)), _after_mark(render.text([*marked, message]))
            shared = sum(takewhile(bool, map(operator.eq, asked, answered)))  # the length of their common start
            prompt, reply = prompt.removesuffix(asked[shared:]), answered[shared:]
        return prompt, reply + self._missing_stop(render, message, reply)

    def _missing_stop(self, render: Renderer, message: Message, reply: str) -> str:
        """What must follow a reply for generation to stop: nothing, the next role's token, or the end-of-text token."""
        ending = reply.rstrip()[-_LONGEST_TOKEN:]
        plain = self._probe(render, {})
        if end := next((end for end in self._ends if ending.endswith(end)), None):
            # Some templates close each turn with one token, and add the end token only after the last.
            closer = plain.reply.rstrip().removesuffix(end)
            if plain.after.startswith(closer) and (token := self._edge_token(closer, -1)) is not None:
                self.stop_ids.add(token)
            return ""
        closing = self._edge_token(plain.reply, -1)
        last = self._edge_token(ending, -1)
        if closing is not None and last is not None and (last == closing or self._added[last].special):
            self.stop_ids.add(last)
            return ""
        after = self._probe(render, message).after
        if (first := self._edge_token(after, 0)) is None:
            return self._end_of_text()
        self.stop_ids.add(first)
        return "".join(after.partition(self._added[first].content)[:2])

    def _probe(self, render: Renderer, like: Message) -> _Step:
        """What the template writes after the content of such a reply, and what it adds for the next message."""
        calls = like.get("tool_calls")
        if bool(calls) not in self._probes:
            reply = {"role": "assistant", "content": _MARK} | ({"tool_calls": calls} if calls else {})
            result = {"role": "tool", "tool_call_id": calls[0].get("id")} if calls else {"role": "user"}
            closing = _after_mark(render.text([*render.opening, reply]))
            longer = _after_mark(render.text([*render.opening, reply, result | {"content": "a"}]))
            self._probes[bool(calls)] = _Step(closing, longer.removeprefix(closing))
        return self._probes[bool(calls)]

    def _edge_token(self, text: str, edge: int) -> int | None:
        """The added token with which a text starts (at edge 0) or ends (at edge -1), white space apart."""
        text = text.strip()
        ids = self._tokenizer.encode(text)
        token = self._added.get(ids[edge]) if ids else None
        return ids[edge] if token and (text.endswith if edge else text.startswith)(token.content) else None

    def _end_of_text(self) -> str:
        if not self._ends:
            raise ValueError(
                "The tokenizer has no token to end a reply with; set eos_token in the model's tokenizer_config.json."
            )
        return self._ends[0]


def _after_mark(text: str) -> str:
    return text.rpartition(_MARK)[2]
