"""Executes the markers of an instrumented kernel, and records the accesses to shared memory that they stand before."""

from collections.abc import Iterator
from functools import reduce

from kernellib.audit.analysis.execution.global_memory import targets
from kernellib.audit.analysis.execution.parameters import SLOT_BYTES, WARP_SIZE
from kernellib.audit.analysis.execution.results import MemoryAccess, Moment, Obstacle, Step, Value
from kernellib.audit.analysis.execution.state import State
from kernellib.audit.analysis.symbolic.arithmetic import maximum
from kernellib.audit.analysis.symbolic.expression import TRUE, ZERO, Expr, constant, table
from kernellib.audit.analysis.symbolic.logic import all_of, between, negate, nonnegative
from kernellib.audit.analysis.symbolic.words import Word, cast
from kernellib.audit.model.findings import Operation
from kernellib.audit.model.records import TensorArgument
from kernellib.audit.ptx import instrumenting, synchronisation
from kernellib.audit.ptx.instrumenting import Marker
from kernellib.audit.ptx.syntax import Address, Instruction

_OPERATIONS: dict[str, Operation] = {"ld": "load", "st": "store", "atom": "atomic", "red": "atomic"}
_MATRIX_ROWS, _MATRIX_ROW_BYTES = 8, 16
_MBARRIER_BYTES = 8
_BULK_UNIT = 16
_SHARED_ADDRESS = Word(32, signed=False)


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
    for operand, operation, nbytes, alignment, lanes in parts:
        address = state.value(operand, instruction)
        mask = Value(all_of([predicate.expr, lanes]), None, (predicate,))
        places = [(TRUE, "shared", address.expr)] if is_named else targets(address.expr)
        for condition, place in ((condition, place) for condition, target, place in places if target == "shared"):
            for inside, array, offset in _arrays(state, address, cast(place, _SHARED_ADDRESS)):
                path = all_of([state.path, condition, inside])
                if array is None:
                    _obstruct(state, instruction, all_of([path, mask.expr]), "the address derives from no shared array")
                    continue
                controls = (mask, *reversed(state.controls))
                access = (instruction, operation, array, offset, nbytes, alignment, path, mask.expr, address, controls)
                stored = _stored(state, instruction)
                state.result.shared_accesses.append(MemoryAccess(*access, state.passes, stored, state.moment))


def _parts(
    state: State, instruction: Instruction, sizes: tuple[Expr, ...]
) -> list[tuple[Address, Operation, Expr, int, Expr]]:
    """The address, operation, size, alignment and lanes of each access that it may make to shared memory."""
    opcode, modifiers, addresses = instruction.opcode, instruction.modifiers, instruction.addresses
    if opcode in _OPERATIONS and instruction.types:
        nbytes = instruction.types[-1].bits // 8 * instruction.vector_length
        return [(addresses[0], _OPERATIONS[opcode], constant(nbytes), nbytes, TRUE), *map(_signal, addresses[1:])]
    if opcode == "mbarrier" or instruction.mnemonic.startswith("cp.async.mbarrier"):
        operation: Operation = "store" if "init" in modifiers else "atomic"
        return [(addresses[0], operation, constant(_MBARRIER_BYTES), _MBARRIER_BYTES, TRUE)]
    if opcode in ("ldmatrix", "stmatrix") and "m8n8" in modifiers:
        n_rows = _MATRIX_ROWS * next((int(it[1]) for it in modifiers if it in ("x1", "x2", "x4")), 1)
        lanes = table([int(thread % WARP_SIZE < n_rows) for thread in range(state.constants.n_threads)])
        operation = "load" if opcode == "ldmatrix" else "store"
        return [(addresses[0], operation, constant(_MATRIX_ROW_BYTES), _MATRIX_ROW_BYTES, lanes)]
    if opcode != "cp" or not sizes or len(instruction.spaces) != 2:
        return []
    if "bulk" not in modifiers:
        return [(addresses[0], "store", sizes[0], sizes[0].high, TRUE)]
    size = cast(sizes[0], _SHARED_ADDRESS)
    operations: tuple[Operation, Operation] = ("store", "load")
    sides = zip(addresses, operations, instruction.spaces, strict=False)
    copies = [(at, how, size, _BULK_UNIT, nonnegative(size - 1)) for at, how, space in sides if space == "shared"]
    return [*copies, *map(_signal, addresses[2:])]


def _signal(mbarrier: Address) -> tuple[Address, Operation, Expr, int, Expr]:
    return mbarrier, "atomic", constant(_MBARRIER_BYTES), _MBARRIER_BYTES, TRUE


def _stored(state: State, instruction: Instruction) -> tuple[Expr, ...] | None:
    if instruction.opcode != "st" or not state.slice.follows_floats:
        return None
    sources = getattr(instruction.operands[1], "items", instruction.operands[1:2])
    return tuple(state.value(source, instruction, instruction.types[-1].bits).expr for source in sources)


def _arrays(state: State, address: Value, place: Expr) -> Iterator[tuple[Expr, TensorArgument | None, Expr]]:
    """Each `(condition, array, offset)`. An address belongs to the array that it derives from, wherever it lands."""
    arrays = state.constants.shared_arrays
    starts = sorted(_starts(state, address) or arrays)
    remaining = TRUE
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
