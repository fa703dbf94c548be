"""Describes a race, or why one could not be ruled out."""

import math
from collections.abc import Iterator
from dataclasses import replace

from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.explain.explainer import VERBS, location_of, name_of
from kernellib.audit.checks.races.meeting import Lane
from kernellib.audit.checks.races.ordering import is_asynchronous
from kernellib.audit.checks.subject import View
from kernellib.audit.model.cells import short_place
from kernellib.audit.model.findings import Assumption, Finding, Race, RacingAccess
from kernellib.audit.model.records import Launch
from kernellib.audit.ptx.syntax import Instruction

_DISTINCT = "The values of {} are distinct. Two that are equal would race on {}."


def unproved(launch: Launch, first: MemoryAccess, second: MemoryAccess, why: str) -> str:
    place = _place(second.instruction, launch)
    is_itself = place == _place(first.instruction, launch) and first.operation == second.operation
    other = "itself in another thread" if is_itself else f"the {name_of(second)} at {place}"
    return f"the {name_of(first)} may race with {other}: {why}"


def unmodelled(order: Instruction, launch: Launch) -> str:
    return f"{order.mnemonic} ({_place(order, launch)}) may order them, but that is not modelled"


def perhaps_harmless(first: MemoryAccess, second: MemoryAccess) -> str:
    if "load" in (first.operation, second.operation):
        return "they meet with nothing to order them, but the loaded value may be discarded"
    return "they meet with nothing to order them, but they may store the same value"


def perhaps_apart(first: MemoryAccess, second: MemoryAccess) -> str:
    unknown = "whether the loaded value is used, or " * ("load" in (first.operation, second.operation))
    return f"no barrier is known to order them, and it is not known {unknown}whether they meet"


def distinct(launch: Launch, store: MemoryAccess, names: list[str]) -> Iterator[Assumption | Finding]:
    """A search starts at sizes too small for its indices to differ, so an assumption that cannot hold is no fault."""
    source = location_of(store.instruction, launch).source
    yield Assumption(launch.kernel, source.file, source.line, _DISTINCT.format(" and ".join(names), store.tensor.name))
    for index in (it for it in launch.tensors if [it.name] == names):
        values, n_elements = index.storage.values, math.prod(index.shape)
        # A negative index is padding, which may repeat.
        if values is None or not values.attained or values.low < 0:
            continue
        if n_elements > (n_values := (values.high - values.low) // max(values.step, 1) + 1):
            message = (
                f"The {name_of(store)} races unless the values of {index.name} are distinct, "
                f"but it has {n_elements:,} elements and only {n_values:,} possible values."
            )
            advice = "If indices may repeat, use an atomic. If they may not, draw them with randperm."
            yield Finding("repeated-index", launch.kernel, source.file, source.line, message, advice)


def distinct_at(race: Finding, names: list[str]) -> Assumption:
    return Assumption(race.kernel, race.file, race.line, _DISTINCT.format(" and ".join(names), race.tensor))


def _place(instruction: Instruction, launch: Launch) -> str:
    source = location_of(instruction, launch).source
    return short_place(source.file, source.line)


def finding(view: View, first: Lane, second: Lane, *, shared: bool) -> Finding:
    tensor, location = first.access.tensor, location_of(first.access.instruction, view.launch)
    offset = max(first.touched.start, second.touched.start) - (tensor.address - tensor.storage.address)
    one, other = (_racing_access(view, lane) for lane in (first, second))
    same_program = one.witness.program == other.witness.program
    who, byte = "thread of the same block" if same_program else "program", f"byte {offset:,} of {tensor.name}"
    what = VERBS[other.operation] + " too" * (one.operation == other.operation)
    message = f"This line {VERBS[one.operation]} {byte}, which another {who} {what}, and nothing orders the two."
    copies = [lane for lane in (first, second) if shared and is_asynchronous(lane.access)]
    if copies:
        message = f"An asynchronous copy to {byte} may be in flight while the other access touches that byte."
    return Finding(
        "race",
        view.launch.kernel,
        location.source.file,
        location.source.line,
        message,
        _advice(view, first, second, same_program=same_program, has_copy=bool(copies)),
        location.inlined_at,
        location.source,
        one.operation,
        tensor.name,
        one.witness,
        race=Race("shared" if shared else "global", offset, one, other),
    )


def finding_in_a_pipeline(view: View, first: Lane, second: Lane) -> Finding:
    """Both are in shared memory, which may be another block's."""
    found, accesses = finding(view, first, second, shared=True), (first.access, second.access)
    assert found.race is not None
    one, other = found.race.first, found.race.second
    message, byte = found.message, f"byte {found.race.offset_bytes:,} of {one.tensor}"
    advice = (
        "Read a stage only after the wait for its full barrier, and fill it again only after every reader has released "
        "it. Check that wait's parity and stage, and the barrier's counts of arrivals and of bytes."
    )
    if one.witness.program != other.witness.program:
        message = (
            f"This line {VERBS[one.operation]} {byte}, which another block of the cluster {VERBS[other.operation]}"
        )
        message += ", and nothing orders the two."
    if any(it.instruction.opcode == "wgmma" for it in accesses):
        message = f"This line {VERBS[one.operation]} {byte}, while an asynchronous product may be reading it."
        advice += " A product reads its operands until wgmma.wait_group has passed."
    if first.access.instruction.opcode == "mbarrier" and first.access.operation == "store":
        message = f"This line initialises the mbarrier at {byte}, which another thread may use before that."
        advice = "Put a barrier for the block, or for the cluster, between the initialisation and the first use."
    elif any("bulk_group" in it.instruction.modifiers for it in accesses):
        advice = "Pass a barrier before the bulk store, and wait for its group before its source is written again."
    elif not any(it.instruction.opcode == "mbarrier" for it in view.execution.steps):
        advice = "Make both threads pass one barrier between the two accesses, and check its number and thread count."
    return replace(found, message=message, advice=advice)


def _racing_access(view: View, lane: Lane) -> RacingAccess:
    access = lane.access
    witness = view.explainer.witness(lane.replay, access.passes, (access.address, *access.controls))
    return RacingAccess(
        access.operation, access.tensor.name, location_of(access.instruction, view.launch).source, witness
    )


def _advice(view: View, first: Lane, second: Lane, *, same_program: bool, has_copy: bool) -> str:
    both_write = "load" not in (first.access.operation, second.access.operation)
    if not same_program and both_write:
        return "No barrier orders two programs. Mask each program to its own elements, or combine them with an atomic."
    if not same_program:
        return "No barrier orders two programs. Write to another tensor, or move the write to a launch of its own."
    barrier = "tl.debug_barrier()" if view.launch.launcher == "triton" else "a barrier for the block (__syncthreads)"
    if has_copy:
        return f"Before the bytes are used, wait for the copy's group and pass {barrier}. Pass another before a refill."
    iterations = [[lane.replay.machine(it.index) for it in lane.access.passes] for lane in (first, second)]
    if first.access.instruction is second.access.instruction and iterations[0] == iterations[1]:
        return "Let one thread alone store to each address, or combine the values with an atomic."
    if view.launch.launcher != "triton" and first.replay.thread // WARP_SIZE == second.replay.thread // WARP_SIZE:
        barrier += ", or __syncwarp if only one warp takes part,"
    is_reused = any(a != b for a, b in zip(*iterations, strict=False))
    return f"Put {barrier} between the two accesses." + " They are in different iterations." * is_reused
