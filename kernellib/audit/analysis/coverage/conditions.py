"""States that an address lies in a region, or that a store writes it.

That some lane of a store writes an address is a claim of existence, which the solver cannot take under a negation. So
the lane is guessed from the address, by dividing it by the strides. The condition tests the guess, so a wrong one only
costs a proof.
"""

import math
from collections.abc import Iterable, Mapping

from kernellib.audit.analysis.coverage.boxes import without_quotients
from kernellib.audit.analysis.coverage.formulas import Store
from kernellib.audit.analysis.footprints import Footprint
from kernellib.audit.analysis.symbolic.arithmetic import divide, modulo
from kernellib.audit.analysis.symbolic.expression import Atom, Expr, atoms_in, constant, remembered
from kernellib.audit.analysis.symbolic.logic import all_of, any_of, at_least, between, less
from kernellib.audit.analysis.symbolic.rewrite import Arguments, Rewrite, built, rebuild, substitution
from kernellib.audit.model.regions import Region, StridedBox


def in_region(address: Expr, region: Region) -> Expr:
    return any_of(_in_box(address, box) for box in region)


def _in_box(address: Expr, box: StridedBox) -> Expr:
    conditions, place = [between(address, box.start, box.end - 1)], address - box.start
    while box.axes:
        place, box = modulo(place, box.axes[-1].stride), box.inner()
        conditions.append(less(place, box.end - box.start))
    return all_of(conditions)


def common_unit(footprints: Iterable[Footprint | Store], region: Region) -> int:
    """The largest number of bytes of which every address and size is a multiple."""
    sizes = [1 << min(it.zeros, 30) for footprint in footprints for it in (footprint.offset, footprint.nbytes)]
    sizes += [number for box in region for number in (box.start, box.length, *(axis.stride for axis in box.axes))]
    return math.gcd(*sizes)


def with_plain_bounds(expr: Expr) -> Expr:
    """An access's atoms may have bounds that hold only where it runs, but a negated claim looks elsewhere too."""

    def replace(atom: Atom, args: Arguments) -> Expr:
        return rebuild(atom, args) if atom.op == "unknown" else built(atom.op, atom.data, args)

    return remembered("plain bounds", lambda: Rewrite(replace, lambda atom: bool(atom.args)))(expr)


def writes_to(store: Footprint | Store, address: Expr, given: Mapping[Atom, Expr], below: Mapping[Atom, Expr]) -> Expr:
    """A condition that implies that the store writes the address.

    The store's symbols in `given` have those values, and those in `below` must stay under theirs.
    """
    offset, live = without_quotients(with_plain_bounds(store.offset), with_plain_bounds(store.live), (*given, *below))
    nbytes = constant(store.nbytes.low)
    symbols = [atom for atom in atoms_in([offset, live]) if atom.op == "symbol"]
    placing, rest = offset.split(lambda atom, _: atom.op == "symbol" and atom not in given)
    values = {atom: constant(atom.low) for atom in (*symbols, *below)} | dict(given)
    left = address - substitution(values)(rest) - placing.low
    for atom, coefficient in sorted(placing.terms, key=lambda term: (-abs(term[1]), -term[0].high)):
        if atom.low < atom.high:
            steps, left = divide(left, abs(coefficient)), modulo(left, abs(coefficient))
            values[atom] = steps + atom.low if coefficient > 0 else atom.high - steps
    put = substitution(values)
    if any(placing.coefficient(atom) for atom in atoms_in([rest])):
        left = address - put(offset)
    conditions = [between(value, atom.low, atom.high) for atom, value in values.items()]
    conditions += [less(values[atom], limit) for atom, limit in below.items()]
    return all_of([*conditions, put(live), at_least(left, 0), less(left, nbytes)])
