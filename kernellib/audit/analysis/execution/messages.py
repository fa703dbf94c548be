"""Integers that one warp sends to others through shared memory, as a tile scheduler does.

The order of the code says nothing of which store such a load reads. An execution therefore records both, and the next
one may be told what each load is expected to find.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kernellib.audit.analysis.execution.results import Value
from kernellib.audit.analysis.symbolic.expression import Atom, Expr
from kernellib.audit.analysis.symbolic.logic import choose_condition
from kernellib.audit.analysis.symbolic.rewrite import substitution
from kernellib.audit.ptx.syntax import Instruction

# An instruction, and how many bytes into its access an element lies.
Element = tuple[Instruction, int]


@dataclass(frozen=True, eq=False)
class Expected:
    """What a load finds in pass `counter` of its loop, in the terms of an execution with these `programs`."""

    value: Value
    programs: tuple[Expr, ...]
    counter: Atom | None
    # The stores from which it may come.
    sources: frozenset[Element]

    def in_terms_of(self, programs: tuple[Expr, ...], passes: list[Expr]) -> Value:
        renamed = {old.atom: new for old, new in zip(self.programs, programs, strict=True) if old.atom}
        return self.value.rewritten(substitution(renamed | ({self.counter: passes[0]} if self.counter else {})))


Expectations = Mapping[Element, Expected]


def elements_of(expected: Expectations) -> frozenset[Element]:
    """The loads and the stores."""
    return frozenset(expected).union(*(it.sources for it in expected.values()))


def compared(relation: Callable[[Expr, Expr], Expr | None], left: Expr, right: Expr) -> Expr | None:
    """The last message is often a number that means "stop". Compared by itself, it leaves a plain bound on the loop."""
    for side, (choice, other) in enumerate([(left.atom, right), (right.atom, left)]):
        if choice is not None and choice.op == "select" and choice.args[2].is_constant:
            chosen, otherwise = (relation(*(other, it) if side else (it, other)) for it in choice.args[1:])
            return chosen and otherwise and choose_condition(choice.args[0], chosen, otherwise)
    return relation(left, right)
