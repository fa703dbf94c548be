"""Finds a size that none of the proved parts of a range holds."""

import math
from collections.abc import Sequence

from kernellib.audit.analysis.proof.solver import Solver
from kernellib.audit.analysis.symbolic import sizes
from kernellib.audit.analysis.symbolic.arithmetic import modulo
from kernellib.audit.analysis.symbolic.expression import Expr, expression_pool, symbol
from kernellib.audit.analysis.symbolic.logic import all_of, between, is_zero, negate
from kernellib.audit.model.ranges.parts import Part


def largest_outside(searched: range, parts: Sequence[Part]) -> int | None:
    """Such a size, and nearly always the largest. Raises `TimeoutError` if there is neither one nor a proof of none."""
    if not searched:
        return None
    with expression_pool():
        size = sizes.declare(searched[-1] - symbol("from the end", 0, len(searched) - 1).expr * searched.step)
        answer = Solver({}, math.inf).decide(all_of(negate(_holds(part, size)) for part in parts))
        if answer.refuted:
            return None
        if answer.witness is None:
            raise TimeoutError
        return answer.witness.machine(size)


def _holds(part: Part, size: Expr) -> Expr:
    first, last, step = part.sizes[0], part.sizes[-1], part.sizes.step
    return all_of([between(size, first, last), is_zero(modulo(size - first, step)), *map(sizes.holds, part.conditions)])
