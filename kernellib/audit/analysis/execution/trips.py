"""How many passes a loop makes."""

from dataclasses import dataclass

from kernellib.audit.analysis.symbolic import words
from kernellib.audit.analysis.symbolic.arithmetic import divide, maximum, minimum
from kernellib.audit.analysis.symbolic.expression import ZERO, Atom, Expr, constant
from kernellib.audit.analysis.symbolic.logic import (
    all_of,
    conjuncts,
    inequality,
    negate,
    nonnegative,
    select,
)
from kernellib.audit.analysis.symbolic.rewrite import Rewrite, intended, rebuild, substitution

# At one pass a nanosecond this is 18 minutes.
MAX_PASSES = 1 << 40


@dataclass(frozen=True)
class Trips:
    # Whether another pass follows pass `counter`. Once false it stays false. It has yet to be checked against the code.
    repeats: Expr
    last_pass: Expr
    # False if the loop may also end sooner, for a reason that has no closed form.
    exact: bool


def count_trips(repeats: Expr, counter: Atom, opaque_bits: int) -> Trips:
    """`opaque_bits` are those of the loop's variables that have no closed form."""
    varying = counter.uses | opaque_bits
    fixed, slacks, exact = [], [], True
    for literal in conjuncts(repeats):
        for part in conjuncts(_as_bound(literal, counter, varying)):
            slack = inequality(part)
            step = slack.coefficient(counter) if slack is not None else 0
            if not part.uses & varying:
                fixed.append(part)
            elif slack is None or (slack - counter.expr * step).uses & varying:
                exact = False
            elif step > 0:
                fixed.append(substitution({counter: ZERO})(part))
            else:
                slacks.append((slack, -step))
    last_pass = constant(MAX_PASSES)
    for slack, step in slacks:
        last_pass = minimum(last_pass, maximum(divide(slack + counter.expr * step, step) + 1, ZERO))
    assumed = all_of([*fixed, *(nonnegative(slack) for slack, _ in slacks)])
    return Trips(assumed, select(all_of(fixed), last_pass, ZERO), exact and last_pass.high < MAX_PASSES)


def _as_bound(literal: Expr, counter: Atom, varying: int) -> Expr:
    """Read a loop's test as if its counter never wrapped, and `i != n` as `i < n`."""
    unwrapped = Rewrite(
        lambda atom, args: args[0] if atom.op in ("wrap", "cast") else rebuild(atom, args),
        lambda atom: bool(atom.uses & counter.uses),
    )
    test = negate(literal).atom
    if test is None or test.op != "eq":
        return intended(unwrapped(literal))
    distance = intended(unwrapped(test.args[0]))
    step = distance.coefficient(counter)
    start = distance - counter.expr * step
    if step == 0 or start.uses & varying:
        return intended(literal)
    remaining = start if step < 0 else -start
    view = test.args[0].atom
    if remaining.is_constant and view is not None and view.op in ("wrap", "cast"):
        # An end of 2^31 or more is written as a negative number.
        remaining = words.cast(remaining, words.Word(view.data.bits, signed=False))
    return nonnegative(remaining - counter.expr * abs(step) - 1)
