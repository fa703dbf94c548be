"""Passes a size that stands for a part of a range through Triton, which takes only real integers."""

import ast
from collections.abc import Callable
from typing import Any, Self

import triton

from kernellib.audit.capture import patches
from kernellib.audit.model.ranges.varying import Varying

_ALIGNMENT = 16
# Triton picks an argument's type by where it lies among these.
_TYPE_LIMITS = (-(2**31), 2**31, 2**63)


class Example(int):
    """The value at the run's own size. The part has been narrowed so that Triton compiles the same kernel for all."""

    number: Varying

    @classmethod
    def of(cls, number: Varying) -> Self:
        example = cls(number.example)
        example.number = number
        return example


def install() -> None:
    patches.wrap(triton.JITFunction, "run", _run)


def fix_values(*arguments: Any) -> None:
    """For arguments that are looked up in a table, which may have an entry for just one of their values."""
    for argument in arguments:
        _each(lambda it: _lowered(it, None), argument)


def _run(run: Callable[..., Any], kernel: Any, *args: Any, grid: Any, **kwargs: Any) -> Any:
    def find_grid(named: dict[str, Any]) -> Any:
        return grid({name: _each(_restored, value) for name, value in named.items()})

    def lower(parameter: Any, value: Any) -> Any:
        # A hook gets the arguments as Triton has them, and may do anything with them.
        needs_value = parameter is None or parameter.is_constexpr or kernel.pre_run_hooks
        if needs_value and isinstance(value, Varying) and _is_unused(kernel, parameter):
            return Example.of(value)
        return _each(lambda it: _lowered(it, None if needs_value else parameter), value)

    by_name = {parameter.name: parameter for parameter in kernel.params}
    args = (*map(lower, kernel.params, args), *args[len(kernel.params) :])
    kwargs = {name: lower(by_name.get(name), value) for name, value in kwargs.items()}
    return run(kernel, *args, grid=find_grid if callable(grid) else grid, **kwargs)


def _is_unused(kernel: Any, parameter: Any) -> bool:
    """A `constexpr` may be there only to key an autotuner, and then every value of it compiles to the same code."""
    names = (node.id for node in ast.walk(kernel.parse()) if isinstance(node, ast.Name))
    return parameter is not None and not kernel.pre_run_hooks and parameter.name not in names


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, tuple):
        return function(value)
    items = [_each(function, item) for item in value]
    return value._make(items) if hasattr(value, "_make") else tuple(items)


def _lowered(value: Any, parameter: Any) -> Any:
    return _specialised(value, parameter) if isinstance(value, Varying) else value


def _specialised(value: Any, parameter: Any) -> int:
    if parameter is None:
        return int(value)
    # Each comparison here narrows the part.
    for limit in _TYPE_LIMITS:
        bool(value < limit)
    if not parameter.do_not_specialize:
        if value == 1:
            return 1
        if not parameter.do_not_specialize_on_alignment and value % _ALIGNMENT == 0:
            # In this form the analysis sees the alignment that the compiler relies on.
            value = value // _ALIGNMENT * _ALIGNMENT
    return Example.of(value) if isinstance(value, Varying) else value


def _restored(value: Any) -> Any:
    return value.number if isinstance(value, Example) else value
