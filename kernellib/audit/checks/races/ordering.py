"""States that nothing orders two accesses, and says what may order them although it is not modelled."""

from kernellib.audit.analysis.copies import in_thread
from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.symbolic.arithmetic import divide
from kernellib.audit.analysis.symbolic.expression import FALSE, Expr
from kernellib.audit.analysis.symbolic.logic import all_of, any_of, differs, is_zero, less, negate
from kernellib.audit.analysis.symbolic.rewrite import from_threads, machine
from kernellib.audit.checks.races.sides import Side
from kernellib.audit.checks.subject import View
from kernellib.audit.ptx import synchronisation
from kernellib.audit.ptx.dataflow import dataflow
from kernellib.audit.ptx.intervals import Barriers, last_barriers
from kernellib.audit.ptx.slicing import may_touch_global
from kernellib.audit.ptx.syntax import Instruction


def in_different_programs(view: View, second: Side) -> Expr:
    return any_of(differs(program, second.own(program)) for program in view.execution.programs)


def unordered_in_one_block(view: View, first: Side, second: Side, *, shared: bool) -> Expr:
    if view.launch.compiler_manages_shared_memory and _follow_different_barriers(view, first, second):
        return FALSE
    same_thread = is_zero(first.thread - second.thread)
    same_warp = is_zero(divide(first.thread, WARP_SIZE) - divide(second.thread, WARP_SIZE))
    conditions = []
    if not (shared and (is_asynchronous(first.access) or is_asynchronous(second.access))):
        conditions.append(negate(same_thread))
    elif first.footprint is second.footprint:
        conditions.append(
            negate(all_of([same_thread, is_zero(first.position - second.position), _at_once(first, second)]))
        )
    if view.launch.compiler_manages_shared_memory:
        # Triton's warps never diverge, so the lanes of one meet only within a statement.
        # Of a warp's lanes, one alone is elected for a tiled copy.
        at_once = _at_once(first, second) if first.site == second.site and first.access.box is None else FALSE
        conditions.append(any_of([negate(same_warp), at_once]))
    elif not shared and first.site == second.site and all(_is_alike_in_a_warp(view, it) for it in (first, second)):
        # CuTe DSL elects no lane for a TMA store, so each lane of the warp copies the same bytes to the same place.
        conditions.append(
            negate(all_of([same_warp, is_zero(first.position - second.position), _at_once(first, second)]))
        )
    if first.access.moment is not None:
        for earlier, later in ((first, second), (second, first)):
            conditions.append(negate(_has_finished(earlier, later, same_thread, same_warp, shared)))
    return all_of(conditions)


def _follow_different_barriers(view: View, first: Side, second: Side) -> bool:
    """This needs no count of barriers, and so holds in loops of any length. A copy may outlast the next barrier."""
    last = last_barriers(view.execution.flow, view.n_threads)
    sides = [[it.access.instruction for it in side.footprint.members] for side in (first, second)]
    if any(it.opcode == "cp" or it not in last for side in sides for it in side):
        return False
    one, other = (Barriers().union(*(last[it] for it in side)) for side in sides)
    return one.isdisjoint(other)


def is_a_bulk_store(access: MemoryAccess) -> bool:
    return access.operation == "store" and "bulk" in access.instruction.modifiers


def _is_alike_in_a_warp(view: View, side: Side) -> bool:
    return are_alike_in_a_warp(view, [it.access for it in side.footprint.members])


def are_alike_in_a_warp(view: View, stores: list[MemoryAccess]) -> bool:
    """Whether they are bulk stores whose source and target are the same in all the lanes of a warp."""
    if not all(map(is_a_bulk_store, stores)):
        return False
    instructions = {it.instruction for it in stores}
    sources = [it for it in view.execution.shared_accesses if it.instruction in instructions]
    exprs = [it.offset for it in (*stores, *sources)] + [it.box.first for it in stores if it.box]
    first_lane = from_threads([thread - thread % WARP_SIZE for thread in range(view.n_threads)])
    return {it.instruction for it in sources} == instructions and all(first_lane(it) is it for it in exprs)


def is_asynchronous(access: MemoryAccess) -> bool:
    """Of an access to shared memory: whether it may take place after its instruction has ended."""
    return access.instruction.opcode == "cp" and access.operation != "atomic"


def _has_finished(earlier: Side, later: Side, same_thread: Expr, same_warp: Expr, shared: bool) -> Expr:
    then, now = earlier.access.moment, later.access.moment
    assert then is not None
    assert now is not None

    def count(side: Side, expr: Expr, thread: Expr) -> Expr:
        return in_thread(thread)(side.own(machine(expr)))

    if shared and is_asynchronous(earlier.access):
        if "bulk" in earlier.access.instruction.modifiers:
            return FALSE
        # Each thread counts its own groups, so it is the copying thread's count that must have grown.
        issued = count(earlier, then.commits, earlier.thread)
        by_thread, by_warp, by_block = (less(issued, count(later, it, earlier.thread)) for it in now[-3:])
        return any_of([by_block, all_of([same_warp, by_warp]), all_of([same_thread, by_thread])])
    by_block, by_warp = (
        less(count(earlier, before, earlier.thread), count(later, after, later.thread))
        for before, after in ((then.block_barriers, now.block_barriers), (then.warp_barriers, now.warp_barriers))
    )
    in_order = _comes_before(earlier, later) if shared and is_asynchronous(later.access) else FALSE
    return any_of([by_block, all_of([same_warp, by_warp]), all_of([same_thread, in_order])])


def _iterations(first: Side, second: Side) -> list[Expr]:
    """How many iterations the second side is ahead, in each loop around both, from the outermost inwards."""
    pairs = zip(first.access.passes, second.access.passes, strict=False)
    return [
        second.own(b.index) - first.own(a.index) for a, b in pairs if a.index is b.index and not a.index.is_constant
    ]


def _at_once(first: Side, second: Side) -> Expr:
    return all_of(map(is_zero, _iterations(first, second)))


def _comes_before(first: Side, second: Side) -> Expr:
    before = less(first.position, second.position)
    for ahead in reversed(_iterations(first, second)):
        before = any_of([less(-ahead, 0), all_of([is_zero(ahead), before])])
    return before


def unmodelled_order(view: View, *, same_program: bool) -> Instruction | None:
    """An instruction with which the kernel may order its threads in a way that the counts of barriers do not show."""
    instructions = (
        dataflow(view.execution.flow).instructions if same_program or view.launch.cluster != (1, 1, 1) else ()
    )
    barriers = (it for it in instructions if synchronisation.orders_in_another_way(it, view.n_threads))
    return flag_or_lock(view, same_program=same_program) or next(barriers, None)


def flag_or_lock(view: View, *, same_program: bool) -> Instruction | None:
    """An atomic or volatile access orders nothing unless some thread branches on it."""
    flow = dataflow(view.execution.flow)
    steering = flow.steering()
    for instruction in (it for it in flow.instructions if it.opcode != "mbarrier"):
        may_be_a_flag = synchronisation.is_atomic(instruction) or "volatile" in instruction.modifiers
        is_in_reach = same_program or may_touch_global(instruction)
        if may_be_a_flag and is_in_reach and not steering.isdisjoint(instruction.writes):
            return instruction
    return None
