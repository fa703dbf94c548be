"""Which storages a launch may write, and bounds on the integers that it puts there."""

import math
from collections import defaultdict

from kernellib.audit.analysis.execution.global_memory import element_word, initial_range
from kernellib.audit.analysis.execution.results import Execution, MemoryAccess
from kernellib.audit.analysis.outputs import outcome, stored_elements
from kernellib.audit.analysis.proof.solver import Solver
from kernellib.audit.analysis.symbolic.expression import Expr
from kernellib.audit.analysis.symbolic.logic import all_of, conjuncts
from kernellib.audit.analysis.symbolic.rewrite import machine
from kernellib.audit.analysis.symbolic.words import Word
from kernellib.audit.model.findings import Write
from kernellib.audit.model.records import Launch, ValueRange
from kernellib.audit.ptx.syntax import Instruction

Bounds = tuple[int, int]
# These leave either the old value or their operand.
_REPLACING_ATOMICS = frozenset({"exch", "cas", "min", "max"})


def index_stores(execution: Execution) -> frozenset[Instruction]:
    """The stores whose values may be indices later. Bytes are too narrow to be worth following."""
    return frozenset(
        access.instruction
        for access in execution.accesses
        if access.operation != "load" and element_word(access.tensor) and access.tensor.itemsize > 1
    )


def everything(launch: Launch) -> tuple[Write, ...]:
    return tuple(Write(address) for address in dict.fromkeys(tensor.storage.address for tensor in launch.tensors))


def unbounded_writes(launch: Launch, execution: Execution) -> tuple[Write, ...]:
    """The storages that may be written, without bounds on the values, for when no time is left for proofs."""
    if any(obstacle.may_write for obstacle in execution.obstacles):
        return everything(launch)
    addresses = dict.fromkeys(access.tensor.storage.address for access in _stores_to_tensors(launch, execution))
    return tuple(Write(address, is_also_read=_reads_integers(execution, address)) for address in addresses)


def writes(launch: Launch, execution: Execution, solver: Solver) -> tuple[Write, ...]:
    if any(
        obstacle.may_write and not solver.refutes_quickly(machine(obstacle.path)) for obstacle in execution.obstacles
    ):
        return everything(launch)
    stores: dict[int, list[MemoryAccess]] = defaultdict(list)
    for access in _stores_to_tensors(launch, execution):
        address = access.tensor.storage.address
        # For a tensor of floats, it is enough to know that some store writes it.
        known_written = address in stores and element_word(access.tensor) is None
        if known_written or not solver.refutes_quickly(_unmasked(access)):
            stores[address].append(access)
    return tuple(
        Write(address, _stored_range(launch, accesses, solver), *outcome(accesses), _reads_integers(execution, address))
        for address, accesses in stores.items()
    )


def final_ranges(launch: Launch, found: tuple[Write, ...]) -> dict[int, Bounds]:
    """Bounds on what each written storage holds at any time during the launch, where there are any."""
    stored = {write.storage_address: write.values for write in found}
    ranges = {}
    for tensor in launch.tensors:
        values, initial = stored.get(tensor.storage.address), initial_range(tensor)
        views = [other for other in launch.tensors if other.storage.address == tensor.storage.address]
        if values is not None and initial is not None and all(other.dtype == tensor.dtype for other in views):
            ranges[tensor.storage.address] = min(values.low, initial[0]), max(values.high, initial[1])
    return ranges


def _stores_to_tensors(launch: Launch, execution: Execution) -> list[MemoryAccess]:
    """A `__device__` variable is left out, since nothing is ever known of its contents."""
    addresses = {tensor.storage.address for tensor in launch.tensors}
    return [it for it in execution.accesses if it.operation != "load" and it.tensor.storage.address in addresses]


def _reads_integers(execution: Execution, address: int) -> bool:
    return any(
        access.operation != "store" and access.tensor.storage.address == address and element_word(access.tensor)
        for access in execution.accesses
    )


def _unmasked(access: MemoryAccess) -> Expr:
    return machine(all_of([access.path, access.mask]))


def _stored_range(launch: Launch, accesses: list[MemoryAccess], solver: Solver) -> ValueRange | None:
    tensor = accesses[0].tensor
    word, initial = element_word(tensor), initial_range(tensor)
    replaced, added_low, added_high = [], 0, 0
    for access in accesses:
        modifiers = set(access.instruction.modifiers)
        bounds = _operand_bounds(access, word, solver) if word and access.tensor.dtype == tensor.dtype else None
        if bounds is None:
            return None
        if access.operation == "store" or not _REPLACING_ATOMICS.isdisjoint(modifiers):
            replaced.append(bounds)
        elif "add" in modifiers and initial is not None:
            count = _most_executions(launch, access)
            added_low, added_high = added_low + count * min(bounds[0], 0), added_high + count * max(bounds[1], 0)
            replaced.append(initial)
        else:
            return None
    low, high = min(bounds[0] for bounds in replaced) + added_low, max(bounds[1] for bounds in replaced) + added_high
    if word is None or low < word.low or high > word.high or (low, high) == (word.low, word.high):
        return None
    return ValueRange(low, high, tensor.itemsize, attained=False)


def _operand_bounds(access: MemoryAccess, word: Word, solver: Solver) -> Bounds | None:
    live, values = _unmasked(access), set(stored_elements(access, word))
    if not values:
        return None
    if any((value.low, value.high) == (word.low, word.high) for value in values):
        return word.low, word.high
    lowest, highest = min(values, key=lambda value: value.low), max(values, key=lambda value: value.high)
    low, high = -solver.upper_bound(-lowest, live), solver.upper_bound(highest, live)
    for value in values:
        low = low if value.low >= low else min(low, -solver.upper_bound(-value, live))
        high = high if value.high <= high else max(high, solver.upper_bound(value, live))
    return low, high


def _most_executions(launch: Launch, access: MemoryAccess) -> int:
    threads = all_of(part for part in conjuncts(_unmasked(access)) if part.is_per_thread)
    n_threads = sum(threads.thread_values(math.prod(launch.block)))
    n_iterations = math.prod(1 if p.index.is_constant else p.index.high + 1 for p in access.passes)
    return math.prod(launch.grid) * n_threads * n_iterations * len(access.stored or ())
