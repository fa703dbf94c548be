"""Hand a condition to z3, as integer arithmetic. Bitwise atoms and long tables enter only by their bounds."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from kernellib.audit.analysis.proof.evaluation import VARIABLES
from kernellib.audit.analysis.proof.replay import Point
from kernellib.audit.analysis.symbolic.expression import Atom, Expr, atoms_in

_MAX_LOOKUP_ENTRIES = 2048
_TEMPLATES = {
    "ge": "(ite (>= {0} 0) 1 0)",
    "eq": "(ite (= {0} 0) 1 0)",
    "select": "(ite (= {0} 1) {1} {2})",
    "mul": "(* {0} {1})",
    # SMT-LIB's division is Euclidean, which rounds down since the divisor is positive.
    "div": "(div {0} {1})",
    "mod": "(mod {0} {1})",
    "min": "(ite (<= {0} {1}) {0} {1})",
    "max": "(ite (>= {0} {1}) {0} {1})",
}


def solve(claim: Expr, seconds: float) -> Point | Literal["refuted", "unknown"]:
    import z3  # Most launches never get here, and the import takes as long as they do.

    atoms = atoms_in([claim])
    context = z3.Context()
    solver = z3.Solver(ctx=context)
    solver.set(timeout=max(1, int(seconds * 1000)))
    solver.from_string(_script(claim, atoms))
    answer = solver.check()
    if answer != z3.sat:
        return "refuted" if answer == z3.unsat else "unknown"
    model = solver.model()

    def value(name: str) -> int:
        return model.eval(z3.Int(name, context), model_completion=True).as_long()

    return Point(value("thread"), {atom: value(_name(atom)) for atom in atoms if atom.op in VARIABLES})


def _script(claim: Expr, atoms: list[Atom]) -> str:
    n_threads = max((len(atom.data) for atom in atoms if atom.op == "table"), default=1)
    bits = [f"bit{i}" for i in range((n_threads - 1).bit_length())]
    lines = [f"(declare-const {bit} Bool)" for bit in bits]
    thread = _sum(["0", *(f"(ite {bit} {1 << i} 0)" for i, bit in enumerate(bits))])
    lines.append(f"(declare-const thread Int) (assert (= thread {thread})) (assert (< thread {n_threads}))")
    memories: dict[object, str] = {}
    for atom in atoms:
        name, definition = _name(atom), _definition(atom, bits)
        if definition is not None:
            lines.append(f"(define-fun {name} () Int {definition})")
            continue
        lines.append(f"(declare-const {name} Int) (assert (<= {_number(atom.low)} {name} {_number(atom.high)}))")
        if atom.op in ("load", "lookup", "sum", "bisection"):
            if atom.data not in memories:
                memories[atom.data] = f"memory{len(memories)}"
                lines.append(f"(declare-fun {memories[atom.data]} ({'Int ' * len(atom.args)}) Int)")
            lines.append(f"(assert (= {name} ({memories[atom.data]} {' '.join(map(_term, atom.args))})))")
    return "\n".join([*lines, f"(assert (= {_term(claim)} 1))"])


def _definition(atom: Atom, bits: list[str]) -> str | None:
    args = [_term(argument) for argument in atom.args]
    if atom.op in _TEMPLATES:
        return _TEMPLATES[atom.op].format(*args)
    if atom.op == "all":
        return f"(ite (and {' '.join(f'(= {argument} 1)' for argument in args)}) 1 0)"
    if atom.op == "cast":
        low = _number(atom.data.low)
        return f"(+ (mod (- {args[0]} {low}) {1 << atom.data.bits}) {low})"
    if atom.op == "pack":
        return _sum([f"(* (mod {part} {1 << atom.data}) {1 << (i * atom.data)})" for i, part in enumerate(args)])
    if atom.op == "pow2":
        exponents = range(atom.args[0].low, atom.args[0].high + 1)
        return _search(args[0], exponents, [1 << exponent for exponent in exponents])
    if atom.op == "table":
        return _table(atom.data, bits)
    if atom.op == "lookup":
        positions = range(len(atom.data.elements))[atom.data.reachable(atom.args[0])]
        if len(positions) <= _MAX_LOOKUP_ENTRIES:
            return _search(args[0], positions, atom.data.at(np.array(positions)).tolist())
    return None


def _table(values: Sequence[int], bits: list[str]) -> str:
    """Nearly every table is a weighted sum of the thread's bits."""
    weights = [values[1 << i] for i in range(len(bits))]
    if all(value == sum(w for i, w in enumerate(weights) if thread >> i & 1) for thread, value in enumerate(values)):
        return _sum(["0", *(f"(ite {bit} {_number(w)} 0)" for bit, w in zip(bits, weights, strict=True) if w)])
    return _search("thread", range(len(values)), values)


def _search(index: str, positions: Sequence[int], values: Sequence[int]) -> str:
    if min(values) == max(values):
        return _number(values[0])
    half = len(values) // 2
    below, above = _search(index, positions[:half], values[:half]), _search(index, positions[half:], values[half:])
    return f"(ite (< {index} {positions[half]}) {below} {above})"


def _name(atom: Atom) -> str:
    return f"atom{atom.order}"


def _number(value: int) -> str:
    return str(value) if value >= 0 else f"(- {-value})"


def _sum(terms: list[str]) -> str:
    return terms[0] if len(terms) == 1 else f"(+ {' '.join(terms)})"


def _term(expr: Expr) -> str:
    terms = [_name(atom) if c == 1 else f"(* {_number(c)} {_name(atom)})" for atom, c in expr.terms]
    return _sum(terms if terms and expr.constant == 0 else [*terms, _number(expr.constant)])
