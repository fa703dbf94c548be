"""Judges a cast to a narrow type by its effect.

If the address without the wrap is in bounds, the wrap is a fault. If it is out of bounds, the cast is how the author
extracts a field, and the wrapped address is the one to check.
"""

from dataclasses import replace

from kernellib.audit.analysis.explain.explainer import location_of
from kernellib.audit.analysis.geometry import storage_extent, ways_out
from kernellib.audit.analysis.proof.solver import Solver
from kernellib.audit.analysis.symbolic.expression import WRAP, Atom, atoms_in
from kernellib.audit.analysis.symbolic.logic import all_of, differs, negate
from kernellib.audit.analysis.symbolic.rewrite import intended, machine, with_casts
from kernellib.audit.analysis.symbolic.words import is_loaded_word
from kernellib.audit.checks.simplifying import SimplifiedAccess
from kernellib.audit.model.findings import Assumption
from kernellib.audit.model.records import Launch
from kernellib.audit.ptx.triton_ir import Cause, causes_in

_EXTRACTS = "A cast to {} extracts a field on purpose, since the whole value would point outside {}."


def with_fields_extracted(
    access: SimplifiedAccess, launch: Launch, solver: Solver
) -> tuple[SimplifiedAccess, list[Assumption]]:
    """The access without the wraps of the casts that extract a field, and an assumption for each."""
    if not access.offset.uses & WRAP:
        return access, []
    wraps = [atom for atom in atoms_in([access.offset]) if atom.op == "wrap"]
    original = access.original
    causes = causes_in(launch.ttir).at(location_of(original.instruction, launch).source)
    casts = [atom for atom in wraps if _is_cast(atom, causes)]
    if not casts:
        return access, []
    outside = ways_out(intended(access.offset), intended(access.nbytes), storage_extent(original.tensor))
    ways = [all_of([access.runs, way]) for way in outside]
    of_data = all(is_loaded_word(atom.args[0]) for atom in casts)
    # A packed word is never an index itself, even if some of its values would happen to be in bounds.
    if not (of_data and any(solver.hunt(way).witness for way in ways)):
        changed = differs(machine(access.offset), intended(access.offset))
        if not solver.refutes(all_of([access.runs, changed, *map(negate, ways)])):
            return access, []
    rewrite = with_casts(casts.__contains__)
    unmasked = rewrite(access.unmasked) if of_data else access.unmasked
    assumptions = []
    for atom in casts:
        lines = [it.source for it in causes if (it.kind, it.bits) == ("cast", atom.data.bits) and it.source]
        statement = _EXTRACTS.format(atom.data, original.tensor.name)
        for source in sorted(lines, key=lambda it: it.line) or [location_of(original.instruction, launch).source]:
            assumptions.append(Assumption(launch.kernel, source.file, source.line, statement))
    return replace(access, offset=rewrite(access.offset), unmasked=unmasked, should_run=intended(unmasked)), assumptions


def _is_cast(wrap: Atom, causes: set[Cause]) -> bool:
    """C++ computes in 32 bits at least, so only Triton has narrower arithmetic. A loaded word has had none."""
    bits = wrap.data.bits
    narrow_arithmetic = any((it.kind, it.bits) == ("arithmetic", bits) for it in causes)
    return is_loaded_word(wrap.args[0]) or (bits <= 16 and not narrow_arithmetic)
