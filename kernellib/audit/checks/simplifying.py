"""Simplifies an access once, for all the checks that ask about it."""

from dataclasses import dataclass

from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.proof.solver import Solver
from kernellib.audit.analysis.proof.specialising import specialised
from kernellib.audit.analysis.symbolic.expression import WRAP, Atom, Expr
from kernellib.audit.analysis.symbolic.logic import all_of, at_least, conjuncts, less
from kernellib.audit.analysis.symbolic.rewrite import Arguments, Rewrite, intended, machine, rebuild
from kernellib.audit.analysis.symbolic.words import intended_reading


@dataclass(frozen=True)
class SimplifiedAccess:
    original: MemoryAccess
    offset: Expr
    nbytes: Expr
    # Whether a lane reaches the access and is not masked off.
    unmasked: Expr
    # The same condition in wrapping arithmetic, and in exact arithmetic.
    runs: Expr
    should_run: Expr

    def as_executed(self) -> "SimplifiedAccess":
        """The access in wrapping arithmetic alone, for when overflow is not checked."""
        return SimplifiedAccess(
            self.original, machine(self.offset), machine(self.nbytes), self.runs, self.runs, self.runs
        )


class Simplifier:
    def __init__(self, solver: Solver) -> None:
        self._solver = solver
        self._cleaners: dict[Expr, Rewrite] = {}
        self._simplified: dict[MemoryAccess, SimplifiedAccess] = {}

    def simplify(self, access: MemoryAccess) -> SimplifiedAccess:
        if access not in self._simplified:
            self._simplified[access] = self._simplify(access)
        return self._simplified[access]

    def _simplify(self, access: MemoryAccess) -> SimplifiedAccess:
        mask, offset = specialised(access.path, (access.mask, access.offset))
        unmasked, (offset, nbytes) = self.drop_impossible_overflows(all_of([access.path, mask]), offset, access.nbytes)
        return SimplifiedAccess(access, offset, nbytes, unmasked, machine(unmasked), intended(unmasked))

    def drop_impossible_overflows(self, live: Expr, *exprs: Expr) -> tuple[Expr, tuple[Expr, ...]]:
        """Drop each wrap that cannot happen where the wrap-free part of `live` holds."""
        while True:
            given = all_of(part for part in conjuncts(live) if not part.uses & WRAP)
            clean = self._cleaners.get(given) or self._cleaners.setdefault(given, self._cleaner(given))
            cleaned = clean(live)
            if cleaned is live:
                return live, tuple(map(clean, exprs))
            live = cleaned

    def drop_impossible_casts(self, given: Expr, expr: Expr) -> Expr:
        """Drop each cast that changes nothing where `given` holds. An equation cannot be taken apart inside one."""

        def replace(atom: Atom, args: Arguments) -> Expr:
            ways = (at_least(args[0], atom.data.high + 1), less(args[0], atom.data.low)) if atom.op == "cast" else ()
            fits = ways and all(self._solver.refutes_quickly(all_of([given, way])) for way in ways)
            return args[0] if fits else rebuild(atom, args)

        has_casts = any(atom.op == "cast" for atom, _ in expr.terms)
        return Rewrite(replace, lambda atom: bool(atom.args))(expr) if has_casts else expr

    def _cleaner(self, given: Expr) -> Rewrite:
        def replace(atom: Atom, args: Arguments) -> Expr:
            if atom.op == "wrap" and not args[0].uses & WRAP:
                ways = (at_least(args[0], atom.data.high + 1), less(args[0], atom.data.lowest_intended))
                if all(self._solver.refutes_quickly(all_of([given, way])) for way in ways):
                    unsigned = not atom.data.signed
                    if unsigned and not self._solver.refutes_quickly(all_of([given, less(args[0], 0)])):
                        return intended_reading(args[0], atom.data)
                    return args[0]
            return rebuild(atom, args)

        return Rewrite(replace, lambda atom: bool(atom.uses & WRAP))
