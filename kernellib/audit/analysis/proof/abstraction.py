"""Weaker and much smaller forms of an intricate claim. Refuting any one of them refutes the claim.

A page number may come from hundreds of operations, none of which matters to an access that is masked by a test of that
number. So such a value is replaced with its bounds, and the conditions that are then unrelated are taken apart.
"""

from kernellib.audit.analysis.symbolic.expression import INVENTED, Atom, Expr, atoms_in, make, remembered
from kernellib.audit.analysis.symbolic.logic import CONDITIONS, all_of, conjuncts
from kernellib.audit.analysis.symbolic.rewrite import Arguments, Rewrite, rebuild

# A value counts as intricate beyond this many operations, written out as a tree.
_MOST_OPERATIONS = 200
# These tie a value to its argument too closely to be left out.
_KEPT = frozenset({*CONDITIONS, "cast", "mod", "pointer"})


def weaker_forms(claim: Expr) -> list[Expr]:
    """The smallest comes first. There are none if nothing in the claim is intricate."""
    simpler = _without_intricate_values(claim)
    return [] if simpler is claim else _independent_parts(simpler)


def _without_intricate_values(claim: Expr) -> Expr:
    sizes: dict[Atom, int] = remembered("sizes", dict)
    for atom in atoms_in([claim], lambda atom: atom not in sizes):
        if atom not in sizes:
            sizes[atom] = 1 + sum(sizes[inner] for argument in atom.args for inner, _ in argument.terms)

    def replace(atom: Atom, args: Arguments) -> Expr:
        if atom.op in _KEPT:
            return rebuild(atom, args)
        return make("unknown", (), atom.low, atom.high, atom, INVENTED, atom.zeros)

    return remembered("abstraction", lambda: Rewrite(replace, lambda atom: sizes[atom] > _MOST_OPERATIONS))(claim)


def _independent_parts(claim: Expr) -> list[Expr]:
    """Groups of conjuncts that share nothing but the thread, each with what the claim says of the thread alone."""
    of_the_thread = [part for part in conjuncts(claim) if part.is_per_thread]
    groups: list[tuple[set[Atom], list[Expr]]] = []
    for part in (part for part in conjuncts(claim) if not part.is_per_thread):
        atoms, parts = {atom for atom in atoms_in([part]) if atom.op != "table"}, [part]
        for related in [group for group in groups if not atoms.isdisjoint(group[0])]:
            groups.remove(related)
            atoms, parts = atoms | related[0], parts + related[1]
        groups.append((atoms, parts))
    return [all_of(parts + of_the_thread) for _, parts in sorted(groups, key=lambda group: len(group[0]))] or [claim]
