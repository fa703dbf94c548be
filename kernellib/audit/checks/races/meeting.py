"""Asks whether two sides touch one byte, and checks a counterexample against the instructions themselves."""

import math
from dataclasses import dataclass

from kernellib.audit.analysis.copies import counterpart
from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.proof import equations
from kernellib.audit.analysis.proof.equations import Outcome, Solution
from kernellib.audit.analysis.proof.replay import Point, Replay
from kernellib.audit.analysis.symbolic.expression import FALSE, TRUE, ZERO, Atom, Expr, atoms_in, remembered, symbol
from kernellib.audit.analysis.symbolic.logic import all_of, less
from kernellib.audit.checks.races.sides import Side
from kernellib.audit.checks.subject import View


@dataclass(frozen=True)
class Lane:
    """One thread at one instruction, and the bytes of the storage that it touches there."""

    access: MemoryAccess
    replay: Replay
    touched: range


def meet(view: View, first: Side, second: Side, condition: Expr, *, quick: bool = False) -> Outcome:
    """With `quick`, it only tries for a proof, and gives up where that would start to take time."""
    claim = all_of([first.live, second.live, condition])
    if claim is FALSE:
        return Outcome()
    # The accesses are compared in the largest unit of which all their addresses and sizes are multiples.
    unit = math.gcd(*(1 << min(it.zeros, 30) for side in (first, second) for it in (side.offset, side.nbytes)))
    places = []
    for number, side in enumerate((first, second)):
        inside = _unit_index(number, side.nbytes.high // unit) * unit
        places.append(side.offset + inside)
        claim = all_of([claim, less(inside, side.nbytes)])
    symbols = (atom for atom in atoms_in([first.offset, first.live]) if atom.op == "symbol")
    counterparts = {atom: counterpart(atom) for atom in symbols if second.own(atom.expr) is not atom.expr}
    return equations.solve(claim, [places[0] - places[1]], view.solver, counterparts, quick=quick)


def _unit_index(side: int, n_units: int) -> Expr:
    return remembered(("unit", side, n_units), lambda: symbol("unit", 0, n_units - 1)).expr if n_units > 1 else ZERO


def lanes_of(view: View, solution: Solution, *sides: Side) -> list[Lane] | None:
    """None if the counterexample does not hold for the instructions, whose footprints may have more lanes than they."""
    lanes = []
    for side in sides:
        member, thread = side.footprint.lane_at(lambda digit: solution.value(side.own(digit)))  # noqa: B023
        roots = [member.offset, member.live, member.access.path, *view.execution.programs]
        roots += [it.index for it in member.access.passes]
        symbols: list[Atom] = [atom for atom in atoms_in(roots) if atom.op == "symbol"]
        replay = solution.replay.at(Point(thread, {atom: solution.value(side.own(atom.expr)) for atom in symbols}))
        if replay.residue(member.live) is not TRUE or not replay.is_certain(member.offset):
            return None
        start = replay.machine(member.offset)
        lanes.append(Lane(member.access, replay, range(start, start + replay.machine(member.nbytes))))
    return lanes if max(it.touched.start for it in lanes) < min(it.touched.stop for it in lanes) else None
