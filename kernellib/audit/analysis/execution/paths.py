"""The branch decisions that lead to a block, and the registers that they bring."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from kernellib.audit.analysis.execution.results import Value
from kernellib.audit.analysis.symbolic.expression import FALSE, TRUE, Expr
from kernellib.audit.analysis.symbolic.logic import all_of, any_of, choose_condition, is_condition, negate
from kernellib.audit.analysis.symbolic.words import select_word

# Any of several routes, each a set of decisions. Kept apart so that the two sides of a branch cancel where they meet.
Route = tuple[Expr, ...]
Routes = tuple[Route, ...]
EVERYWHERE: Routes = ((),)
_MAX_ROUTES = 16


@dataclass(frozen=True)
class Edge:
    """`routes` start at the head of the enclosing loop. `controls` are the predicates of the branches taken."""

    routes: Routes
    registers: dict[str, Value]
    controls: tuple[Value, ...] = ()

    @property
    def condition(self) -> Expr:
        return any_of(map(all_of, _as_one(self.routes)))


def restrict(routes: Routes, decision: Expr) -> Routes:
    if decision is TRUE:
        return routes
    if decision is FALSE:
        return ()
    return tuple(
        route if decision in route else (*route, decision) for route in routes if negate(decision) not in route
    )


def choose(condition: Expr, chosen: Value, otherwise: Value) -> Value:
    if condition is TRUE or chosen is otherwise:
        return chosen
    both_conditions = is_condition(chosen.expr) and is_condition(otherwise.expr)
    pick = choose_condition if both_conditions else select_word
    return Value(pick(condition, chosen.expr, otherwise.expr), None, (chosen, otherwise))


def merge(edges: Sequence[Edge], live: frozenset[str]) -> Edge:
    """Join edges that exclude one another. A register that one of them lacks is undefined there, so any value does."""
    routes = [route for edge in edges for route in edge.routes]
    shared = set(routes[0]).intersection(*routes)
    registers = {name: value for name, value in edges[-1].registers.items() if name in live}
    for edge in reversed(edges[:-1]):
        condition = any_of(all_of(step for step in route if step not in shared) for route in edge.routes)
        for name, value in edge.registers.items():
            if name in live:
                registers[name] = choose(condition, value, registers.get(name, value))
    controls = tuple(dict.fromkeys(control for edge in edges for control in edge.controls))
    return Edge(_simplified(routes), registers, controls)


def _as_one(routes: Sequence[Route]) -> Routes:
    """Decisions that every route makes stay outside the alternatives, where a proof can use them without a case."""
    shared = tuple(step for step in (routes[0] if routes else ()) if all(step in route for route in routes))
    return restrict((shared,), any_of(all_of(step for step in route if step not in shared) for route in routes))


def _simplified(routes: list[Route]) -> Routes:
    if len(routes) > _MAX_ROUTES:
        return _as_one(routes)
    for first, second in combinations(routes, 2):
        differing = list(set(first) ^ set(second))
        if len(differing) == 2 and differing[0] is negate(differing[1]):
            others = [route for route in routes if route is not first and route is not second]
            return _simplified([*others, tuple(step for step in first if step in second)])
    return tuple(routes)
