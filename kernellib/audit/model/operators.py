"""Operators that are compiled already: what a case declares about them, and what a report says of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kernellib.audit.model.errors import UsageError


@dataclass(frozen=True)
class PassedOver:
    """A call whose own kernels were not checked. Its outputs are named as in the operator's schema."""

    operator: str
    file: str
    line: int
    unknown: tuple[str, ...] = ()
    # Such as "ids in 0..63".
    declared: tuple[str, ...] = ()

    @property
    def description(self) -> str:
        parts = [f"{', '.join(self.unknown)} may then hold anything"] * bool(self.unknown)
        parts += [f"declared: {', '.join(self.declared)}"] * bool(self.declared)
        return "; ".join([f"{self.operator} is precompiled, and not checked", *parts])


@dataclass(frozen=True)
class Declaration:
    stand_in: Callable[..., Any] | None = None
    ranges: dict[str, range] = field(default_factory=dict)


_declarations: dict[str, Declaration] = {}


def declare_operator(operator: Any, stand_in: Callable[..., Any] | None = None, /, **ranges: range) -> None:
    """Say what a precompiled operator leaves in its outputs, which the auditor otherwise takes as unknown.

    `operator` is one of `torch.ops`, or its name, as in "_moe_C::topk_softmax". Each keyword names an argument that it
    writes, or `result`, or `result_0` and so on, and gives the range of that tensor's integers. `stand_in` is called in
    the operator's place with its arguments, for outputs whose shapes or ranges depend on those.

    This replaces any earlier declaration for the operator. Outside an audit it has no effect.
    """
    name = str(operator).removeprefix("torch.ops.").replace("::", ".").split(".")
    if len(name) not in (2, 3) or not all(part.isidentifier() for part in name):
        raise UsageError(f'{operator!r} is no operator. Give one of torch.ops, or a name such as "my_library::route".')
    if stand_in is not None and not callable(stand_in):
        raise UsageError(f"{stand_in!r} is no function. Give a range by its output's name, as in result=range(64).")
    for output, values in ranges.items():
        if not isinstance(values, range) or not values or values.step < 0:
            raise UsageError(f"{output} is {values!r}. Give a rising range that is not empty, such as range(-1, 64).")
    _declarations[f"{name[0]}::{name[1]}"] = Declaration(stand_in, ranges)


def declaration_of(operator: str) -> Declaration:
    return _declarations.get(operator, Declaration())
