"""The instructions in which the lanes of a warp, or the threads of a block, exchange values."""

from collections.abc import Callable

from kernellib.audit.analysis.execution import (
    integers,
    schedules,
    warps,
)
from kernellib.audit.analysis.execution import memory_instructions as memory
from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.execution.paths import choose
from kernellib.audit.analysis.execution.results import Value
from kernellib.audit.analysis.execution.state import State
from kernellib.audit.analysis.symbolic import arithmetic, logic, words
from kernellib.audit.analysis.symbolic.expression import ONE, TRUE, WRAP, ZERO, Expr, constant, table
from kernellib.audit.analysis.symbolic.rewrite import from_threads
from kernellib.audit.ptx.synchronisation import waits_for_the_block
from kernellib.audit.ptx.syntax import Instruction

_REDUCTIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": Expr.__add__,
    "min": arithmetic.minimum,
    "max": arithmetic.maximum,
    "all": lambda a, b: logic.all_of([a, b]),
    "any": lambda a, b: logic.any_of([a, b]),
}


def _from_first_lane(state: State) -> Callable[[Expr], Expr]:
    return from_threads([thread - thread % WARP_SIZE for thread in range(state.constants.n_threads)])


def _takes_part(state: State, instruction: Instruction) -> Expr:
    """Whether a lane executes this instruction, given that some lane of its warp does."""
    if not state.constants.warps_may_diverge:
        return TRUE
    first_lane = _from_first_lane(state)
    parts = logic.conjuncts(logic.all_of([state.path, state.predicate(instruction).expr]))
    return logic.all_of(part for part in parts if first_lane(part) is not part)


def shuffle(state: State, instruction: Instruction) -> bool:
    source, selector, control = state.sources(instruction, 3)
    mode = next((mode for mode in warps.SHUFFLE_MODES if mode in instruction.modifiers), None)
    n_threads, results = state.constants.n_threads, memory.items(instruction.operands[0])
    if mode is None or n_threads % WARP_SIZE or not results:
        return False
    present = _takes_part(state, instruction)
    members = state.value(instruction.operands[-1], instruction, 32).expr
    if members is not constant(-1):
        # Only the lanes that the mask names take part.
        lane = table([thread % WARP_SIZE for thread in range(n_threads)])
        bit = arithmetic.modulo(arithmetic.divide(members, arithmetic.power_of_two(lane)), 2)
        named = logic.nonnegative(bit - 1) if members.is_per_thread else TRUE
        present = logic.all_of([present, named])
    if selector.expr.is_per_thread and control.expr.is_per_thread:
        sources, valid = warps.shuffle_sources(mode, *(v.expr.thread_values(n_threads) for v in (selector, control)))
        value = memory.bounded(state, source, (instruction, "source")).rewritten(from_threads(sources))
        values = [value, Value(table(valid))]
        # The result matters only in a lane that takes part, so a condition that its source shares with it holds.
        own = logic.conjuncts(present)
        present = logic.all_of(part for part in map(from_threads(sources), own) if part not in own)
    elif (source.expr.uses | selector.expr.uses) & WRAP or words.packed(source.expr):
        return False
    else:
        values = [
            Value(state.invent(instruction, source.expr.low, source.expr.high, source.expr.zeros)),
            Value(state.data(instruction, 1)),
        ]
        present = TRUE if present is TRUE else state.data((instruction, "present"), 1)
    if present is not TRUE:
        # What is read from a lane that has returned is undefined.
        values[0] = choose(present, values[0], Value(state.data((instruction, "absent"), 32)))
    for destination, value in zip(results, values, strict=False):
        state.assign(instruction, destination, value)
    return True


def across_warp(state: State, instruction: Instruction) -> bool:
    """`redux` and `vote` over a whole warp, as the five steps of a butterfly. Lanes that have returned are left out."""
    source, members = state.sources(instruction, 1)[0], state.value(instruction.operands[-1], instruction, 32)
    name = next((name for name in instruction.modifiers if name in _REDUCTIONS), None)
    n_threads = state.constants.n_threads
    if name is None or n_threads % WARP_SIZE or not members.expr.is_constant or members.expr.constant != -1:
        return False
    if name in ("min", "max"):
        source = Value(integers.view(source.expr, integers.word_of(instruction)), instruction, (source,))
    neutral = {"min": constant(source.expr.high), "max": constant(source.expr.low), "all": TRUE}.get(name, ZERO)
    source, combine = choose(_takes_part(state, instruction), source, Value(neutral)), _REDUCTIONS[name]
    for distance in (1, 2, 4, 8, 16):
        if instruction.opcode == "redux":
            source = memory.bounded(state, source, (instruction, distance))
        other = source.rewritten(from_threads([thread ^ distance for thread in range(n_threads)]))
        source = Value(combine(source.expr, other.expr), instruction, (source, other))
        source = schedules.tabulated(state, source)
    # The lanes' expressions are equal in value, but differ in the order of their terms.
    state.assign(instruction, instruction.operands[0], source.rewritten(_from_first_lane(state)))
    return True


def across_block(state: State, instruction: Instruction) -> bool:
    """`bar.red` gives all the threads of the block one result."""
    n_threads = state.constants.n_threads
    if "red" not in instruction.modifiers or not waits_for_the_block(instruction, n_threads):
        return False
    if "popc" in instruction.modifiers:
        result = state.invent((instruction, 0), 0, n_threads, thread=ONE)
    else:
        result = logic.nonnegative(state.invent((instruction, 0), -1, 0, thread=ONE))
    state.assign(instruction, instruction.operands[0], Value(result, instruction))
    return True


def elect(state: State, instruction: Instruction) -> bool:
    """PTX promises only that the same lane is elected each time. It is taken to be the lowest that takes part."""
    members, n_threads = state.value(instruction.operands[-1], instruction, 32).expr, state.constants.n_threads
    results, present = memory.items(instruction.operands[0]), _takes_part(state, instruction)
    if len(results) != 2 or not members.is_per_thread:
        return False
    masks = members.thread_values(n_threads)
    if members is constant(-1):
        # The instruction waits for every lane that has not returned, so those that it finds are in the same branch.
        if not present.is_per_thread:
            return False
        here = present.thread_values(n_threads)
        warps_ = [here[start : start + WARP_SIZE] for start in range(0, n_threads, WARP_SIZE)]
        masks = [mask for warp in warps_ for mask in [sum(bit << lane for lane, bit in enumerate(warp))] * len(warp)]
    elif present is not TRUE:
        return False
    leaders = [max((mask & -mask).bit_length() - 1, 0) for mask in masks]
    is_leader = logic.nonnegative(table([-(thread % WARP_SIZE != it) for thread, it in enumerate(leaders)]))
    for destination, expr in zip(results, (table(leaders), is_leader), strict=True):
        state.assign(instruction, destination, Value(expr, instruction))
    return True
