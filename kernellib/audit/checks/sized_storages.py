"""What the check of unwritten memory needs besides, for a launch that stands for every size of a part."""

import contextlib
from dataclasses import replace
from functools import partial

from kernellib.audit.analysis.coverage.boxes import without_quotients
from kernellib.audit.analysis.coverage.conditions import common_unit, with_plain_bounds, writes_to
from kernellib.audit.analysis.coverage.formulas import Store
from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.explain.explainer import gap
from kernellib.audit.analysis.footprints import Footprint, TooComplexError
from kernellib.audit.analysis.proof.evaluation import variables_in
from kernellib.audit.analysis.proof.solver import Solver
from kernellib.audit.analysis.symbolic.expression import ONE, Atom, Expr, atoms_in, constant, symbol
from kernellib.audit.analysis.symbolic.logic import all_of, conjuncts, less, negate
from kernellib.audit.analysis.symbolic.rewrite import from_threads, machine, substitution
from kernellib.audit.analysis.symbolic.sizes import as_expression, size
from kernellib.audit.checks.subject import View
from kernellib.audit.checks.uninitialised.memory import Memory, memories, stores
from kernellib.audit.model.findings import LaunchResult
from kernellib.audit.model.ranges.launches import RangedLaunch


def revised(view: View, result: LaunchResult) -> LaunchResult:
    """Boxes of bytes cannot say that a storage is written whole at every size, so that is proved here."""
    whole = set()
    for memory in memories(view, shared=False):
        first = memory.accesses[0]
        # Whether a launch that depends on a count reads a tensor is a matter of its inputs, as it is at one size.
        if memory.is_input and view.launch.count is None and not _is_an_input_at_every_size(memory):
            doubt = gap(view.launch, first.instruction, f"{first.tensor.name} may be an input at only some sizes")
            return replace(result, gaps=(*result.gaps, doubt), proved=result.proved - {"uninitialised"})
        with contextlib.suppress(TimeoutError, TooComplexError):
            if not memory.is_input and memory.stores and _is_written_whole(memory):
                whole.add(first.tensor.storage.address)
    writes = (replace(it, written=None) if it.storage_address in whole else it for it in result.writes)
    return replace(result, writes=tuple(writes))


def _is_an_input_at_every_size(memory: Memory) -> bool:
    """At a size where no load comes first, it is an output instead, and its unwritten bytes count."""
    for access in memory.accesses:
        if stores(access):
            return False
        if _is_reached_at_every_size(memory.view, access):
            return True
    return False


def _is_reached_at_every_size(view: View, access: MemoryAccess) -> bool:
    """As far as the size decides it, by the first thread of the first program in its first iteration."""
    path = machine(access.path)
    at_the_start = substitution({atom: constant(atom.low) for atom in atoms_in([path]) if atom.op == "symbol"})
    sized = all_of(part for part in conjuncts(path) if any(atom.op == "size" for atom in atoms_in([part])))
    return view.solver.refutes(negate(from_threads([0] * view.n_threads)(at_the_start(sized))))


def _is_written_whole(memory: Memory) -> bool:
    storage, solver = memory.accesses[0].tensor.storage, memory.view.solver
    nbytes, unit = as_expression(storage.nbytes), common_unit(memory.stores, ())
    address = symbol("place", 0, nbytes.high // unit).expr * unit
    unwritten = (negate(writes_to(store, address, {}, {})) for store in memory.stores)
    if any(_fills_rows_of_varying_length(store, nbytes, unit, solver) for store in memory.stores):
        return True
    answer = solver.decide(all_of([less(address, nbytes), *unwritten]))
    if answer.witness is not None and isinstance(launch := memory.view.launch, RangedLaunch):
        launch.partly_written_at[storage.address] = answer.witness.machine(size())
    return answer.refuted


def _fills_rows_of_varying_length(footprint: Footprint, nbytes: Expr, unit: int, solver: Solver) -> bool:
    """`writes_to` divides by constant strides only, so the address is written in digits of the other strides here."""
    offset, live = without_quotients(with_plain_bounds(footprint.offset), with_plain_bounds(footprint.live))
    strides = sorted(_varying_strides(offset).items(), key=lambda item: item[1].high)
    if not strides or min(stride.low for _, stride in strides) <= 0:
        return False
    address = symbol("place", 0, strides[0][1].high // unit).expr * unit
    digits, conditions = {}, []
    for atom, stride in strides:
        conditions.append(less(address, stride))
        # One value more than the store has, so that a missing row shows.
        digits[atom] = symbol("row", 0, atom.high + 1).expr
        address += substitution({atom: digits[atom]})(offset.split(partial(_is_product_with, atom))[0])
    written = writes_to(Store(offset, footprint.nbytes, live), address, digits, {})
    return solver.refutes(all_of([*conditions, less(address, nbytes), negate(written)]))


def _varying_strides(offset: Expr) -> dict[Atom, Expr]:
    symbols = (atom for atom in atoms_in([offset]) if atom.op == "symbol")
    terms = {atom: offset.split(partial(_is_product_with, atom))[0] for atom in symbols}
    return {atom: substitution({atom: ONE})(products) for atom, products in terms.items() if products.terms}


def _is_product_with(wanted: Atom, atom: Atom, coefficient: int) -> bool:
    """Whether the term is the wanted symbol times a function of the size alone."""
    others = [it for it in atom.args if it is not wanted.expr] if atom.op == "mul" else []
    return len(others) == 1 and all(it.op == "size" for it in variables_in(others))
