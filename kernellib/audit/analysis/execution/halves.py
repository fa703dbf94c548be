"""A 64-bit value crosses threads as two 32-bit halves. Rejoin them, so that neither looks like a narrowing."""

from kernellib.audit.analysis.execution.results import Value
from kernellib.audit.analysis.proof.cases import refute
from kernellib.audit.analysis.symbolic import words
from kernellib.audit.analysis.symbolic.arithmetic import divide
from kernellib.audit.analysis.symbolic.expression import Expr
from kernellib.audit.analysis.symbolic.logic import differs
from kernellib.audit.analysis.symbolic.rewrite import intended, machine

_PROOF_BUDGET = 24


def join(low: Expr, high: Expr) -> Expr:
    """The low half is kept exact, so it is already the whole value if the high half came from the same place."""
    if any(atom.op == "pointer" for atom, _ in low.terms):
        return low
    mismatch = differs(high, divide(low, 1 << 32))
    if all(refute(reading(mismatch), _PROOF_BUDGET) for reading in (machine, intended)):
        return low
    return words.pack([low, high], 32)


def joined_by_or(left: Value, right: Value) -> Value | None:
    """The result of `zero_extend(low) | zero_extend(high) << 32`, if that is what the operands are."""
    for first, second in ((left, right), (right, left)):
        if _made_by(second, "shl.b64") and second.operands[1].expr.within(32, 32):
            extended = (first, second.operands[0])
            if all(_made_by(value, "cvt.u64.u32") for value in extended):
                low, high = (value.operands[0] for value in extended)
                whole = join(low.expr, high.expr)
                if words.packed(whole):
                    whole = words.cast(whole, words.Word(64, signed=True))
                return Value(whole, None, (low, high))
    return None


def _made_by(value: Value, mnemonic: str) -> bool:
    return value.instruction is not None and value.instruction.mnemonic == mnemonic and bool(value.operands)
