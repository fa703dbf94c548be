"""Keeps the variables and the accesses of one program after each of its statements."""

import inspect
import sys
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl

from kernellib.ops._launch.interpreter import widened
from kernellib.stepping._integers import exact, origin
from kernellib.stepping._program import Program
from kernellib.stepping._rewriting import Rewritten
from kernellib.stepping.access import Access
from kernellib.stepping.recording import RETURNED, Step, StepKind, Value

MAX_STEPS, MAX_BYTES = 10_000, 256 * 2**20


class Recorder(Program):
    keeps_values = True
    # An iteration takes two steps at least.
    max_iterations = MAX_STEPS // 2

    def __init__(self, kernel: str) -> None:
        self._pending: list[Access] = []
        super().__init__(kernel, self._pending.append, keeps_accesses=True)
        self._steps: list[Step] = []
        self._bytes = 0
        # For each open function, its variables, and the accesses of its caller's unfinished statement.
        self._scopes: list[tuple[dict[str, Value], list[Access]]] = []

    def enter(self, rewritten: Rewritten, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        bound = inspect.signature(function).bind(*arguments, **keywords)
        bound.apply_defaults()
        super().enter(rewritten, function, arguments, keywords)
        self._scopes.append(({}, self._pending[:]))
        self._pending.clear()
        self._record("call", bound.arguments)

    def leave(self) -> None:
        super().leave()
        self._pending[:] = self._scopes.pop()[1]

    def step(self, kind: StepKind, outcome: Any = None) -> None:
        if kind == "return":
            self._record(kind, {} if outcome is None else {RETURNED: outcome})
            return
        # Above this frame are the method of `Program` that called it, and then the kernel.
        variables = sys._getframe(2).f_locals
        assigned = () if kind == "loop-end" else self.frames[-1].statement.assigned
        self._record(kind, {name: variables[name] for name in assigned if name in variables}, outcome)

    def _record(self, kind: StepKind, assigned: dict[str, Any], outcome: int | None = None) -> None:
        changed = {part: value for name, held in assigned.items() for part, value in _values(name, held).items()}
        variables, frame = self._scopes[-1][0], self.frames[-1]
        variables.update(changed)
        self._steps.append(
            Step(
                kind,
                frame.rewritten.function,
                frame.statement.line,
                frame.statement.last_line,
                callers=tuple((each.rewritten.function, each.statement.line) for each in self.frames[:-1]),
                iterations=tuple(max(index, 0) for each in self.frames for index in each.iterations),
                variables=dict(variables),
                changed=tuple(changed),
                accesses=tuple(self._pending),
                outcome=outcome,
            )
        )
        arrays = [value.data for value in changed.values() if kind != "call" and isinstance(value.data, np.ndarray)]
        self._bytes += sum(each.nbytes for each in arrays) + sum(2 * each.offsets.nbytes for each in self._pending)
        self._pending.clear()
        if len(self._steps) > MAX_STEPS or self._bytes > MAX_BYTES:
            limit = f"{MAX_STEPS:,} steps" if len(self._steps) > MAX_STEPS else f"{MAX_BYTES >> 20} MiB of values"
            iterations = self._steps[-1].iterations
            loop = f", in iteration {max(iterations):,} of a loop" if iterations else ""
            raise self.error(
                f"the program is too long to record. It passed {limit}{loop}. "
                "Check that its loops end, or choose sizes at which they are shorter."
            )

    def steps(self) -> tuple[Step, ...]:
        """The steps, in which only the wraps that reached an address or a mask are still marked."""
        harmful = {wrap for step in self._steps for access in step.accesses for wrap in access.wraps}

        @cache
        def settled(value: Value) -> Value:
            wraps = tuple(wrap for wrap in value.wraps if wrap in harmful)
            return replace(value, wraps=wraps, intended=value.intended if wraps else None)

        for step in self._steps:
            step.variables.update({name: settled(value) for name, value in step.variables.items() if value.wraps})
        return tuple(self._steps)


def _values(name: str, held: Any) -> dict[str, Value]:
    """One value, or for a tuple or a block pointer that holds tiles or pointers, one for each of its parts."""
    held = held.value if isinstance(held, tl.constexpr) else held
    if isinstance(held, tl.tensor) and hasattr(held.handle, "data"):
        return {name: _tensor_value(held)}
    parts = _parts(held)
    if parts is None:
        is_plain = isinstance(held, int | float | str | None)
        return {name: Value(held if is_plain else getattr(held, "__name__", None) or str(held), "constexpr")}
    found = {part: value for label, each in parts.items() for part, value in _values(name + label, each).items()}
    if any(value.tensor or (value.dtype != "tuple" and np.ndim(value.data)) for value in found.values()):
        return found
    plain = [value.data.item() if isinstance(value.data, np.ndarray) else value.data for value in found.values()]
    return {name: Value(type(held)(*plain) if hasattr(held, "_fields") else tuple(plain), "tuple")}


def _parts(held: Any) -> dict[str, Any] | None:
    if hasattr(held, "_fields"):
        return {f".{field}": getattr(held, field) for field in held._fields}
    if isinstance(held, tuple | list | tl.tuple):
        return {f"[{place}]": each for place, each in enumerate(held)}
    if not isinstance(held, tl.core.base_value) or isinstance(held, tl.dtype):
        return None
    # The interpreter keeps the parts of a tensor descriptor, and in Triton 3.6 of a block pointer, in its handle.
    fields = vars(getattr(held, "handle", held))
    return {f".{field}": _as_tensor(each) for field, each in fields.items() if not field.startswith(("_", "type"))}


def _as_tensor(part: Any) -> Any:
    if isinstance(part, list):
        return [_as_tensor(each) for each in part]
    return tl.tensor(part, part.dtype) if hasattr(part, "get_element_ty") else part


def _tensor_value(tensor: Any) -> Value:
    handle, known = tensor.handle, exact(tensor.handle)
    shape = handle.data.shape if tensor.type.is_block() else ()
    data, meant = widened(handle).data, known.data if known else None
    dtype, region = tensor.dtype, origin(handle)
    if region:
        data, meant = region.offsets(data), None if meant is None else region.offsets(meant)
    return Value(
        data.reshape(shape),
        f"*{dtype.element_ty}" if dtype.is_ptr() else "bool" if dtype.is_int1() else str(dtype),
        region.tensor if region else None,
        None if meant is None else meant.reshape(shape),
        tuple(known.wraps) if known else (),
    )
