"""Asynchronous copies of a plain run of bytes."""

from kernellib.audit.analysis.execution.global_memory import element_word
from kernellib.audit.analysis.execution.memory_instructions import clobber_shared, loaded, record
from kernellib.audit.analysis.execution.paths import choose
from kernellib.audit.analysis.execution.results import Value
from kernellib.audit.analysis.execution.state import State
from kernellib.audit.analysis.symbolic import words
from kernellib.audit.analysis.symbolic.arithmetic import modulo
from kernellib.audit.analysis.symbolic.expression import TRUE, ZERO, constant
from kernellib.audit.analysis.symbolic.logic import (
    all_of,
    any_of,
    at_least,
    is_condition,
    less,
    negate,
    nonnegative,
)
from kernellib.audit.analysis.symbolic.words import Word
from kernellib.audit.model.findings import Operation
from kernellib.audit.ptx.syntax import Instruction, PtxError, Register

# The addresses and the size of a bulk copy are multiples of this many bytes.
_BULK_UNIT = 16


def copy(state: State, instruction: Instruction) -> None:
    """`cp.async` from global to shared memory. Bytes beyond the source size are not read, and become zero."""
    operands = instruction.operands
    if len(operands) < 3 or len(instruction.addresses) != 2:
        raise PtxError(f"{instruction.mnemonic} needs two addresses and a size", instruction.ptx_line)
    destination, source = (state.value(address, instruction) for address in instruction.addresses)
    capacity = state.value(operands[2], instruction).expr.high
    size = Value(constant(capacity))
    if len(operands) > 3 + ("L2::cache_hint" in instruction.modifiers):
        size = state.value(operands[3], instruction)
        if isinstance(operands[3], Register) and operands[3].bits == 1 and is_condition(size.expr):
            size = Value(negate(size.expr) * capacity, None, (size,))
    undefined = any_of([less(size.expr, 0), at_least(size.expr, capacity + 1)])
    reason = f"the source size of this copy may be negative or above {capacity}, which is undefined"
    state.obstruct(instruction, reason, may_write=False, condition=undefined)
    predicate = state.predicate(instruction)
    mask = Value(all_of([predicate.expr, nonnegative(size.expr - 1)]), None, (size, predicate))
    all_or_nothing = size.expr is nonnegative(size.expr - 1) * capacity
    n_read = constant(capacity) if all_or_nothing else size.expr
    reached = record(state, instruction, "load", source, n_read, mask, alignment=capacity)
    if not state.slice.reads_shared:
        return
    word = element_word(reached[0][1]) if len(reached) == 1 else None
    if word is None or not all_or_nothing or not word.bits // 8 <= capacity <= 16:
        state.shared_memory.write(destination.expr, capacity, TRUE, None)
        return
    guard, nbytes = all_of([state.path, predicate.expr]), word.bits // 8
    for start in range(0, capacity, nbytes):
        value = loaded(state, instruction, source, reached, start, nbytes, mask.expr)
        state.shared_memory.write(destination.expr + start, nbytes, guard, choose(mask.expr, value, Value(ZERO)))


def bulk_copy(state: State, instruction: Instruction) -> None:
    """`cp.async.bulk` and `cp.reduce.async.bulk` of a plain run of bytes."""
    if len(instruction.addresses) < 2 or len(instruction.spaces) != 2 or len(instruction.operands) < 3:
        raise PtxError(f"{instruction.mnemonic} needs two addresses and a size", instruction.ptx_line)
    size = words.wrap(state.value(instruction.operands[2], instruction, 32).expr, Word(32, signed=False))
    predicate = state.predicate(instruction)
    mask = Value(all_of([predicate.expr, nonnegative(size - 1)]), None, (predicate,))
    reason = f"the size of this bulk copy may be no multiple of {_BULK_UNIT} bytes, which is undefined"
    state.obstruct(instruction, reason, may_write=False, condition=at_least(modulo(size, _BULK_UNIT), 1))
    operations: tuple[Operation, Operation] = ("store", "load")
    for space, operand, operation in zip(instruction.spaces, instruction.addresses, operations, strict=False):
        if space == "global":
            record(state, instruction, operation, state.value(operand, instruction), size, mask, alignment=_BULK_UNIT)
        elif operation == "store":
            clobber_shared(state)
