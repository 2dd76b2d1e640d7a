"""Plain Python formulas as Triton functions. Triton compiles source text, so they run on values that write theirs."""

import hashlib
import linecache
from collections.abc import Callable
from typing import Any, Self

import triton
import triton.language as tl


def _operator(pattern: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self.let(pattern.format(self, other))


class Traced:
    """A variable of the function being written. `lines` maps each expression so far to the variable that holds it."""

    def __init__(self, name: str, lines: dict[str, str]) -> None:
        self.name, self.lines = name, lines

    def __repr__(self) -> str:
        return self.name

    def let(self, expression: str) -> Self:
        return type(self)(self.lines.setdefault(expression, f"v{len(self.lines)}"), self.lines)

    __add__ = __radd__ = _operator("{} + {}")
    __mul__ = __rmul__ = _operator("{} * {}")
    __sub__, __rsub__ = _operator("{} - {}"), _operator("{1} - {0}")
    __and__, __or__, __xor__ = _operator("{} & {}"), _operator("{} | {}"), _operator("{} ^ {}")
    __lshift__, __rshift__ = _operator("{} << {}"), _operator("{} >> {}")


def jit(parameters: str, lines: dict[str, str], result: object, *callees: Any) -> Any:
    """The function that computes `lines` and returns `result`: a variable, or a tuple of them."""
    body = "".join(f"    {name} = {expression}\n" for expression, name in lines.items()) + f"    return {result}\n"
    name = f"traced_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, file = f"def {name}({parameters}):\n{body}", f"<sparsegate {name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # where `inspect` looks
    scope = {"__name__": __name__, "tl": tl} | {each.__name__: each for each in callees}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])
