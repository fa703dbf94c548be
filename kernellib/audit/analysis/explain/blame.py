"""From a counterexample, back through the instructions that computed it, to the first one that wrapped."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from kernellib.audit.analysis.execution.results import Read, Value
from kernellib.audit.analysis.proof.replay import Replay
from kernellib.audit.analysis.symbolic.expression import WRAP, Expr, atoms_in
from kernellib.audit.analysis.symbolic.words import Word
from kernellib.audit.model.records import SourceLine
from kernellib.audit.ptx.syntax import Instruction

# A report shows only a few loaded values, and a reduction can depend on thousands.
_MAX_VISITED = 4000


@dataclass(frozen=True)
class Step:
    """A value, and the changes of thread and iteration that put it in the terms of the access."""

    value: Value
    transforms: tuple[Callable[[Expr], Expr], ...] = ()

    def translate(self, expr: Expr) -> Expr:
        for transform in self.transforms:
            expr = transform(expr)
        return expr

    @property
    def expr(self) -> Expr:
        return self.translate(self.value.expr)

    @property
    def operands(self) -> list[Step]:
        transforms = self.transforms if self.value.via is None else (self.value.via, *self.transforms)
        return [Step(operand, transforms) for operand in self.value.operands]


@dataclass(frozen=True)
class Overflow:
    word: Word
    exact: int
    # Whether the value was right in a wider word.
    narrowed: bool
    # The first instruction whose result did not fit, its operands' exact values, and the factors of any products.
    culprit: Instruction | None
    operands: tuple[int, ...]
    products: dict[int, tuple[int, int]]
    # The instruction that read the result as a word.
    reader: Instruction | None
    # From the culprit to the reader, the first that has a source line of its own.
    blamed: Instruction | None
    # Whether the compiler moved the operation, so that `blamed` is only a use of it.
    displaced: bool = False


def find_overflow(roots: Sequence[Value], replay: Replay, loops: Collection[SourceLine] = ()) -> Overflow | None:
    """The wrap that makes the first of the roots differ from what exact arithmetic gives. `loops` are around them."""

    def differs(step: Step) -> bool:
        expr = step.expr
        return bool(expr.uses & WRAP) and replay.machine(expr) != replay.intended(expr)

    step = next(filter(differs, map(Step, roots)), None)
    if step is None:
        return None
    reader = step.value.instruction
    while inner := next(filter(differs, _taken_first(step, replay)), None):
        step, reader = inner, inner.value.instruction or reader
    wraps = [atom for atom in atoms_in([step.expr]) if atom.op == "wrap" and differs(Step(Value(atom.expr)))]
    if not wraps:
        return None
    word, exact = wraps[0].data, replay.intended(wraps[0].args[0])
    viewed = [operand for operand in step.operands if replay.intended(operand.expr) == exact]
    viewed = viewed or [operand for operand in step.operands if not _fits(operand, word, replay)]
    if not viewed or step.value.read is not None:
        return Overflow(word, exact, True, reader, (), {}, reader, reader)
    return _first_to_overflow(viewed[0], word, reader, replay, loops)


def _taken_first(step: Step, replay: Replay) -> list[Step]:
    """The operands. A value that was only passed on starts with the one that it came from."""
    if step.value.instruction is not None:
        return step.operands
    result = replay.machine(step.expr)
    return sorted(step.operands, key=lambda operand: replay.machine(operand.expr) != result)


def _fits(step: Step, word: Word, replay: Replay) -> bool:
    return word.lowest_intended <= replay.intended(step.expr) <= word.high


def _first_to_overflow(
    step: Step, word: Word, reader: Instruction | None, replay: Replay, loops: Collection[SourceLine]
) -> Overflow:
    blamed = reader
    while True:
        instruction = step.value.instruction
        location = instruction.location if instruction else None
        # Compilers turn `i * stride` into a running sum, which they may widen, and put it on the loop's own line.
        is_running_sum = location is not None and location.source in loops
        narrows = instruction is not None and (instruction.opcode == "ld" or _is_wider(instruction, word))
        is_exact_itself = narrows and instruction is not None and instruction.opcode != "cvt"
        if location is not None and location.exact and not is_running_sum and not is_exact_itself:
            blamed = instruction
        if step.value.read is not None or (narrows and not is_running_sum):
            break
        inner = next((operand for operand in _taken_first(step, replay) if not _fits(operand, word, replay)), None)
        if inner is None or (inner.value.instruction is None and not inner.value.operands):
            break
        step = inner
    operands = [] if step.value.read else step.operands
    products = {i: factors for i, operand in enumerate(operands) if (factors := _factors(operand, replay))}
    values = tuple(replay.intended(operand.expr) for operand in operands)
    narrowed, displaced = narrows and not is_running_sum, is_running_sum or location is None or not location.exact
    exact = replay.intended(step.expr)
    return Overflow(word, exact, narrowed, instruction, values, products, reader, blamed, displaced)


def _is_wider(instruction: Instruction, word: Word) -> bool:
    return bool(instruction.types) and instruction.types[-1].bits > word.bits


def _factors(step: Step, replay: Replay) -> tuple[int, int] | None:
    instruction, expr = step.value.instruction, step.expr
    if instruction is None and not step.operands and expr.constant == 0 and len(expr.terms) == 1 and not expr.atom:
        return replay.intended(expr.terms[0][0].expr), expr.terms[0][1]
    if instruction is None or instruction.opcode not in ("mul", "shl") or len(step.operands) != 2:
        return None
    a, b = (replay.intended(operand.expr) for operand in step.operands)
    b = b if instruction.opcode == "mul" else 1 << min(max(b, 0), 64)
    return (a, b) if a * b == replay.intended(expr) and 1 not in (a, b) else None


def reads(roots: Sequence[Value], replay: Replay) -> Iterator[tuple[Step, Read]]:
    """The loads of integers that the roots depend on at this point, including those of other threads."""
    pending = [Step(root) for root in reversed(roots)]
    seen: set[Step] = set()
    while pending and len(seen) < _MAX_VISITED:
        step = pending.pop()
        if step in seen:
            continue
        seen.add(step)
        read, operands = step.value.read, step.operands
        if read is not None:
            if not replay.machine(step.translate(read.guard)):
                continue
            yield step, read
        if step.value.instruction is None and len(operands) > 1:
            taken = _taken_first(step, replay)[0]
            if replay.machine(taken.expr) == replay.machine(step.expr):
                operands = [taken, *operands[2:]]
        pending += reversed(operands)
