"""What is worth saying of accesses that are not faults: warnings, notes and headroom. None of it is a proof."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace

from kernellib.audit.analysis.execution.results import Execution, MemoryAccess, Value
from kernellib.audit.analysis.execution.tensor_maps import misses_the_map, predicate_of
from kernellib.audit.analysis.explain.explainer import Explainer, location_of
from kernellib.audit.analysis.explain.sites import Site, site_of
from kernellib.audit.analysis.geometry import in_a_gap, storage_extent, view_extent, ways_out
from kernellib.audit.analysis.proof.replay import Replay
from kernellib.audit.analysis.proof.solver import Solver
from kernellib.audit.analysis.symbolic.expression import FALSE, INVENTED, Expr
from kernellib.audit.analysis.symbolic.logic import all_of, at_least, negate
from kernellib.audit.analysis.symbolic.rewrite import intended, machine
from kernellib.audit.analysis.symbolic.words import Word
from kernellib.audit.model.findings import Finding, Headroom, Kind
from kernellib.audit.model.records import Launch

_INT32 = Word(32, signed=True)
# Bounds are tightened for this many of the offsets that look largest.
_HEADROOM_CANDIDATES = 6


def _live(access: MemoryAccess) -> Expr:
    return machine(all_of([access.path, access.mask]))


def check(launch: Launch, execution: Execution, solver: Solver, faulty: set[Site]) -> Iterator[Finding]:
    explainer = Explainer(launch, execution.programs)
    sites: dict[Site, list[MemoryAccess]] = {}
    for access in execution.accesses:
        sites.setdefault(site_of(access, launch), []).append(access)
    for site, accesses in sites.items():
        if site in faulty:
            continue
        yield from _clipped_boxes(launch, accesses, explainer, solver)
        reported: set[Kind] = set()
        # The instructions of a line walk through its tile, so its first and last reach the edges.
        for access in dict.fromkeys((accesses[-1], accesses[0])):
            for kind, claim, offset in _suspicions(access):
                solver.check_time()
                if kind not in reported and claim is not FALSE and (replay := solver.hunt(claim).witness):
                    reported.add(kind)
                    yield (
                        explainer.fragile(access, offset, replay) if offset else explainer.access(kind, access, replay)
                    )


def _clipped_boxes(
    launch: Launch, accesses: list[MemoryAccess], explainer: Explainer, solver: Solver
) -> Iterator[Finding]:
    """A compiler splits the rows of a wide tile among several boxes. Those count as one."""
    tiles: dict[Hashable, list[MemoryAccess]] = {}
    for access in accesses:
        if access.box is not None:
            tiles.setdefault((access.path, predicate_of(access), access.box.axes[1:] or access), []).append(access)
    for boxes in tiles.values():
        claim = machine(all_of(misses_the_map(box, math.prod(launch.block)) for box in boxes))
        if replay := solver.glance(claim).witness:
            yield _clipped_box(explainer, boxes[0], replay)
            return


def _clipped_box(explainer: Explainer, access: MemoryAccess, replay: Replay) -> Finding:
    finding, name = explainer.access("clipped-box", access, replay), access.tensor.name
    assert finding.witness is not None
    effect = "the load gives zeros" if access.operation == "load" else "the store writes nothing"
    advice = "Unless that is meant as padding, check the coordinates against the shape of the tensor map."
    if loaded := finding.witness.loaded:
        advice = f"The coordinates depend on {loaded[0].tensor}, which holds {loaded[0].value:,}. {advice}"
    message = f"A TMA box lies wholly outside {name}, so {effect}, without any error."
    return replace(finding, message=message, advice=advice, landing=None)


def _suspicions(access: MemoryAccess) -> Iterator[tuple[Kind, Expr, Value | None]]:
    live, offset, nbytes = _live(access), machine(access.offset), machine(access.nbytes)
    storage, view = storage_extent(access.tensor), view_extent(access.tensor)
    for outside in ways_out(offset, nbytes, view) if view != storage else ():
        yield "outside-view", all_of([live, outside]), None
    yield "outside-view", all_of([live, in_a_gap(offset, nbytes, access.tensor)]), None
    for outside in ways_out(offset, nbytes, storage) if access.box is None else ():
        yield "masked-lanes", all_of([machine(access.path), negate(machine(access.mask)), outside]), None
    for value, word in narrow_offsets(access):
        if word.bits == 32 and not word.signed and value.instruction and value.read is None:
            yield "fragile", all_of([live, at_least(intended(value.expr), _INT32.high + 1)]), value


def narrow_offsets(access: MemoryAccess) -> Iterator[tuple[Value, Word]]:
    """The values of 32 bits or fewer that are extended on their way into the address."""
    pending, seen = [access.address], set()
    while pending:
        value = pending.pop()
        if value in seen or value.via is not None or value.read is not None:
            continue
        seen.add(value)
        instruction, n_narrow = value.instruction, 0
        if instruction is not None and instruction.types and instruction.types[-1].bits < 64:
            type_ = instruction.types[-1]
            if instruction.opcode != "cvt" and "wide" not in instruction.modifiers:
                continue
            n_narrow = 1 if instruction.opcode == "cvt" else 2
            for operand in value.operands[:n_narrow]:
                if operand.operands or not operand.expr.is_constant:
                    yield operand, Word(type_.bits, type_.kind == "s")
        pending += value.operands[n_narrow:]


def headroom(launch: Launch, execution: Execution, solver: Solver) -> Headroom | None:
    """Every offset is held to the signed limit: a compiler extends with zeros only what it knows to be below that."""
    candidates = {}
    for access in execution.accesses:
        for value, word in narrow_offsets(access):
            expr = intended(value.expr)
            if word.bits == 32 and not (expr.uses & INVENTED and expr.high >= _INT32.high):
                candidates[expr, _live(access)] = (value, access, word)
    best = None
    for expr, live in sorted(candidates, key=lambda key: -key[0].high)[:_HEADROOM_CANDIDATES]:
        if best is not None and expr.high <= best.largest:
            break
        value, access, word = candidates[expr, live]
        largest = max(solver.upper_bound(expr, live), 0)
        if largest <= word.high and (best is None or largest > best.largest):
            source = location_of(value.instruction or access.instruction, launch).source
            best = Headroom(largest, _INT32.high if largest <= _INT32.high else word.high, source, access.tensor.name)
    return best
