"""Rids the actions of what cannot be enumerated, such as floats. An access then stands for more than it may touch."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from kernellib.audit.analysis.pipelines.actions import Action, NotModelledError, queue_of
from kernellib.audit.analysis.proof.evaluation import VARIABLES, variables_in
from kernellib.audit.analysis.symbolic.expression import FALSE, THREAD, TRUE, Atom, Expr, atoms_in, constant
from kernellib.audit.analysis.symbolic.logic import all_of, negate
from kernellib.audit.analysis.symbolic.rewrite import Arguments, Rewrite, rebuild, substitution
from kernellib.audit.ptx.synchronisation import waits_on_an_mbarrier

# A loop with more iterations, and with no barrier in it, is taken as one access to all that it may touch.
_LONGEST_PLAIN_LOOP = 1 << 16
_MOST_LOADED_VALUES = 1 << 21
# These only add order, so a proof holds without them.
_OPTIONAL = ("warp", "matrices")


def with_peeks_that(actions: list[Action], *, succeed: bool) -> list[Action]:
    """A wait that is not repeated may fail at any time. If it succeeds, it has waited."""

    def replace_result(atom: Atom, args: Arguments) -> Expr:
        origin = atom.data[0] if atom.op == "unknown" and isinstance(atom.data, tuple) else None
        if getattr(origin, "opcode", None) == "mbarrier" and waits_on_an_mbarrier(origin):  # type: ignore[arg-type]
            return constant(atom.high if succeed else atom.low)
        return rebuild(atom, args)

    rewrite = Rewrite(replace_result, lambda atom: bool(atom.args))
    return rewritten([it for it in actions if succeed or it.kind != "peek"], rewrite)


def rewritten(actions: Iterable[Action], rewrite: Rewrite) -> list[Action]:
    changed = (
        replace(it, live=rewrite(it.live), sure=rewrite(it.sure), operands=tuple(map(rewrite, it.operands)))
        for it in actions
    )
    return [it for it in changed if it.live is not FALSE]


def counters_of(action: Action) -> list[Atom]:
    return [it.index.atom for it in action.step.passes if it.index.atom is not None]


class Certainty:
    """The programs, the loops' counters and the integers that steer a whole block's barriers are enumerated."""

    def __init__(self, actions: list[Action], programs: Collection[Atom]) -> None:
        ordering = [it for it in actions if it.kind != "access" and it.kind not in _OPTIONAL]
        self._counters = {it for action in ordering for it in counters_of(action)}
        every_counter = {it for action in actions for it in counters_of(action)}
        self._counters |= {it for it in every_counter if it.high < _LONGEST_PLAIN_LOOP}
        varying = THREAD | sum(it.uses for it in every_counter)
        steering = variables_in(expr for it in ordering for expr in (it.live, *it.operands))
        loads = [it for it in steering if it.op == "load" and not it.uses & varying]
        self.loads = [it for it in loads if it.high - it.low < _MOST_LOADED_VALUES]
        self._enumerated = {*programs, *self.loads, *self._counters}
        self._is_known: dict[Atom, bool] = {}
        # Whether some barrier was left out, so that two accesses may seem to race that do not.
        self.lost_order = False

    def counters(self, action: Action) -> list[Atom]:
        return [it for it in counters_of(action) if it in self._counters]

    def of(self, actions: Iterable[Action]) -> Iterator[Action]:
        for action in actions:
            unknown = [it for it in (action.live, *action.operands) if not self._knows(it)]
            is_in_a_long_loop = self.counters(action) != counters_of(action)
            if action.kind == "access":
                yield self._widened(action, is_in_a_long_loop)
            elif action.kind in _OPTIONAL and (unknown or is_in_a_long_loop):
                self.lost_order = True
            elif unknown:
                cause = sum((it.expr for it in variables_in(unknown) if it not in self._enumerated), FALSE)
                raise NotModelledError(action.instruction, "", cause)
            else:
                yield action

    def _widened(self, action: Action, is_in_a_long_loop: bool) -> Action:
        rank, address, nbytes = action.operands
        if not self._knows(rank):
            raise NotModelledError(action.instruction, "", rank)
        if is_in_a_long_loop and queue_of(action.instruction):
            raise NotModelledError(action.instruction, "its loop may have too many iterations")
        spread, address = address.split(lambda atom, _: not self._knows(atom.expr))
        # A value that a later loop uses is used if that loop's first iteration uses it.
        later = [it for it in variables_in([action.sure]) if it.op == "symbol" and it not in self._enumerated]
        later += [it for it in variables_in([action.sure]) if it in self._counters and it not in counters_of(action)]
        sure = substitution({it: constant(it.low) for it in later})(action.sure)
        is_exact = spread.is_constant and self._knows(nbytes)
        size = (nbytes if self._knows(nbytes) else constant(nbytes.high)) + (spread.high - spread.low)
        foreign = sum(it.uses for it in self._counters.difference(counters_of(action)))
        live, sure = self._bounds(action.live, foreign)[0], self._bounds(sure, foreign)[1] if is_exact else FALSE
        return replace(action, live=live, sure=sure, operands=(rank, address + spread.low, size))

    def _bounds(self, condition: Expr, foreign: int) -> tuple[Expr, Expr]:
        """A condition that follows from this one, and one from which it follows."""
        if self._knows(condition) and not condition.uses & foreign:
            return condition, condition
        atom = condition.terms[0][0]
        if atom.op != "all":
            return TRUE, FALSE
        parts = [self._bounds(it, foreign) for it in atom.args]
        weaker, stronger = all_of(it[0] for it in parts), all_of(it[1] for it in parts)
        return (weaker, stronger) if condition is atom.expr else (negate(stronger), negate(weaker))

    def _knows(self, expr: Expr) -> bool:
        known = self._is_known
        for atom in atoms_in([expr], lambda atom: atom not in known and atom.op not in VARIABLES):
            if atom.op in VARIABLES:
                known[atom] = atom in self._enumerated
            elif atom not in known:
                known[atom] = all(known[inner] for argument in atom.args for inner, _ in argument.terms)
        return all(known[atom] for atom, _ in expr.terms)
