"""Carries a store's expressions over to a later launch, which may read the same integers to avoid what it skipped."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from kernellib.audit.analysis.execution.global_memory import element_word
from kernellib.audit.analysis.symbolic.arithmetic import divide
from kernellib.audit.analysis.symbolic.contents import Contents, Span
from kernellib.audit.analysis.symbolic.derived import Elements
from kernellib.audit.analysis.symbolic.expression import ZERO, Atom, Expr, Op, atoms_in, remembered, symbol
from kernellib.audit.analysis.symbolic.rewrite import built
from kernellib.audit.model.records import Launch
from kernellib.audit.model.written import Form, Formula, Node, Source

_MOST_NODES = 200


class Store(NamedTuple):
    """At each value of its symbols for which `live` holds, it writes `nbytes` from `offset` on."""

    offset: Expr
    nbytes: Expr
    live: Expr


def formula_of(store: Store) -> Formula | None:
    """None if the store depends on a value that has a meaning only within its launch."""
    atoms = atoms_in(store)
    if len(atoms) > _MOST_NODES or any(
        atom.op in ("unknown", "table", "pointer", "sum", "bisection") for atom in atoms
    ):
        return None
    places = {atom: place for place, atom in enumerate(atoms)}
    spans = list(dict.fromkeys(atom.data for atom in atoms if atom.op == "load"))

    def form(expr: Expr) -> Form:
        return Form(expr.constant, tuple((places[atom], coefficient) for atom, coefficient in expr.terms))

    def data(atom: Atom) -> object:
        if atom.op == "load":
            return spans.index(atom.data), tuple(vars(atom.data).values())
        if atom.op == "lookup":
            return atom.data.name, atom.data.elements.dtype.str, atom.data.elements.tobytes()
        return None if atom.op == "symbol" else atom.data

    nodes = tuple(Node(atom.op, tuple(map(form, atom.args)), atom.low, atom.high, data(atom)) for atom in atoms)
    sources = tuple(Source(span.name, span.attained) for span in spans)
    return Formula(nodes, form(store.offset), form(store.nbytes), form(store.live), sources)


def store_of(formula: Formula, launch: Launch) -> Store:
    """The store in new symbols. Where it read a tensor that this launch has too, the two get the same atoms."""
    values: list[Expr] = []

    def expr(form: Form) -> Expr:
        return sum((values[place] * coefficient for place, coefficient in form.terms), ZERO) + form.constant

    for node in formula.nodes:
        if node.op == "symbol":
            values.append(symbol("earlier", node.low, node.high).expr)
        elif (derived := _derived_element(node, formula.sources, launch, tuple(map(expr, node.args)))) is not None:
            values.append(derived)
        else:
            args, data = tuple(map(expr, node.args)), _data_of(node, formula.sources, launch)
            values.append(built(cast(Op, node.op), data, args))
    return Store(expr(formula.offset), expr(formula.nbytes), expr(formula.live))


def _derived_element(node: Node, sources: Sequence[Source], launch: Launch, args: tuple[Expr, ...]) -> Expr | None:
    """What a load gives, if this launch knows how its tensor was computed."""
    data: Any = node.data
    tensor = next((it for it in launch.tensors if node.op == "load" and it.name == sources[data[0]].tensor), None)
    if tensor is None or tensor.storage.derivation is None:
        return None
    span = Span(*data[1])
    return divide(Elements(launch.tensors).at(tensor.storage.derivation, *args) - span.offset, span.step)


def _data_of(node: Node, sources: Sequence[Source], launch: Launch) -> object:
    data: Any = node.data
    if node.op == "lookup":
        name, dtype, elements = data
        return remembered(("earlier contents", data), lambda: Contents(name, np.frombuffer(elements, dtype)))
    if node.op != "load":
        return data
    source = sources[data[0]]
    span = replace(Span(*data[1]), attained=source.is_free)
    tensor = next((it for it in launch.tensors if it.name == source.tensor), None)
    key = (tensor.storage.address, element_word(tensor)) if tensor else ("earlier span", source.tensor)
    return remembered(key, lambda: span)
