"""Follows wrapped integers, and the tensor that each pointer came from, through the interpreter's operations.

A handle whose value differs from what exact arithmetic gives carries an `Exact`. A pointer carries its `origin`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from kernellib.audit.model.records import SourceLine
from kernellib.stepping.access import Wrap

_CAN_WRAP = {"add": ("+", np.add), "sub": ("-", np.subtract), "mul": ("*", np.multiply), "shl": ("<<", np.left_shift)}
# Exclusive or, the high half of a product, and unsigned shifts and remainders are not here. They are how hashes and
# random numbers are made, which wrap on purpose.
_PASSES_ON = (
    "sdiv udiv srem ashr and or minsi maxsi minui maxui iabs icmpEQ icmpNE icmpSLT icmpSLE icmpSGT icmpSGE "
    "icmpULT icmpULE icmpUGT icmpUGE select splat unsplat broadcast expand_dims reshape trans cat join split gather"
)


@dataclass(frozen=True)
class Exact:
    # int64, or bool for a mask.
    data: np.ndarray
    wraps: frozenset[Wrap]


def exact(handle: Any) -> Exact | None:
    return getattr(handle, "exact", None)


def origin(handle: Any) -> Any:
    return getattr(handle, "origin", None)


def intended(handle: Any) -> np.ndarray:
    known = exact(handle)
    if known is not None:
        return known.data
    return handle.data if handle.data.dtype == np.bool_ else handle.data.astype(np.int64)


def tracking(builder: Any, where: Callable[[], SourceLine]) -> dict[str, Callable[..., Any]]:
    """Replacements for the builder's methods. `where` gives the line that is running."""
    rules: dict[str, Callable[..., Any]] = dict.fromkeys(_PASSES_ON.split(), _pass_on)
    rules |= {name: partial(_arithmetic, where, *operation) for name, operation in _CAN_WRAP.items()}
    rules |= {"int_cast": partial(_cast, where), "addptr": _add_pointer, "bitcast": _bitcast}
    return {f"create_{name}": partial(rule, getattr(builder, f"create_{name}")) for name, rule in rules.items()}


def _wraps(*operands: Any) -> frozenset[Wrap]:
    return frozenset().union(*(known.wraps for known in map(exact, operands) if known))


def _mark(result: Any, data: np.ndarray, wraps: frozenset[Wrap]) -> None:
    if wraps and (data != result.data.astype(data.dtype)).any():
        result.exact = Exact(data, wraps)


def _first_wrap(where: Callable[[], SourceLine], result: Any, wide: np.ndarray, describe: Any) -> frozenset[Wrap]:
    wrapped = wide != result.data
    if not wrapped.any():
        return frozenset()
    lane = np.unravel_index(wrapped.argmax(), wrapped.shape)
    text = f"{describe(lane)}{wide[lane]:,}, which {result.dtype.scalar} holds as {result.data[lane]:,}"
    return frozenset([Wrap(where(), text)])


def _arithmetic(where: Callable[[], SourceLine], symbol: str, operation: Any, real: Any, left: Any, right: Any) -> Any:
    result, wraps = real(left, right), _wraps(left, right)
    if result.data.dtype == np.bool_:
        return result
    # An unsigned difference that wraps below zero is the usual way to test both ends of a range at once.
    if result.data.itemsize < 8 and not (symbol == "-" and result.data.dtype.kind == "u"):
        wide = operation(left.data, right.data, dtype=np.int64)

        def describe(lane: tuple[int, ...]) -> str:
            first, second = (np.broadcast_to(each.data, wide.shape)[lane] for each in (left, right))
            return f"{first:,} {symbol} {second:,} = "

        wraps |= _first_wrap(where, result, wide, describe)
    if wraps:
        _mark(result, operation(intended(left), intended(right)), wraps)
    return result


def _cast(where: Callable[[], SourceLine], real: Any, source: Any, *options: Any) -> Any:
    result, wraps = real(source, *options), _wraps(source)
    if result.data.itemsize < source.data.itemsize:
        if result.data.dtype not in (np.int32, np.int16):
            # A cast to a byte or to an unsigned type is a way to pick out the low bits.
            return result
        wraps |= _first_wrap(where, result, source.data.astype(np.int64), lambda lane: "the cast gets ")
    if wraps and result.data.dtype != np.bool_:
        _mark(result, intended(source).astype(np.int64), wraps)
    return result


def _add_pointer(real: Any, pointer: Any, offset: Any) -> Any:
    result = real(pointer, offset)
    result.origin = origin(pointer)
    if wraps := _wraps(pointer, offset):
        itemsize = max(1, pointer.get_element_ty().primitive_bitwidth // 8)
        _mark(result, intended(pointer) + itemsize * intended(offset), wraps)
    return result


def _bitcast(real: Any, source: Any, dtype: Any) -> Any:
    result = real(source, dtype)
    if source.dtype.scalar.is_ptr():
        result.origin, result.exact = origin(source), exact(source)
    return result


def _pass_on(real: Any, *operands: Any) -> Any:
    """Repeat the operation on the exact values, if any operand has them."""
    outcome = real(*operands)
    results = outcome if isinstance(outcome, tuple) else (outcome,)
    handles = [each for each in operands if isinstance(each, TensorHandle)]
    if results[0].dtype.scalar.is_ptr():
        origins = {origin(each) for each in handles if each.dtype.scalar.is_ptr()}
        for result in results:
            result.origin = next(iter(origins)) if len(origins) == 1 else None
    if (wraps := _wraps(*handles)) and not results[0].dtype.scalar.is_floating():
        again = real(*(_exact_handle(each) if isinstance(each, TensorHandle) else each for each in operands))
        for result, wide in zip(results, again if isinstance(again, tuple) else (again,), strict=True):
            _mark(result, wide.data, wraps)
    return outcome


def _exact_handle(handle: Any) -> Any:
    return TensorHandle(intended(handle), tl.int1 if handle.data.dtype == np.bool_ else tl.int64)
