"""What Triton's compiler does differently from Python. Rewritten kernels call these methods."""

import builtins
import inspect
from collections.abc import Callable, Iterator
from functools import partial, reduce
from types import FunctionType, MethodType
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, interpreter_semantic
from triton.runtime.jit import JITFunction

from kernellib.audit.model.cells import restore_cells
from kernellib.stepping import _libdevice
from kernellib.stepping._program import Program
from kernellib.stepping._rewriting import LANGUAGE, PROGRAM, Rewritten, rewrite


class TileAsCondition(TypeError):
    """Triton's compiler refuses this too."""


class Language:
    def __init__(self, program: Program) -> None:
        self._program, self._cells = program, restore_cells()
        self._functions: dict[tuple[object, bool], tuple[Rewritten, Callable[..., Any]]] = {}
        # False inside a reduction, whose combining function is called in an order that a GPU does not keep to.
        self.reports = True

    def call(self, kernel: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Run a kernel or a helper. Triton's own helpers, such as `tl.sum`, are part of the line that uses them."""
        reports = self.reports and not kernel.fn.__module__.startswith("triton.")
        if (kernel.fn, reports) not in self._functions:
            self._functions[kernel.fn, reports] = self._build(kernel, reports)
        rewritten, function = self._functions[kernel.fn, reports]
        if not reports:
            return function(*arguments, **keywords)
        self._program.enter(rewritten, function, arguments, keywords)
        result = function(*arguments, **keywords)
        self._program.leave()
        return result

    def _build(self, kernel: Any, reports: bool) -> tuple[Rewritten, Callable[..., Any]]:
        if isinstance(kernel, InterpretedFunction):
            kernel = JITFunction(kernel.fn)
        rewritten = rewrite(kernel, self._cells, reports)
        # The function gets a copy of its module's names, so that the module stays as it was.
        scope = {name: self.plain(value) for name, value in kernel.get_capture_scope().items()}
        scope |= {LANGUAGE: self, PROGRAM: self._program}
        defaults = tuple(map(self.plain, kernel.fn.__defaults__ or ()))
        return rewritten, FunctionType(rewritten.code, scope, argdefs=defaults)

    @staticmethod
    def plain(value: Any) -> Any:
        """Compile-time values are held as Python's own, since `constexpr * tile` would give a constexpr."""
        return value.value if type(value) is tl.constexpr else value

    def assigned(self, value: Any) -> Any:
        """A number that is assigned to a variable becomes an int32 or a float32."""
        value = self.plain(value)
        return interpreter_semantic.to_tensor(value) if isinstance(value, int | float) else value

    def unpacked(self, values: Any) -> tuple[Any, ...]:
        return tuple(map(self.assigned, values))

    def attribute(self, owner: Any, name: str) -> Any:
        if name == "value" and not hasattr(owner, name):
            return owner
        if name == "T" and isinstance(owner, tl.tensor):
            return tl.trans(owner)
        found = getattr(owner, name)
        if isinstance(found, JITFunction) and isinstance(owner, tl.core.base_value) and name not in vars(owner):
            return partial(found, owner)
        return self.plain(found)

    def callee(self, function: Any) -> Any:
        if function is builtins.min or function is builtins.max:
            return partial(_extreme, function)
        if function is builtins.print:
            return tl.device_print
        if (getattr(function, "__module__", None) or "").endswith("libdevice"):
            return _libdevice.find(function.__name__)
        if tl.core.is_builtin(function):
            # It was imported by name, or given another, so the interpreter's patch of its module has not reached it.
            for module in (tl, tl.math):
                if not tl.core.is_builtin(patched := getattr(module, function.__name__, function)):
                    return patched
            return partial(function, _semantic=interpreter_semantic)
        if isinstance(function, MethodType) and "_semantic" in inspect.signature(function).parameters:
            return partial(function, _semantic=interpreter_semantic)
        return function

    @staticmethod
    def truth(condition: Any) -> bool:
        if isinstance(condition, tl.tensor) and condition.handle.data.size > 1:
            raise TileAsCondition("a condition must be a scalar, and this is a tile; use tl.where")
        return bool(condition)

    @staticmethod
    def negated(value: Any) -> Any:
        return value == 0 if isinstance(value, tl.tensor) else not value

    @staticmethod
    def joined(is_or: bool, *operands: Callable[[], Any]) -> Any:
        """`and` and `or` stop early only at a compile-time value. Between tensors they work lane by lane."""
        tensors = []
        for operand in operands:
            value = operand()
            if isinstance(value, tl.tensor):
                tensors.append(value)
            elif bool(value) == is_or:
                return value
        return reduce(tl.tensor.logical_or if is_or else tl.tensor.logical_and, tensors) if tensors else value

    def static_range(self, arg1: Any, arg2: Any = None, step: Any = None) -> builtins.range:
        counts = builtins.range(*_bounds(arg1, arg2, step))
        self._program.expect_iterations(len(counts))
        return counts

    def range(self, arg1: Any, arg2: Any = None, step: Any = None, *_: object, **options: object) -> Iterator[Any]:
        """The counter has the widest of its bounds' types, and wraps like any other integer."""
        bounds = [interpreter_semantic.to_tensor(each) for each in _bounds(arg1, arg2, step)]
        dtype = reduce(interpreter_semantic.integer_promote_impl, [each.dtype for each in bounds])
        counter, stop, stride = (each.to(dtype).handle for each in bounds)
        end, by = stop.data.item(), stride.data.item()
        self._program.expect_iterations(len(builtins.range(counter.data.item(), end, by)))
        while counter.data.item() < end if by > 0 else counter.data.item() > end:
            yield tl.tensor(counter, dtype)
            counter = interpreter_semantic.builder.create_add(counter, stride)


def _bounds(first: Any, second: Any, step: Any) -> tuple[Any, Any, Any]:
    start, stop = (0, first) if second is None else (first, second)
    return start, stop, 1 if step is None else step


def _extreme(function: Callable[..., Any], *values: Any, **options: Any) -> Any:
    if not any(isinstance(value, tl.tensor) for value in values):
        return function(*values)
    return reduce(partial(tl.minimum if function is builtins.min else tl.maximum, **options), values)
