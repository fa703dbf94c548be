"""Tiled copies through a tensor map (TMA).

The hardware clips each box to the map's shape. What is left to go wrong is a coordinate that wraps, and a map that
describes more than its tensor holds. Both show in the last element of the clipped box, which stands for the copy.
Only a load may start at a negative coordinate.
"""

import math

from kernellib.audit.analysis.execution import encoded_maps
from kernellib.audit.analysis.execution import memory_instructions as memory
from kernellib.audit.analysis.execution.global_memory import targets
from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.execution.results import Box, MapFields, MemoryAccess, Value
from kernellib.audit.analysis.execution.state import State
from kernellib.audit.analysis.symbolic.arithmetic import divide, maximum, minimum, multiply
from kernellib.audit.analysis.symbolic.expression import THREAD, TRUE, ZERO, Expr, constant
from kernellib.audit.analysis.symbolic.logic import all_of, any_of, at_least, conjuncts, less
from kernellib.audit.analysis.symbolic.rewrite import from_threads
from kernellib.audit.analysis.symbolic.words import Word, wrap
from kernellib.audit.ptx.syntax import Address, Group, Immediate, Instruction, Operand

_MAP_BYTES = 128
_CHUNK_BYTES = 16
# Of the box in shared memory.
SHARED_ALIGNMENT = 128
_FIELDS = ("global_address", "global_dim", "global_stride", "box_dim", "element_stride", "elemtype")
# By the value of `elemtype`. The types after these are narrower than a byte.
_ITEMSIZES = (1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2, 4, 4)
_SIGNED, _UNSIGNED = Word(32, signed=True), Word(32, signed=False)


def build(state: State, instruction: Instruction) -> bool:
    """`tensormap`: a kernel fills in a map in shared memory, and then publishes it in global memory."""
    if "cp_fenceproxy" in instruction.modifiers and len(instruction.addresses) == 2:
        return _publish(state, instruction)
    if instruction.spaces != ("shared",) or not instruction.addresses or len(instruction.operands) < 2:
        return False
    memory.clobber_shared(state)
    draft = state.map_drafts.setdefault(state.value(instruction.addresses[0], instruction).expr, {})
    name = next((name for name in _FIELDS if name in instruction.modifiers), None)
    axis = instruction.operands[1] if len(instruction.operands) == 3 else Immediate(0)
    if name is not None and isinstance(axis, Immediate):
        path = all_of([state.path, state.predicate(instruction).expr])
        draft[name, axis.value] = state.value(instruction.operands[-1], instruction), path
    return isinstance(axis, Immediate)


def _publish(state: State, instruction: Instruction) -> bool:
    place, source = (state.value(address, instruction) for address in instruction.addresses)
    draft, predicate = state.map_drafts.pop(source.expr, {}), state.predicate(instruction)
    given = conjuncts(all_of([state.path, predicate.expr]))
    # One thread sets each field for all, so the field must be set whenever the map is, and to the same in any thread.
    certain = all(
        not value.expr.uses & THREAD and all(part.is_per_thread or part in given for part in conjuncts(path))
        for value, path in draft.values()
    )
    followed = certain and not state.passes and place.expr not in state.maps
    state.maps[place.expr] = {key: value for key, (value, _) in draft.items()} if followed else {}
    if followed:
        memory.record(state, instruction, "store", place, constant(_MAP_BYTES), predicate)
    return followed


def _map_of(state: State, instruction: Instruction) -> tuple[MapFields, int, tuple[Operand, ...]] | None:
    """The copy's map, the size of its elements and its coordinates, if the map is known and its boxes are dense."""
    match [address.base for address in instruction.addresses if isinstance(address.base, Group)]:
        case [Group(items=(handle, Group(items=operands)))]:
            fields = _fields_at(state, state.value(Address(handle), instruction).expr)
        case _:
            return None
    axes, itemsize = range(len(operands)), _itemsize(fields)
    needed = [(name, axis) for name in ("global_dim", "box_dim", "element_stride") for axis in axes]
    needed += [("global_address", 0), *(("global_stride", axis) for axis in axes[:-1])]
    if not itemsize or set(needed) - set(fields) or ("box_dim", len(operands)) in fields:
        return None
    if any(fields["element_stride", axis].expr is not TRUE for axis in axes):
        return None
    return fields, itemsize, operands


def shared_bytes(state: State, instruction: Instruction) -> int | None:
    """How many bytes a copy touches from its address in shared memory on. A load fills in what it clips."""
    if (found := _map_of(state, instruction)) is None:
        return None
    fields, itemsize, coordinates = found
    box = [fields["box_dim", axis].expr for axis in range(len(coordinates))]
    return itemsize * math.prod(size.constant for size in box) if all(size.is_constant for size in box) else None


def predicate_of(access: MemoryAccess) -> Expr:
    """The mask of a tiled copy without its clipping."""
    return access.controls[0].operands[-1].expr


def misses_the_map(access: MemoryAccess, n_threads: int) -> Expr:
    """Of a tiled copy: that it is made, and that no element of its box lies inside the map.

    Where the warps share out the rows of one tile, as Triton's do, all their boxes must be beyond the rows' ends.
    """
    assert access.box is not None
    is_made = all_of([access.path, predicate_of(access)])
    beside, *others = (less(count, 1) for count, _ in access.box.axes)
    if others and beside.uses & THREAD:
        may_copy = all_of(part for part in conjuncts(is_made) if part.is_per_thread).thread_values(n_threads)
        one_of_each_warp = {thread // WARP_SIZE: thread for thread, may in enumerate(may_copy) if may}
        beside = all_of([beside, *(from_threads([it] * n_threads)(beside) for it in one_of_each_warp.values())])
    return all_of([is_made, any_of([beside, *others])])


def copy(state: State, instruction: Instruction) -> bool:
    """`cp.async.bulk.tensor` and `cp.reduce.async.bulk.tensor`. False if the map is not known."""
    if (found := _map_of(state, instruction)) is None:
        return False
    fields, itemsize, operands = found
    axes = range(len(operands))
    strides = [Value(constant(itemsize)), *(fields["global_stride", axis] for axis in axes[:-1])]
    address, predicate = fields["global_address", 0], state.predicate(instruction)
    loads = instruction.spaces[:1] == ("shared",)
    first, last, extents, overlaps, inputs, negative = address.expr, address.expr, [], [], [], []
    for axis, operand in enumerate(operands):
        start = _read_as(_SIGNED, state.value(operand, instruction, 32), instruction)
        size = _read_as(_UNSIGNED, fields["global_dim", axis], instruction)
        end = start.expr + fields["box_dim", axis].expr
        limit = size.expr
        if axis == 0 and not loads:
            # A store writes whole chunks, so a row of 65 halves is written as 72.
            per_chunk = _CHUNK_BYTES // itemsize
            limit = divide(limit + (per_chunk - 1), per_chunk) * per_chunk
        begin, stop = maximum(start.expr, ZERO), minimum(end, limit)
        first += multiply(begin, strides[axis].expr)
        last += multiply(stop - 1, strides[axis].expr)
        extents.append((stop - begin, strides[axis].expr))
        overlaps += [less(start.expr, size.expr), at_least(end, 1), at_least(size.expr, 1)]
        inputs += [start, size, strides[axis]]
        negative.append(less(start.expr, 0))
    mask = Value(all_of([predicate.expr, *overlaps]), None, (*inputs, predicate))
    box = Box(first - last, tuple(extents))
    corner = Value(last, None, (*inputs, address))
    memory.record(state, instruction, "load" if loads else "store", corner, constant(itemsize), mask, box=box)
    if loads and (nbytes := shared_bytes(state, instruction)):
        state.shared_memory.write(state.value(instruction.addresses[0], instruction).expr, nbytes, TRUE, None)
    elif loads:
        memory.clobber_shared(state)
    else:
        reason = "a coordinate of this TMA store may be negative, which stops the kernel on a GPU"
        state.obstruct(instruction, reason, may_write=False, condition=any_of(negative))
    return True


def _read_as(word: Word, value: Value, instruction: Instruction) -> Value:
    return Value(wrap(value.expr, word), instruction, (value,))


def _itemsize(fields: MapFields) -> int | None:
    if ("itemsize", 0) in fields:
        return fields["itemsize", 0].expr.constant
    code = fields.get(("elemtype", 0))
    known = code is not None and code.expr.is_constant and code.expr.within(0, len(_ITEMSIZES) - 1)
    return _ITEMSIZES[code.expr.constant] if code and known else None


def _fields_at(state: State, handle: Expr) -> MapFields:
    """Empty unless the kernel has published a map there, or the host has passed one that can be read."""
    (_, space, offset), *others = targets(handle)
    passed = None
    if space == "param" and not others:
        passed = state.constants.tensor_map(offset) or encoded_maps.in_parameters(state.constants, offset)
    base = state.constants.parameter(offset, Word(64, signed=True)) if passed else None
    if passed is None or base is None:
        return state.maps.get(handle, {})
    numbers = {
        "global_dim": passed.shape,
        "global_stride": passed.strides_bytes,
        "box_dim": passed.box,
        "element_stride": [1] * len(passed.shape),
        "itemsize": [passed.itemsize],
    }
    fields = {(name, axis): Value(constant(it)) for name, values in numbers.items() for axis, it in enumerate(values)}
    return fields | {("global_address", 0): Value(base)}
