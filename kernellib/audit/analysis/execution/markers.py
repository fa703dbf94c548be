"""Executes the markers of an instrumented kernel, and records the accesses to shared memory that they stand before."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from kernellib.audit.analysis.execution import matrix_descriptors, tensor_maps
from kernellib.audit.analysis.execution.global_memory import targets
from kernellib.audit.analysis.execution.parameters import SLOT_BYTES, WARP_SIZE
from kernellib.audit.analysis.execution.results import Box, MemoryAccess, Moment, Obstacle, Step, Value
from kernellib.audit.analysis.execution.state import State
from kernellib.audit.analysis.symbolic.arithmetic import divide, maximum, modulo
from kernellib.audit.analysis.symbolic.expression import TRUE, ZERO, Expr, constant, table
from kernellib.audit.analysis.symbolic.logic import all_of, between, negate, nonnegative, select
from kernellib.audit.analysis.symbolic.rewrite import machine
from kernellib.audit.analysis.symbolic.words import Word, cast
from kernellib.audit.model.findings import Operation
from kernellib.audit.model.records import TensorArgument
from kernellib.audit.ptx import instrumenting, synchronisation
from kernellib.audit.ptx.instrumenting import Marker
from kernellib.audit.ptx.syntax import Address, Group, Instruction

_OPERATIONS: dict[str, Operation] = {"ld": "load", "st": "store", "atom": "atomic", "red": "atomic"}
_MATRIX_ROWS, _MATRIX_ROW_BYTES = 8, 16
_MBARRIER_BYTES = 8
_BULK_UNIT = 16
_SHARED_ADDRESS = Word(32, signed=False)
# `mapa` adds this to an address, times one more than the rank of the block that it names.
BLOCK_STRIDE = 1 << 27


class Signal(MemoryAccess):
    """An access to an mbarrier."""


class _Part(NamedTuple):
    """One access that an instruction may make to shared memory."""

    address: Value
    operation: Operation
    nbytes: Expr
    alignment: int
    lanes: Expr = TRUE
    kind: type[MemoryAccess] = MemoryAccess
    # Set for a matrix, of which the part is the last run. Its offset counts from the start of its array.
    box: Box | None = None


def in_block(address: Expr, rank: Expr) -> Expr:
    return modulo(address, BLOCK_STRIDE) + (rank + 1) * BLOCK_STRIDE


def block_of(access: MemoryAccess, own: Expr) -> Expr:
    """The rank in its cluster of the block whose shared memory is touched."""
    named = divide(cast(machine(access.address.expr), _SHARED_ADDRESS), BLOCK_STRIDE)
    return select(nonnegative(named - 1), named - 1, own)


def observe(state: State, marker: Marker) -> None:
    instruction, predicate = marker.marked, state.predicate(marker)
    given = marker.operands[1 + len(marker.counts) :]
    bits = 1 if instruction.opcode == "selp" else 32
    selectors = tuple(state.value(it, marker, bits).expr for it in given if not isinstance(it, Address))
    state.result.steps.append(Step(instruction, all_of([state.path, predicate.expr]), state.passes, selectors))
    if not marker.counts:
        return
    counts = {count: state.value(count, marker).expr for count in marker.counts}
    arrived = (
        reduce(maximum, (value for count, value in counts.items() if count.name.startswith(f"{scope} knows")), ZERO)
        for scope in instrumenting.SCOPES
    )
    barriers = (counts[it] for it in (instrumenting.BLOCK_BARRIERS, instrumenting.WARP_BARRIERS, instrumenting.COMMITS))
    state.moment = Moment(len(state.result.steps), *barriers, *arrived)
    if state.constants.checks_shared_memory:
        _record_shared(state, instruction, predicate, selectors)


def _record_shared(state: State, instruction: Instruction, predicate: Value, sizes: tuple[Expr, ...]) -> None:
    is_named = synchronisation.uses_shared_memory(instruction)
    if not is_named and (instruction.spaces or not instruction.addresses):
        return
    parts = _parts(state, instruction, sizes)
    if is_named and not parts:
        _obstruct(state, instruction, predicate.expr, f"the shared memory of {instruction.mnemonic} is not modelled")
    elif "shared::cluster" in instruction.modifiers and state.constants.has_clusters:
        reason = "which block's shared memory this touches, and when, is not modelled"
        _obstruct(state, instruction, predicate.expr, reason, is_remote=True)
    for address, operation, nbytes, alignment, lanes, kind, box in parts:
        mask = Value(all_of([predicate.expr, lanes]), None, (predicate,))
        places = [(TRUE, "shared", address.expr)] if is_named else targets(address.expr)
        for condition, place in ((condition, place) for condition, target, place in places if target == "shared"):
            for inside, array, offset in _arrays(state, address, place, is_matrix=box is not None):
                path = all_of([state.path, condition, inside])
                if array is None:
                    _obstruct(state, instruction, all_of([path, mask.expr]), "the address derives from no shared array")
                    continue
                controls = (mask, *reversed(state.controls))
                access = (instruction, operation, array, offset, nbytes, alignment, path, mask.expr, address, controls)
                stored = _stored(state, instruction)
                state.result.shared_accesses.append(kind(*access, state.passes, stored, state.moment, box))


def _parts(state: State, instruction: Instruction, sizes: tuple[Expr, ...]) -> list[_Part]:
    """An mbarrier that a copy signals comes after the data."""
    opcode, modifiers = instruction.opcode, instruction.modifiers
    addresses = [state.value(it, instruction) for it in instruction.addresses if not isinstance(it.base, Group)]
    if opcode in _OPERATIONS and instruction.types and addresses:
        nbytes = instruction.types[-1].bits // 8 * instruction.vector_length
        return [_Part(addresses[0], _OPERATIONS[opcode], constant(nbytes), nbytes), *map(_signal, addresses[1:])]
    if opcode == "mbarrier" or instruction.mnemonic.startswith("cp.async.mbarrier"):
        return [_signal(it)._replace(operation="store" if "init" in modifiers else "atomic") for it in addresses]
    if opcode in ("ldmatrix", "stmatrix") and "m8n8" in modifiers:
        n_rows = _MATRIX_ROWS * next((int(it[1]) for it in modifiers if it in ("x1", "x2", "x4")), 1)
        lanes = table([int(thread % WARP_SIZE < n_rows) for thread in range(state.constants.n_threads)])
        operation: Operation = "load" if opcode == "ldmatrix" else "store"
        return [_Part(it, operation, constant(_MATRIX_ROW_BYTES), _MATRIX_ROW_BYTES, lanes) for it in addresses]
    if opcode == "wgmma":
        return [_of_a_matrix(it) for it in matrix_descriptors.operands(state, instruction) or ()]
    if opcode == "cp" and "tensor" in modifiers:
        if not addresses or (in_the_box := tensor_maps.shared_bytes(state, instruction)) is None:
            return []
        operation = "store" if instruction.spaces[:1] == ("shared",) else "load"
        tile = _Part(addresses[0], operation, constant(in_the_box), tensor_maps.SHARED_ALIGNMENT)
        return [tile, *map(_signal, addresses[1:])]
    if opcode != "cp" or not sizes or len(instruction.spaces) != 2:
        return []
    if "bulk" not in modifiers:
        return [_Part(it, "store", sizes[0], sizes[0].high) for it in addresses[:1]]
    size = cast(sizes[0], _SHARED_ADDRESS)
    operations: tuple[Operation, Operation] = ("atomic" if "reduce" in modifiers else "store", "load")
    sides = zip(addresses, operations, instruction.spaces, strict=False)
    copies = [_Part(at, how, size, _BULK_UNIT, nonnegative(size - 1)) for at, how, space in sides if space == "shared"]
    return [*copies, *map(_signal, addresses[2:])]


def _of_a_matrix(matrix: matrix_descriptors.Matrix) -> _Part:
    reach = sum((count - 1) * stride for count, stride in matrix.axes)
    box = Box(constant(-reach), tuple((constant(count), constant(stride)) for count, stride in matrix.axes))
    last = Value(matrix.offset + reach, None, (matrix.descriptor,))
    return _Part(last, "load", constant(matrix.run_bytes), _BULK_UNIT, box=box)


def _signal(mbarrier: Value) -> _Part:
    return _Part(mbarrier, "atomic", constant(_MBARRIER_BYTES), _MBARRIER_BYTES, kind=Signal)


def _stored(state: State, instruction: Instruction) -> tuple[Expr, ...] | None:
    if instruction.opcode != "st" or not state.slice.follows_floats:
        return None
    sources = getattr(instruction.operands[1], "items", instruction.operands[1:2])
    return tuple(state.value(source, instruction, instruction.types[-1].bits).expr for source in sources)


def _arrays(
    state: State, address: Value, place: Expr, *, is_matrix: bool
) -> Iterator[tuple[Expr, TensorArgument | None, Expr]]:
    """Each `(condition, array, offset)`. An address belongs to the array that it derives from, wherever it lands."""
    arrays = state.constants.shared_arrays
    starts = sorted(_starts(state, address) or arrays)
    if is_matrix:
        # A descriptor keeps too few bits to tell the arrays apart.
        yield TRUE, arrays[starts[0]] if len(starts) == 1 else None, place
        return
    remaining, place = TRUE, cast(place, _SHARED_ADDRESS)
    place = modulo(place, BLOCK_STRIDE) if state.constants.has_clusters else place
    for start in starts:
        is_near = TRUE if start == starts[-1] else between(place, start - SLOT_BYTES // 2, start + SLOT_BYTES // 2 - 1)
        yield all_of([remaining, is_near]), arrays[start], cast(place - start, Word(32, signed=True))
        remaining = all_of([remaining, negate(is_near)])
    if not starts:
        yield TRUE, None, place


def _starts(state: State, address: Value) -> set[int]:
    """The addresses of the shared arrays whose names the value was computed from."""
    found, seen, pending = set(), set(), [address]
    while pending:
        value = pending.pop()
        if value in seen or value.read is not None:
            continue
        seen.add(value)
        if not value.operands and value.expr.is_constant and value.expr.constant in state.constants.shared_arrays:
            found.add(value.expr.constant)
        pending += value.operands
    return found


def _obstruct(state: State, instruction: Instruction, condition: Expr, reason: str, *, is_remote: bool = False) -> None:
    path = all_of([state.path, condition])
    state.result.shared_obstacles.append(Obstacle(instruction, path, reason, may_write=True, is_remote=is_remote))
