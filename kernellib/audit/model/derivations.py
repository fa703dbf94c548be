"""The elements of a tensor, as expressions of the random integers from which torch computed them.

A derivation is a function from a position to an integer. Tensors that come from one draw share it, so every relation
between them follows: a mask is true where its index is valid, and two offsets differ by a length.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

# With `f` and `g` for the first two arguments, and `i` for the position:
#   number    `data`
#   position  i
#   listed    entry i of `data`, which holds little-endian int64
#   draw      element i of `data`, a `Draw`
#   at        f(g(i))
#   shift     f(i + data)
#   joined    f(i) below position `data`, and from there on g(i - data)
#   sum       f(0) + ... + f(i - 1), for i up to `data`
# The others apply to the arguments' values at i. `div` and `mod` round down, and have a positive divisor.
# `ge` and `eq` compare their one argument with 0, and `select` takes its second argument where the first is not 0.
Operation = Literal[
    "number", "position", "listed", "draw", "at", "shift", "joined", "sum",
    "add", "mul", "div", "mod", "min", "max", "ge", "eq", "select",
]  # fmt: skip


@dataclass(frozen=True)
class Draw:
    """Integers of which nothing is known but that each is one of `low, low + step, ..., high`."""

    # Tells apart the draws of one launch.
    number: int
    length: int
    low: int
    high: int
    step: int = 1
    # These two mean what they do in `ValueRange`.
    attained: bool = False
    distinct: bool = False


@dataclass(frozen=True)
class Derivation:
    op: Operation
    args: tuple[Derivation, ...] = ()
    data: Any = None

    @property
    def size(self) -> int:
        """The number of operations, written out as a tree."""
        return 1 + sum(argument.size for argument in self.args)

    def with_draws(self, change: Callable[[Any], Draw]) -> Derivation:
        data = change(self.data) if self.op == "draw" else self.data
        return Derivation(self.op, tuple(argument.with_draws(change) for argument in self.args), data)


def draws_in(derivations: Iterable[Derivation]) -> list[Any]:
    found = (draw for it in derivations for draw in ([it.data] if it.op == "draw" else draws_in(it.args)))
    return list(dict.fromkeys(found))
