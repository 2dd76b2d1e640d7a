"""Errors in settings, told in one line."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError


def validate[Model: BaseModel](kind: type[Model], values: Mapping[str, Any]) -> Model:
    """Build a pydantic model, or raise a one-line ValueError."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise ValueError(explain(error, kind.model_fields)) from None


def explain(error: ValidationError, known: Iterable[str] = ()) -> str:
    """Put pydantic's findings in a line. `known` lists the names that a misspelt one may have meant."""
    sentences = []
    for detail in error.errors()[:5]:
        name = ".".join(map(str, detail["loc"]))
        message = detail["msg"].removeprefix("Value error, ").rstrip(".")
        if detail["type"] == "extra_forbidden":
            close = difflib.get_close_matches(name.lower(), list(known), n=1)
            sentences.append(f"{name} is not a setting" + (f"; did you mean {close[0]}?" if close else "."))
        elif detail["type"] == "missing":
            sentences.append(f"{name} is missing.")
        elif name and detail["type"] != "value_error":
            sentences.append(f"{name}={detail['input']!r:.60}: {message[0].lower()}{message[1:]}.")
        else:
            sentences.append(f"{message}.")
    return " ".join(sentences)
