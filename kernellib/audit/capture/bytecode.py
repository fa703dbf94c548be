"""Follows a value through the instructions that Python is about to run. Other forms get the cautious answer."""

import dis
import functools
import itertools
from collections.abc import Sequence
from dis import Instruction
from types import CodeType, FrameType
from typing import NamedTuple

# A mask up to this size tests alignment, and cannot keep an address.
_LARGEST_ALIGNMENT = 4096


class Check(NamedTuple):
    """A truth test with one answer that leads straight to a `raise`, as in an `assert`."""

    failing_answer: bool
    # The offsets of the instructions that build the error, if it is an AssertionError.
    message: range = range(0)


@functools.lru_cache(maxsize=256)
def instructions(code: CodeType) -> tuple[Instruction, ...]:
    return tuple(it for it in dis.get_instructions(code) if it.opname not in ("EXTENDED_ARG", "NOP", "NOT_TAKEN"))


def _from(code: CodeType, offset: int) -> Sequence[Instruction]:
    return [it for it in instructions(code) if it.offset >= offset]


def is_at_raise(code: CodeType, offset: int) -> bool:
    return any(it.offset == offset and it.opname == "RAISE_VARARGS" for it in instructions(code))


def check_at(frame: FrameType) -> Check | None:
    """The check that this frame is making, if its truth test is one."""
    ahead, negated = _from(frame.f_code, frame.f_lasti), False
    if not ahead or ahead[0].offset != frame.f_lasti:
        return None
    while ahead[0].opname in ("UNARY_NOT", "TO_BOOL") or _is_pytests_variable(ahead[0]):
        negated ^= ahead[0].opname == "UNARY_NOT"
        ahead = ahead[1:]
    jump = ahead[0]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return None
    jumping_answer = jump.opname.endswith("TRUE") != negated
    for answer, branch in ((not jumping_answer, ahead[1:]), (jumping_answer, _from(frame.f_code, jump.argval))):
        if statement := _raise_statement(branch):
            asserts = any(map(loads_assertion_error, statement))
            return Check(answer, range(statement[0].offset, statement[-1].offset) if asserts else range(0))
    return None


def loads_assertion_error(instruction: Instruction) -> bool:
    return instruction.opname == "LOAD_ASSERTION_ERROR" or instruction.argrepr.endswith("AssertionError")


def _is_pytests_variable(instruction: Instruction) -> bool:
    """pytest rewrites an `assert` to keep its parts in variables that no program can name."""
    return instruction.opname.startswith(("STORE_", "LOAD_FAST")) and instruction.argrepr.startswith("@")


def _raise_statement(branch: Sequence[Instruction]) -> Sequence[Instruction]:
    """The instructions up to a `raise`, if no other statement comes before it and no jump avoids it."""
    for length, it in enumerate(branch, 1):
        if it.opname == "RAISE_VARARGS":
            jumps = (jump for jump in branch[:length] if jump.opcode in dis.hasjrel)
            return branch[:length] if all(jump.offset < jump.argval <= it.offset for jump in jumps) else ()
        if it.opname.startswith(("POP_TOP", "RETURN", "YIELD", "STORE_")) and not _is_pytests_variable(it):
            break
    return ()


@functools.lru_cache(maxsize=256)
def compares_identity_with_a_boolean(code: CodeType) -> bool:
    """Whether the code holds `is True` or `is False`, which no object can intercept."""
    pairs = itertools.pairwise(instructions(code))
    return any(isinstance(constant.argval, bool) and test.opname == "IS_OP" for constant, test in pairs)


@functools.lru_cache(maxsize=1024)
def result_is_only_tested(code: CodeType, call_offset: int) -> bool:
    """Whether a call's result is only compared or tested for alignment, and so cannot be passed on as an address."""
    # During a call to Python code, a frame's offset may lie in the cache that follows the instruction.
    call_offset = max(it.offset for it in instructions(code) if it.offset <= call_offset)
    call, *ahead = itertools.dropwhile(lambda it: it.opname == "PRECALL", _from(code, call_offset))
    if call.opname != "CALL" or call.arg:
        return False
    if ahead[0].opname != "STORE_FAST":
        return _is_only_tested(ahead)
    name = ahead[0].argval
    uses = [it for it in instructions(code) if it.opname != "STORE_FAST" and name in _variables(it)]
    return all(it.argval == name and _is_only_tested(_from(code, it.offset + 1)) for it in uses)


def _variables(instruction: Instruction) -> tuple[str, ...]:
    if instruction.opcode not in dis.haslocal:
        return ()
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _is_only_tested(ahead: Sequence[Instruction]) -> bool:
    """Follows the value on top of the stack to the instruction that takes it."""
    n_above, previous = 0, None
    for it in ahead:
        if it.opname == "COMPARE_OP" and n_above <= 1:
            return True
        if it.opname == "BINARY_OP" and n_above == 1:
            is_small = (
                previous is not None and type(previous.argval) is int and 0 <= previous.argval < _LARGEST_ALIGNMENT
            )
            return it.argrepr == "%" or (it.argrepr == "&" and is_small)
        takes_the_top = it.opname in ("LOAD_ATTR", "LOAD_METHOD") and n_above == 0
        if takes_the_top or not it.opname.startswith(("LOAD_", "PRECALL", "CALL", "BINARY_")):
            return False
        n_above, previous = n_above + dis.stack_effect(it.opcode, it.arg), it
        if n_above <= 0:
            return False
    return False
