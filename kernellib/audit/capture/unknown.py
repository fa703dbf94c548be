"""What Python gets in place of a value that only a real run could give, such as a kernel's output or a time.

It may be printed, and arithmetic on it gives another. A truth test is run both ways. Making it a number ends the run.
"""

import contextlib
import math
import numbers
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernellib.audit.capture import bytecode, frames, patches, recording
from kernellib.audit.capture.bytecode import Check
from kernellib.audit.capture.recording import Branch

TEXT = "<unknown>"
NEEDS_A_NUMBER = "Python needs a number that only a real run could give, so what it launches next is unknown."
_NOT_CHECKED = "No kernel runs, so the values that the case prints or asserts are unknown, and not checked."
# Methods of an array, and functions of NumPy, that change none of their arguments.
_REDUCTIONS = {"all": bool, "any": bool, "max": None, "min": None, "sum": None, "mean": float, "std": float}
_REDUCTIONS |= {"allclose": bool, "array_equal": bool, "median": float, "item": None}
_text_is_plain = ContextVar("text_is_plain", default=False)


def refuse(*args: Any, **kwargs: Any) -> NoReturn:
    recording.current().stop(NEEDS_A_NUMBER)


def note_unchecked() -> None:
    run = recording.current()
    run.has_unknown_values = True
    run.note(_NOT_CHECKED)


def may_raise(error: Exception) -> None:
    """For an operation that raises or not, depending on unknown values."""
    note_unchecked()
    if recording.current().choose(Check(failing_answer=True)):
        raise error


def scalar(kind: type) -> Any:
    """An unknown `bool`, `int`, `float` or `complex`."""
    value = Unknown(kind)
    if kind is bool:
        for frame, _ in traceback.walk_stack(frames.user_frame()):
            if frame.f_code.co_filename.startswith(f"{frames.AUDITOR}runner/"):
                break
            if bytecode.compares_identity_with_a_boolean(frame.f_code):
                return bool(value)
    return value


def is_among(tree: Any) -> bool:
    return any(isinstance(leaf, Unknown | UnknownList) for leaf in tree_leaves(tree))


@contextlib.contextmanager
def plain_text() -> Iterator[None]:
    """For code that reports on the case and is no part of it. Its tests of a message are not the case's branches."""
    token = _text_is_plain.set(True)
    try:
        yield
    finally:
        _text_is_plain.reset(token)


class UnknownText(str):
    """Text that shows unknown values. It prints as usual, but cannot be turned back into them."""

    __int__ = __float__ = refuse
    __hash__ = str.__hash__

    def __str__(self) -> str:
        return self

    def __eq__(self, other: object) -> Any:
        return super().__eq__(other) if _text_is_plain.get() else scalar(bool)

    def __ne__(self, other: object) -> Any:
        return super().__ne__(other) if _text_is_plain.get() else scalar(bool)

    def __contains__(self, part: Any) -> bool:
        return _look_for(part, super().__contains__(part))

    def startswith(self, prefix: Any, *limits: Any) -> bool:
        return _look_for(prefix, super().startswith(prefix, *limits))

    def endswith(self, suffix: Any, *limits: Any) -> bool:
        return _look_for(suffix, super().endswith(suffix, *limits))


def _look_for(parts: str | tuple[str, ...], plain_answer: bool) -> bool:
    # Code that lays out text looks for line breaks, which no number holds.
    return bool(scalar(bool)) if "".join(parts).strip() and not _text_is_plain.get() else plain_answer


class Unknown:
    """A number."""

    def __init__(self, kind: type) -> None:
        note_unchecked()
        self.kind = kind
        self._asked_in: list[Branch] | None = None
        self._answer = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(loss.item(), float)` must hold as it does in a real run."""
        return self.kind

    __int__ = __index__ = __float__ = __complex__ = __hash__ = refuse

    def __bool__(self) -> bool:
        run = recording.current()
        if self._asked_in is not run.branches:
            self._answer, self._asked_in = run.choose(), run.branches
        return self._answer

    def __format__(self, specification: str = "") -> str:
        return UnknownText(TEXT)

    __repr__ = __str__ = __format__

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(self.__class__, name):
            refuse()
        raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Unknown, (self.kind,)

    def __round__(self, digits: int | None = None) -> Any:
        return self._like(int if digits is None else self.kind)

    def __abs__(self) -> Any:
        return self._like(int if self.kind is bool else self.kind)

    __neg__ = __pos__ = __invert__ = __abs__

    def _like(self, kind: type) -> Any:
        return scalar(kind)

    def zeros(self) -> Any:
        """A real value of the same shape and type."""
        return self.kind()

    def as_tensor(self) -> torch.Tensor:
        return torch.empty_like(torch.tensor(self.zeros(), device="cpu"))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Unknown, lambda value: value.as_tensor(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.nout > 1 or ufunc.signature:
            refuse()
        operands = [it if isinstance(it, UnknownArray) else _zero_for(it) for it in inputs]
        with np.errstate(all="ignore"):
            dtype = ufunc(*(np.ones((), it.dtype) if hasattr(it, "dtype") else it for it in operands)).dtype
        shape = np.broadcast_shapes(*(getattr(it, "shape", ()) for it in operands))
        return UnknownArray(shape, dtype) if shape else scalar(_kind_of(dtype))

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func.__name__ not in _REDUCTIONS or {"axis", "out", "keepdims"} & set(kwargs):
            refuse()
        if len(args) > 1 and func not in (np.allclose, np.array_equal):
            refuse()
        return scalar(_REDUCTIONS[func.__name__] or self.kind)


class UnknownArray(Unknown):
    """A NumPy array. Writes to it are dropped, since nothing is known of its memory anyway."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().__init__(_kind_of(dtype))
        self.shape, self.dtype, self.ndim, self.size = shape, dtype, len(shape), math.prod(shape)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    __array__ = __dlpack__ = __buffer__ = __reduce_ex__ = refuse

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        part = np.broadcast_to(False, self.shape)[index]
        return UnknownArray(part.shape, self.dtype) if part.shape else scalar(self.kind)

    def __setitem__(self, index: Any, value: Any) -> None:
        pass

    def __bool__(self) -> bool:
        return bool(scalar(bool))

    def __getattr__(self, name: str) -> Any:
        if name in _REDUCTIONS:
            return lambda *args, **kwargs: refuse() if args or kwargs else scalar(_REDUCTIONS[name] or self.kind)
        return super().__getattr__(name)

    def zeros(self) -> Any:
        return np.zeros(self.shape, self.dtype)

    def astype(self, dtype: Any) -> "UnknownArray":
        return UnknownArray(self.shape, np.dtype(dtype))

    def _like(self, kind: type) -> Any:
        return UnknownArray(self.shape, self.dtype)


class UnknownList(list[Any]):
    """The result of `tolist`. Comparing it is one truth test, where a plain list would make one for each element."""

    def __eq__(self, other: object) -> Any:
        return scalar(bool)

    def __ne__(self, other: object) -> Any:
        return scalar(bool)

    __hash__ = None


def _kind_of(dtype: np.dtype[Any]) -> type:
    return type(np.zeros((), dtype).item())


def _zero_for(operand: Any) -> Any:
    if isinstance(operand, Unknown):
        return operand.zeros()
    return operand if isinstance(operand, numbers.Number) else np.asarray(operand)


def _operator(name: str, ufunc: np.ufunc, reflected: bool) -> Callable[[Unknown, Any], Any]:
    def apply(self: Unknown, other: Any) -> Any:
        left, right = (other, self) if reflected else (self, other)
        if isinstance(self, np.ndarray) or isinstance(other, np.ndarray):
            return self.__array_ufunc__(ufunc, "__call__", left, right)
        if name in _COMPARISONS and not isinstance(other, torch.Tensor | str | None):
            # The other side may be any object that compares numbers, such as `pytest.approx`.
            return scalar(bool)
        if not isinstance(other, numbers.Number):
            return NotImplemented
        if name in ("truediv", "floordiv", "mod") and isinstance(right, Unknown):
            may_raise(ZeroDivisionError("division by zero"))
        kinds: set[type] = {bool} if name in ("and", "or", "xor") else {float} if name == "truediv" else {int}
        kinds |= {left.__class__, right.__class__}
        widest = (kind for kind in (complex, float, int, bool) if any(it is kind for it in kinds))
        return scalar(float if any(issubclass(it, np.floating) for it in kinds) else next(widest))

    return apply


_COMPARISONS: dict[str, np.ufunc] = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_COMPARISONS |= {"eq": np.equal, "ne": np.not_equal}
_ARITHMETIC: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_ARITHMETIC |= {"truediv": np.divide, "pow": np.power}
_ARITHMETIC |= {"floordiv": np.floor_divide, "mod": np.remainder, "lshift": np.left_shift, "rshift": np.right_shift}
_ARITHMETIC |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
for _name, _ufunc in (_COMPARISONS | _ARITHMETIC).items():
    setattr(Unknown, f"__{_name}__", _operator(_name, _ufunc, reflected=False))
    if _name in _ARITHMETIC:
        setattr(Unknown, f"__r{_name}__", _operator(_name, _ufunc, reflected=True))


def install() -> None:
    """Let the usual tests of a float take an unknown one. Written in C, they would ask for its number."""
    for name in ("isnan", "isinf", "isfinite", "isclose"):
        patches.wrap(math, name, _test_floats)


def _test_floats(test: Callable[..., bool], *values: Any, **options: Any) -> Any:
    return scalar(bool) if any(type(value) is Unknown for value in values) else test(*values, **options)
