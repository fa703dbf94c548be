"""What the check of unwritten memory needs besides, for a launch that stands for every size of a part."""

import contextlib
from dataclasses import replace

from kernellib.audit.analysis.coverage.conditions import common_unit, writes_to
from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.explain.explainer import gap
from kernellib.audit.analysis.footprints import TooComplexError
from kernellib.audit.analysis.symbolic.expression import atoms_in, constant, symbol
from kernellib.audit.analysis.symbolic.logic import all_of, conjuncts, less, negate
from kernellib.audit.analysis.symbolic.rewrite import from_threads, machine, substitution
from kernellib.audit.analysis.symbolic.sizes import as_expression
from kernellib.audit.checks.subject import View
from kernellib.audit.checks.uninitialised.memory import Memory, memories, stores
from kernellib.audit.model.findings import LaunchResult


def revised(view: View, result: LaunchResult) -> LaunchResult:
    """Boxes of bytes cannot say that a storage is written whole at every size, so that is proved here."""
    whole = set()
    for memory in memories(view, shared=False):
        first = memory.accesses[0]
        if memory.is_input and not _is_an_input_at_every_size(memory):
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
    nbytes, unit = as_expression(memory.accesses[0].tensor.storage.nbytes), common_unit(memory.stores, ())
    address = symbol("place", 0, nbytes.high // unit).expr * unit
    unwritten = (negate(writes_to(store, address, {}, {})) for store in memory.stores)
    return memory.view.solver.refutes(all_of([less(address, nbytes), *unwritten]))
