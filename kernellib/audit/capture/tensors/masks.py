"""Remembers what a mask such as `index < 0` tested, so that `where(index < 0, 0, index)` is known to hold no -1."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernellib.audit.capture.tensors import contents
from kernellib.audit.capture.tensors.bounds import Bounds


@dataclass(frozen=True)
class _Test:
    mask: tuple[Any, ...]
    tested: tuple[Any, ...]
    # The bounds of the tested elements where the mask is false, and where it is true.
    branches: tuple[Bounds | None, Bounds | None]


_tests: weakref.WeakKeyDictionary[torch.UntypedStorage, _Test] = weakref.WeakKeyDictionary()


def remember(name: str, args: Sequence[Any], mask: Any) -> None:
    if name not in ("lt", "le", "gt", "ge", "eq", "ne") or type(args[1]) is not int or mask.dtype != torch.bool:
        return
    bounds, limit = contents.known_of(args[0]).bounds, args[1]
    if bounds is None or not bounds.low <= limit <= bounds.high:
        return
    if name in ("eq", "ne"):
        low, high = bounds.low + (limit == bounds.low), bounds.high - (limit == bounds.high)
        first, second = _between(low, high), _between(limit, limit)
    else:
        start = limit + (name in ("le", "gt"))
        first, second = _between(bounds.low, start - 1), _between(start, bounds.high)
    branches = (first, second) if name in ("gt", "ge", "eq") else (second, first)
    _tests[mask.untyped_storage()] = _Test(_identity(mask), _identity(args[0]), branches)


def narrowed(name: str, args: Sequence[Any]) -> dict[int, Bounds]:
    """By `id`, tighter bounds for the arguments of which only the elements on one side of a mask reach the result."""
    if name == "where" and args[1] is not args[2]:
        uses = [(args[0], args[1], True), (args[0], args[2], False)]
    elif name == "masked_fill":
        uses = [(args[1], args[0], False)]
    elif name in ("index", "index_put") and len(args[1]) == 1:
        uses = [(args[1][0], args[0], name == "index")]
    else:
        return {}
    found = {}
    for mask, tensor, side in uses:
        test = _tests.get(mask.untyped_storage())
        if (
            test
            and (test.mask, test.tested) == (_identity(mask), _identity(tensor))
            and (bounds := test.branches[side])
        ):
            found[id(tensor)] = bounds
    return found


def _between(low: int, high: int) -> Bounds | None:
    return Bounds(low, high).loosened() if low <= high else None


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal only for the same elements, with no write in between."""
    return contents.state_of(tensor).version, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
