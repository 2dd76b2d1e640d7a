"""Chat templates, rendered as transformers renders them. A template is a stranger's code, so it runs in a sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_PROBE = "@@@@"


@dataclass(frozen=True)
class ChatTemplate:
    """A Jinja template, and the special tokens that it may name, such as `eos_token`.

    Attributes:
        tool_use: the template for conversations with tools, where a model has a separate one.
    """

    source: str
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    tool_use: str | None = None

    def __call__(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        return self._render(list(map(_as_parts, messages)) if self._takes_only_parts else messages, **variables)

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Whether content must be a list of parts. Such a template fails on a string, or silently leaves it out."""
        question = {"role": "user", "content": _PROBE}
        return not self._shows(question) and self._shows(_as_parts(question))

    def _shows(self, message: Mapping[str, Any]) -> bool:
        with suppress(ValueError):
            return _PROBE in self._render([message])
        return False

    def _render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        given = {"tools": None, "documents": None, "add_generation_prompt": False, **variables, "messages": messages}
        source = self.tool_use if self.tool_use and given["tools"] is not None else self.source
        try:
            return _compile(source).render({**self.special_tokens, **given})
        except (TemplateError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
            raise ValueError(f"The model's chat template refuses this conversation: {error}") from error


def _as_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


class _Generation(Extension):
    """`{% generation %}` marks a reply for other tools, and leaves the text as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


class _Namespace(Namespace):
    """Python looks up special methods among a namespace's values, so a template may not set any."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            _refuse(f"a namespace may not hold {name!r}")
        super().__setitem__(name, value)


class _Dict:
    """Stands in for the class, whose unbound methods would change what the sandbox guards."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.now().strftime(format),
        namespace=_Namespace,
        dict=_Dict(),
    )
    return sandbox.from_string(source)
