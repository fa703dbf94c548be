"""Loads, stores and atomics."""

from collections.abc import Hashable

from kernellib.audit.analysis.execution import float_bits, warps
from kernellib.audit.analysis.execution.global_memory import element_word, targets
from kernellib.audit.analysis.execution.paths import choose
from kernellib.audit.analysis.execution.results import Box, MemoryAccess, PureFunction, Read, Transfer, Value
from kernellib.audit.analysis.execution.shared_memory import ANYTHING
from kernellib.audit.analysis.execution.state import State
from kernellib.audit.analysis.symbolic import words
from kernellib.audit.analysis.symbolic.expression import INVENTED, THREAD, TRUE, WRAP, ZERO, Expr, atoms_in, constant
from kernellib.audit.analysis.symbolic.logic import (
    all_of,
    conjuncts,
)
from kernellib.audit.analysis.symbolic.rewrite import machine, with_casts
from kernellib.audit.analysis.symbolic.words import Word
from kernellib.audit.model.findings import Operation
from kernellib.audit.model.records import TensorArgument
from kernellib.audit.ptx.syntax import Address, Group, Instruction, Operand, PtxError, Register

# An index picked by comparing floats doubles in size at each step of a reduction, and only its bounds are of use.
_MAX_INVENTED_ATOMS = 24
_LOCAL_MEMORY_STRIDE = 1 << 40
_SHARED_ADDRESS = Word(32, signed=False)
Target = tuple[Expr, TensorArgument, Expr]


def items(operand: Operand) -> tuple[Operand, ...]:
    return operand.items if isinstance(operand, Group) else (operand,)


def _elements(instruction: Instruction, operand: Operand) -> tuple[Operand, ...]:
    """One operand for each element that is moved. The elements of a vector register are not followed."""
    if len(items(operand)) >= instruction.vector_length:
        return items(operand)
    return tuple(Register(f"element {i} on line {instruction.ptx_line}") for i in range(instruction.vector_length))


def bounded(state: State, value: Value, origin: tuple[Hashable, ...]) -> Value:
    """A value from another thread, or only its bounds if it has grown too large."""
    expr = value.expr
    if state.slice.follows_floats and not expr.uses & THREAD:
        # Its bounds would hide that every thread gets the same value.
        return value
    limit = _MAX_INVENTED_ATOMS if expr.uses & INVENTED else state.options.max_crossing_atoms
    if expr.is_per_thread or words.packed(expr) or len(atoms := atoms_in([expr])) <= limit:
        return value
    state.result.coarsened |= not expr.uses & INVENTED
    # A report names the first part of an origin, and the cause of the doubt is the value that was already unknown.
    cause = next((atom.data for atom in atoms if atom.op == "unknown" and isinstance(atom.data, tuple)), ())
    origin = (*cause[:1], *origin)
    pointer, offset = expr.split(lambda atom, _: atom.op == "pointer")
    return Value(
        pointer
        + (state.lost(origin) if expr.uses & WRAP else state.invent(origin, offset.low, offset.high, offset.zeros))
    )


def _shape(instruction: Instruction, n_operands: int, address_at: int) -> tuple[Address, int]:
    """The address operand, and the bytes in one register of the access."""
    operands = instruction.operands
    address = operands[address_at] if len(operands) >= n_operands else None
    if not isinstance(address, Address) or not instruction.types or instruction.types[-1].bits % 8:
        raise PtxError(f"{instruction.mnemonic} needs a type and an address", instruction.ptx_line)
    return address, instruction.types[-1].bits // 8


def _on_chip(state: State, space: str, address: Expr) -> Expr:
    return address if space == "shared" else address + (state.constants.thread + 1) * _LOCAL_MEMORY_STRIDE


def record(
    state: State,
    instruction: Instruction,
    operation: Operation,
    address: Value,
    nbytes: Expr,
    mask: Value,
    stored: tuple[Expr, ...] | None = None,
    alignment: int = 0,
    box: Box | None = None,
) -> list[Target]:
    """Record a global or generic access, and return the tensors that it may reach. By default its size aligns it."""
    reached = []
    for condition, target, offset in targets(address.expr):
        path = all_of([state.path, condition])
        if isinstance(target, TensorArgument):
            controls = (mask, *reversed(state.controls))
            state.result.accesses.append(
                MemoryAccess(
                    instruction,
                    operation,
                    target,
                    offset,
                    nbytes,
                    alignment or nbytes.high,
                    path,
                    mask.expr,
                    address,
                    controls,
                    state.passes,
                    stored,
                    state.moment,
                    box,
                )
            )
            reached.append((condition, target, offset))
            if operation != "load":
                state.global_memory.note_write(target)
        elif target is None:
            reason = "the address derives from no tensor argument"
            state.obstruct(instruction, reason, may_write=operation != "load", condition=all_of([condition, mask.expr]))
        elif target == "shared" and operation != "load" and state.constants.has_clusters:
            # A generic address may be in another block, which makes the same store to this one.
            clobber_shared(state)
        elif target in ("shared", "local") and operation != "load":
            state.shared_memory.write(_on_chip(state, target, offset), nbytes.high, TRUE, None)
    return reached


def loaded(
    state: State, instruction: Instruction, address: Value, reached: list[Target], start: int, nbytes: int, mask: Expr
) -> Value:
    def invent(part: int, low: int, high: int) -> Expr:
        return state.invent((instruction, start, part), low, high)

    # A narrowing in the address is judged at this load, and not again wherever the loaded value goes.
    as_read = with_casts(lambda wrap: wrap.data.bits <= 16 or words.is_loaded_word(wrap.args[0]))
    result = None if len(reached) == len(list(targets(address.expr))) else Value(state.lost((instruction, start)))
    for condition, tensor, offset in reached:
        expr = state.global_memory.read(tensor, as_read(offset) + start, nbytes, invent)
        if "float" in tensor.dtype and expr.uses & INVENTED:
            if state.slice.follows_floats and state.global_memory.is_unchanged(tensor):
                position = offset + (start + tensor.address - tensor.storage.address)
                in_memory = PureFunction((tensor.storage.address, nbytes), is_load=True)
                expr = state.function_of(in_memory, (position,), 8 * nbytes)
            float_bits.noted(expr)
        read = Read(tensor, offset + start, all_of([state.path, condition, mask]), expr)
        value = Value(expr, instruction, (address,), read=read if element_word(tensor) else None)
        result = value if result is None else choose(condition, value, result)
    assert result is not None
    return result


def load(state: State, instruction: Instruction) -> None:
    operand, nbytes = _shape(instruction, 2, 1)
    address, predicate = state.value(operand, instruction), state.predicate(instruction)
    destinations, space = _elements(instruction, instruction.operands[0]), (*instruction.spaces, "global")[0]
    space = "global" if space == "const" else space
    word = Word(8 * nbytes, signed=instruction.types[-1].kind == "s")
    reached = []
    if space == "global":
        reached = record(state, instruction, "load", address, constant(nbytes * len(destinations)), predicate)
    for i, destination in enumerate(destinations):
        if not isinstance(destination, Register) or destination.name not in state.slice.needed:
            continue
        value = None
        if space == "global":
            value = loaded(state, instruction, address, reached, i * nbytes, nbytes, predicate.expr)
        elif space in ("shared", "local") and "shared::cluster" not in instruction.modifiers:
            place = _on_chip(state, space, address.expr + i * nbytes)
            if expected := state.options.messages.get((instruction, i * nbytes)):
                value = expected.in_terms_of(state.constants.programs, [it.index for it in state.passes])
            else:
                value = _read_on_chip(state, (instruction, i), place, nbytes, predicate.expr)
            if space == "shared" and (expected or value is None):
                _note_transfer(state, instruction, i * nbytes, nbytes, value or Value(ZERO))
            if value is not None and nbytes < 4 and _is_literal(value):
                # Compilers write a table of bytes as one word, so to read one of them narrows nothing.
                value = Value(words.cast(value.expr, word), None, (value,))
        elif space == "param":
            expr = state.constants.parameter(address.expr + i * nbytes, Word(word.bits, signed=True))
            value = None if expr is None else Value(expr, instruction)
        value = value or Value(state.lost((instruction, i)))
        if destination.bits > word.bits:
            value = Value(words.wrap(value.expr, word), instruction, (value,))
        state.assign(instruction, destination, value)


def _is_literal(value: Value) -> bool:
    """Whether it is one of several numbers that stand in the code, with no arithmetic on them."""
    seen, pending = {value}, [value]
    while pending:
        part = pending.pop()
        if part.instruction is not None or not (part.operands or part.expr.is_constant):
            return False
        pending += [operand for operand in part.operands if operand not in seen]
        seen.update(part.operands)
    return True


def _read_on_chip(state: State, origin: tuple[Hashable, ...], address: Expr, nbytes: int, mask: Expr) -> Value | None:
    may_be_disturbed = state.slice.has_partial_barriers and origin[0] not in state.slice.undisturbed_loads
    if may_be_disturbed and any(part.is_per_thread for part in conjuncts(state.path)):
        # The store may be in another warp's branch, which comes later in the code.
        return None
    value = state.shared_memory.read(address, nbytes, all_of([state.path, mask]))
    if value is not None:
        return bounded(state, value, origin)
    bounds = state.shared_memory.bounds(address, nbytes)
    return None if bounds is None else Value(state.invent(origin, *bounds))


def store(state: State, instruction: Instruction) -> None:
    operand, nbytes = _shape(instruction, 2, 0)
    address, predicate = state.value(operand, instruction), state.predicate(instruction)
    sources, space = _elements(instruction, instruction.operands[1]), (*instruction.spaces, "global")[0]
    if space == "global":
        stored = _stored(state, instruction, sources, nbytes)
        record(state, instruction, "store", address, constant(nbytes * len(sources)), predicate, stored)
    elif space in ("shared", "local"):
        guard = all_of([state.path, predicate.expr])
        for i, source in enumerate(sources):
            value = state.value(source, instruction, 8 * nbytes)
            if space == "shared":
                _note_transfer(state, instruction, i * nbytes, nbytes, value)
            if "shared::cluster" in instruction.modifiers:
                clobber_shared(state)
            else:
                state.shared_memory.write(_on_chip(state, space, address.expr + i * nbytes), nbytes, guard, value)


def _note_transfer(state: State, instruction: Instruction, offset: int, nbytes: int, value: Value) -> None:
    if state.slice.has_partial_barriers and state.constants.checks_shared_memory and nbytes <= 8:
        address = words.cast(machine(state.value(instruction.addresses[0], instruction).expr), _SHARED_ADDRESS) + offset
        live, is_store = all_of([state.path, state.predicate(instruction).expr]), instruction.opcode == "st"
        transfer = Transfer((instruction, offset), is_store, address, nbytes, live, state.passes, value)
        state.result.transfers.append(transfer)


def _stored(
    state: State, instruction: Instruction, sources: tuple[Operand, ...], nbytes: int
) -> tuple[Expr, ...] | None:
    if instruction not in state.slice.followed_stores:
        return None
    return tuple(state.value(source, instruction, 8 * nbytes).expr for source in sources)


def atomic(state: State, instruction: Instruction) -> None:
    """`atom` and `red`."""
    first = int(instruction.opcode == "atom")
    operand, nbytes = _shape(instruction, first + 2, first)
    address, predicate = state.value(operand, instruction), state.predicate(instruction)
    swaps = "cas" in instruction.modifiers and len(instruction.operands) > first + 2
    sources = _elements(instruction, instruction.operands[first + 1 + swaps])
    reached = []
    if instruction.spaces[:1] == ("shared",):
        state.shared_memory.write(address.expr, nbytes * len(sources), TRUE, None)
    else:
        stored = _stored(state, instruction, sources, nbytes)
        reached = record(state, instruction, "atomic", address, constant(nbytes * len(sources)), predicate, stored)
    for i, destination in enumerate(items(instruction.operands[0]) if first else ()):
        if reached:
            value = loaded(state, instruction, address, reached, i * nbytes, nbytes, predicate.expr)
            value = Value(_before_own_addition(state, instruction, value.expr, reached), instruction, (address,))
        else:
            value = Value(state.data((instruction, i), 8 * nbytes))
        state.assign(instruction, destination, value)


def _before_own_addition(state: State, instruction: Instruction, old: Expr, reached: list[Target]) -> Expr:
    """A counter's upper bound includes every addition, but `atom.add` returns it from before its own."""
    stored = state.result.accesses[-1].stored
    counted = len(reached) == 1 and reached[0][1].storage.address in state.options.final_ranges
    if "add" not in instruction.modifiers or not counted or stored is None or stored[0].low <= 0:
        return old
    return state.invent((instruction, "before"), old.low, max(old.low, old.high - stored[0].low))


def matrix(state: State, instruction: Instruction) -> bool:
    """`ldmatrix` and `stmatrix`. False if the shape is not modelled."""
    loads, n_threads = instruction.opcode == "ldmatrix", state.constants.n_threads
    operand, _ = _shape(instruction, 2, int(loads))
    registers = items(instruction.operands[1 - loads])
    if "m8n8" not in instruction.modifiers or not instruction.spaces or n_threads % 32 or len(registers) > 4:
        return False
    row = state.value(operand, instruction).expr
    guard = all_of([state.path, state.predicate(instruction).expr])
    for i, register in enumerate(registers):
        pieces = warps.matrix_addresses(row, i, n_threads, transposed="trans" in instruction.modifiers)
        nbytes = 4 // len(pieces)
        if not loads:
            value = state.value(register, instruction, 32)
            for j, address in enumerate(pieces):
                part = Value(words.field(value.expr, 16 * j, 8 * nbytes), None, (value,))
                state.shared_memory.write(address, nbytes, guard, part)
            continue
        parts = [_read_on_chip(state, (instruction, i, at), at, nbytes, guard) for at in pieces]
        found = tuple(part for part in parts if part is not None)
        if len(found) < len(parts):
            value = Value(state.lost((instruction, i)))
        else:
            value = found[0] if len(found) == 1 else Value(words.pack([p.expr for p in found], 16), None, found)
        state.assign(instruction, register, bounded(state, value, (instruction, i)))
    return True


def clobber_shared(state: State) -> None:
    state.shared_memory.frames[-1].stores.append(ANYTHING)
