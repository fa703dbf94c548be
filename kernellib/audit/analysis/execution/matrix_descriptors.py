"""The shared memory that `wgmma.mma_async` reads through its matrix descriptors, by the PTX ISA's canonical layouts."""

import re
from dataclasses import dataclass

from kernellib.audit.analysis.execution.results import Value
from kernellib.audit.analysis.execution.state import State
from kernellib.audit.analysis.symbolic.arithmetic import divide, modulo
from kernellib.audit.analysis.symbolic.expression import Expr
from kernellib.audit.analysis.symbolic.rewrite import machine
from kernellib.audit.ptx.syntax import Immediate, Instruction, Register

# A descriptor counts bytes in these units, in fields of this many values.
_UNIT, _FIELD = 16, 1 << 14
# The length of a row in bytes, by the code of the swizzle. A swizzle permutes the units within each row.
_ROW_BYTES = (16, 128, 64, 32)
_ROWS_IN_A_GROUP = 8
# Every dense shape takes this many bytes along K.
_K_BYTES = 32


@dataclass(frozen=True)
class Matrix:
    """Runs of `run_bytes` from `offset` on, which counts from the start of the array that the descriptor points at."""

    descriptor: Value
    offset: Expr
    run_bytes: int
    # The number of runs along each axis, and their stride in bytes.
    axes: tuple[tuple[int, int], ...]
    # False if only a part of each swizzled row is read, while the runs hold the whole rows.
    is_exact: bool


def operands(state: State, instruction: Instruction) -> list[Matrix] | None:
    """A, unless it is in registers, and B. None if the form or a descriptor is not understood."""
    shape = re.search(r"^wgmma\.mma_async\.sync\.aligned\.m(\d+)n(\d+)k(\d+)\.", instruction.mnemonic)
    if shape is None or len(instruction.operands) < 4:
        return None
    m, n, k = map(int, shape.groups())
    given = [
        (it, size)
        for it, size in zip(instruction.operands[1:3], (m, n), strict=True)
        if isinstance(it, Register | Immediate)
    ]
    # Only 16-bit types can be transposed. Their flags come last.
    flags = instruction.operands[-len(given) :] if 2 * k == _K_BYTES else [Immediate(0)] * len(given)
    found = [
        _matrix(state.value(operand, instruction), size, transposed=flag != Immediate(0))
        for (operand, size), flag in zip(given, flags, strict=False)
    ]
    matrices = [it for it in found if it is not None]
    return matrices if given and len(matrices) == len(given) else None


def _matrix(descriptor: Value, size: int, *, transposed: bool) -> Matrix | None:
    """`size` is its extent along M or N."""
    bits = machine(descriptor.expr)
    layout = divide(bits, 1 << 16)
    if not layout.is_constant:
        return None
    leading, stride, base_offset, swizzle = (layout.constant >> first for first in (0, 16, 33, 46))
    leading, stride, row = leading % _FIELD * _UNIT, stride % _FIELD * _UNIT, _ROW_BYTES[swizzle % 4]
    start, run = modulo(bits, _FIELD) * _UNIT, _ROWS_IN_A_GROUP * row
    if row == _UNIT:
        return Matrix(descriptor, start, run, ((size // _ROWS_IN_A_GROUP, stride), (2, leading)), is_exact=True)
    along_rows, into_row = 2 * size if transposed else _K_BYTES, modulo(start, row)
    if base_offset % 8 or into_row.high + min(along_rows, row) > row:
        return None
    axes = ((-(-along_rows // row), leading), (2, stride)) if transposed else ((size // _ROWS_IN_A_GROUP, stride),)
    return Matrix(descriptor, start - into_row, run, axes, is_exact=along_rows % row == 0)
