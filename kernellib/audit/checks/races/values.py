"""Says when two stores write the same value, which is no race."""

from collections.abc import Iterator

from kernellib.audit.analysis.copies import have_one_origin
from kernellib.audit.analysis.execution.results import MemoryAccess, PureFunction
from kernellib.audit.analysis.symbolic.expression import (
    FALSE,
    INVENTED,
    THREAD,
    TRUE,
    ZERO,
    Atom,
    Expr,
    atoms_in,
    table,
    unknown,
)
from kernellib.audit.analysis.symbolic.logic import all_of, any_of, differs, is_zero, negate
from kernellib.audit.analysis.symbolic.rewrite import from_threads, machine, substitution
from kernellib.audit.checks.races.sides import Side
from kernellib.audit.checks.subject import View
from kernellib.audit.ptx.dataflow import Sources, dataflow

# A value of more operations than this is compared only by what it is computed from.
_MAX_ATOMS = 120
_THREAD_REGISTERS = ("%tid", "%laneid", "%warpid", "%lanemask")


def stored_values(view: View, access: MemoryAccess) -> tuple[Expr, ...]:
    instance = (table(range(view.n_threads)), *(it.index for it in access.passes))
    values = [machine(value) for value in access.stored or ()] if access.operation == "store" else []
    return tuple(
        value if len(atoms_in([value])) <= _MAX_ATOMS else unknown((access.instruction, place), instance, 0, 1)
        for place, value in enumerate(values)
    )


def are_the_same(view: View, first: Side, second: Side) -> Expr:
    """A condition under which both sides certainly leave the same bytes, given that they meet."""
    if not first.stored or not second.stored:
        return FALSE
    if set(first.stored) == set(second.stored) == {ZERO}:
        return TRUE
    if first.nbytes is not second.nbytes or len(first.stored) != len(second.stored):
        return FALSE
    inputs = _inputs(view, first)
    same_inputs = FALSE if inputs is None else all_of(is_zero(it - second.own(it)) for it in inputs)
    return all_of(
        [is_zero(first.offset - second.offset), *map(_Comparison(same_inputs).equal, first.stored, second.stored)]
    )


def certainly_differ(view: View, first: Side, second: Side, *, same_program: bool) -> Expr:
    """Given that `are_the_same` fails, a condition under which some data makes the two values differ."""
    is_followed = not any(map(is_opaque, atoms_in((*first.stored, *second.stored))))
    if first.site != second.site:
        return TRUE
    if is_followed:
        # The same line may compute one value in two ways, so only other data is evidence of another value.
        own, others = _first_floats(first), _first_floats(second)
        is_new = (all_of(any_of(map(differs, a.args, b.args)) for b in others if a.data == b.data) for a in own)
        return any_of(is_new) if own else TRUE
    sources = _sources(view, first, all_possible=False)
    if not same_program:
        # Tiles that overlap often compute the same elements twice, so only the same place of the tile is compared.
        same_place = (is_zero(digit.expr - second.own(digit.expr)) for digit in first.footprint.lattice.digits)
        same_data = (is_zero(it - second.own(it)) for it in _tile_origins(view, first.access, sources))
        return all_of([*same_place, negate(all_of(same_data))])
    by_thread = any(name.startswith(_THREAD_REGISTERS) for name in sources.special_registers) or any(
        access.offset.uses & THREAD for access in _loads(view, sources)
    )
    # What has crossed threads, as in a reduction, may well be the same in all of them.
    return TRUE if by_thread and not sources.crosses_threads else FALSE


def _first_floats(side: Side) -> list[Atom]:
    """The floats that the value starts from: those that are loaded, and those that are converted from integers."""
    functions = (atom for atom in atoms_in(side.stored) if isinstance(atom.data, PureFunction))
    return [atom for atom in functions if atom.data.is_load or not any(it.uses & INVENTED for it in atom.args)]


class _Comparison:
    def __init__(self, same_inputs: Expr) -> None:
        self._same_inputs = same_inputs
        self._known: dict[tuple[Atom, Atom], Expr] = {}

    def equal(self, first: Expr, second: Expr) -> Expr:
        (left, left_rest), (right, right_rest) = (it.split(lambda atom, _: _is_unknown(atom)) for it in (first, second))
        if [c for _, c in left.terms] != [c for _, c in right.terms]:
            return FALSE
        pairs = [(a, b) for (a, _), (b, _) in zip(left.terms, right.terms, strict=True)]
        for pair in (pair for pair in pairs if pair not in self._known):
            self._known[pair] = self._equal_atoms(*pair)
        return all_of([is_zero(left_rest - right_rest), *(self._known[pair] for pair in pairs)])

    def _equal_atoms(self, first: Atom, second: Atom) -> Expr:
        is_alike = have_one_origin(first, second) if first.op == "unknown" else first.data == second.data
        if first.op != second.op or len(first.args) != len(second.args) or not is_alike:
            return FALSE
        # What was not followed is the same for the same thread and iteration, if the programs read the same data.
        return all_of([self._same_inputs if is_opaque(first) else TRUE, *map(self.equal, first.args, second.args)])


def _is_unknown(atom: Atom) -> bool:
    return bool(atom.uses & INVENTED)


def is_opaque(atom: Atom) -> bool:
    return atom.op == "unknown" and not isinstance(atom.data, PureFunction)


def _sources(view: View, side: Side, *, all_possible: bool) -> Sources:
    stores = (member.access.instruction for member in side.footprint.members)
    return dataflow(view.execution.flow).sources(stores, all_possible=all_possible)


def _loads(view: View, sources: Sources) -> list[MemoryAccess]:
    return [access for access in view.execution.accesses if access.instruction in sources.loads]


def _tile_origins(view: View, store: MemoryAccess, sources: Sources) -> Iterator[Expr]:
    """Where the first thread's loads start. A loop that is not around the store is taken at its first iteration."""
    loads, first_thread = _loads(view, sources), from_threads([0] * view.n_threads)
    for load in loads:
        inner = {it.index.atom: ZERO for it in load.passes if it.index.atom and it not in store.passes}
        yield substitution(inner)(first_thread(machine(load.offset)))
    if not loads:
        yield from (
            it
            for axis, it in zip("xyz", view.execution.programs, strict=True)
            if f"%ctaid.{axis}" in sources.special_registers
        )


def _inputs(view: View, side: Side) -> list[Expr] | None:
    """The expressions through which the program enters the stored value. None if it enters in some other way too."""
    sources, programs = _sources(view, side, all_possible=True), view.execution.programs
    inputs: list[Expr] = []
    for name in sorted(sources.special_registers):
        if name.startswith("%ctaid."):
            inputs.append(programs["xyz".index(name[-1])])
        elif not name.startswith((*_THREAD_REGISTERS, "%ntid", "%nctaid")):
            return None
    for load in _loads(view, sources):
        exprs = [machine(it) for it in (load.offset, load.mask, load.path)]
        if load.operation == "atomic" or any(map(is_opaque, atoms_in(exprs))):
            return None
        inputs += _program_parts(exprs, sum(program.uses for program in programs))
    return list(dict.fromkeys(inputs))


def _program_parts(exprs: list[Expr], program_bits: int) -> Iterator[Expr]:
    """The largest parts of the expressions that depend on the program alone."""

    def is_of_programs(atom: Atom) -> bool:
        return not atom.uses & ~(program_bits | INVENTED)

    mixed = atoms_in(exprs, lambda atom: not is_of_programs(atom))
    for expr in (*exprs, *(arg for atom in mixed if not is_of_programs(atom) for arg in atom.args)):
        yield expr.split(lambda atom, _: is_of_programs(atom))[0]
