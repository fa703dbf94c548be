"""Collects the integers that a launch shows: tile sizes, moduli and thresholds, in the kernel and in its callers.

They only tell the search which sizes are worth a try, and take no part in a verdict.
"""

import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from kernellib.audit.capture import frames
from kernellib.audit.model.records import Launch
from kernellib.audit.ptx import parse
from kernellib.audit.ptx.syntax import Immediate

# Larger numbers are mostly pointers, the bits of floats, and the reciprocals that stand for divisions.
_LARGEST = 2**24
# The operands of additions are left out, since most are the offsets within an unrolled tile.
_OPCODES = ("rem", "div", "setp", "min", "max", "mul", "mad")
_TABLES = (tuple, list, set, frozenset, dict)
_LONGEST_TABLE = 16


def shown_by(launch: Launch) -> tuple[int, ...]:
    """Call this while the launch is being made, so that its callers are on the stack."""
    arguments = [int.from_bytes(it, "little") for it in launch.parameters if len(it) <= 8]
    in_callers = list(_in_callers())
    numbers = [
        *launch.constants,
        *(it for it in in_callers if type(it) is int),
        *arguments,
        *launch.block,
        *_in_ptx(launch.ptx),
    ]
    numbers += [number for value in in_callers for number in _in_table(value)]
    return tuple(dict.fromkeys(number for number in numbers if 1 < number <= _LARGEST))


@functools.lru_cache(maxsize=256)
def _in_ptx(ptx: str) -> list[int]:
    instructions = [it for function in parse(ptx).functions.values() for it in function.instructions]
    return [
        operand.value
        for opcode in _OPCODES
        for instruction in instructions
        if instruction.opcode == opcode
        for operand in instruction.operands
        if isinstance(operand, Immediate)
    ]


def _in_table(value: Any) -> Iterator[int]:
    """A wrapper may treat some sizes specially, as in `n in (768, 5120)`."""
    if type(value) in _TABLES and len(value) <= _LONGEST_TABLE:
        entries = [*value, *value.values()] if type(value) is dict else value
        yield from (entry for entry in entries if type(entry) is int)


def _in_callers() -> Iterator[Any]:
    """A wrapper may set a flag by `n % 48 == 0`, and the 48 then reaches no kernel."""
    frame = sys._getframe().f_back
    while frame is not None:
        if (file := frame.f_code.co_filename) != "<string>" and not frames.is_machinery(file):
            # Reading `f_locals` would keep the frame's tensors alive, and so inflate the peak memory.
            yield from _in_code(frame.f_code, frame.f_globals, with_helpers=True)
        frame = frame.f_back


def _in_code(code: CodeType, names: dict[str, Any], with_helpers: bool) -> Iterator[Any]:
    for value in (*code.co_consts, *map(names.get, code.co_names)):
        if type(value) in (int, *_TABLES):
            yield value
        elif type(value) is FunctionType and with_helpers and not frames.is_machinery(value.__code__.co_filename):
            yield from (default for default in value.__defaults__ or () if type(default) is int)
            yield from _in_code(value.__code__, value.__globals__, with_helpers=False)
