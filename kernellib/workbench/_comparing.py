"""Pairs the tensors of a case with those of its reference, and finds the first element that differs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernellib.audit import UsageError
from kernellib.stepping.observing import Observed
from kernellib.workbench._running import Calls, copy_of
from kernellib.workbench.results import Wrong

# For a 16-bit or 8-bit type, a few of its steps. For float32, sums of thousands of terms in another order.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2**-8, torch.bfloat16: 2**-6}
_FP8_TOLERANCE = 2**-3
_SHORTEST_ROW = 16
_FEWEST_TO_AVERAGE = 128


@dataclass(frozen=True)
class Output:
    name: str
    # A copy in the CPU's memory, and the tensor itself, whose addresses the kernel stored to.
    value: Tensor
    original: Tensor


def outputs_of(result: Any, calls: Calls, by_name: bool) -> dict[str, Output]:
    """What the case returned, by its place in the result, and then what it may have changed in place, by name."""
    known = calls.written | (dict(calls.frame.f_locals) if calls.frame else {})
    found = {}
    for place, tensor in _leaves(result, ""):
        names = [name for name, each in known.items() if _same_memory(each, tensor)]
        name = place if place and not place.startswith("[") else names[-1] if names else f"result{place}"
        found[place] = Output(name, copy_of(name, tensor).cpu(), tensor)
    for name, tensor in (calls.variables if by_name else calls.written).items():
        if isinstance(tensor, Tensor) and not any(_same_memory(each.original, tensor) for each in found.values()):
            found[f"in place: {name}"] = Output(name, copy_of(name, tensor).cpu(), tensor)
    return found


def _leaves(result: Any, place: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(result, Mapping):
        for key, each in result.items():
            yield from _leaves(each, f"{place}.{key}".removeprefix("."))
    elif isinstance(result, tuple | list):
        for number, each in enumerate(result):
            yield from _leaves(each, f"{place}[{number}]" if place or len(result) > 1 else "")
    elif isinstance(result, Tensor):
        yield place, result
    elif isinstance(result, int | float | np.ndarray | np.number):
        yield place, torch.as_tensor(np.asarray(result))
    elif result is not None:
        raise UsageError(
            f"A {type(result).__name__} cannot be compared. Return tensors, alone or in a tuple or a dict."
        )


def _same_memory(one: Any, other: Tensor) -> bool:
    return isinstance(one, Tensor) and (one.data_ptr(), one.numel()) == (other.data_ptr(), other.numel())


def pair(got: dict[str, Output], expected: dict[str, Output]) -> list[tuple[Output, Tensor]]:
    returned = [[place for place in side if not place.startswith("in place")] for side in (got, expected)]
    if set(returned[0]) != set(returned[1]):
        ours, theirs = (
            ", ".join(each if each[:1].isalpha() else f"result{each}" for each in side) for side in returned
        )
        raise UsageError(
            f"The case returns {ours or 'no tensor'}, and its reference {theirs or 'no tensor'}. "
            "Both must return their outputs in the same form."
        )
    return [(each, expected[place].value) for place, each in got.items() if place in expected]


def tolerance_of(got: Tensor, expected: Tensor) -> float:
    """That of the coarser type. Integers must be equal."""
    if not got.is_floating_point():
        return 0.0
    return max(_TOLERANCES.get(each.dtype, _FP8_TOLERANCE) for each in (got, expected) if each.is_floating_point())


def first_wrong(output: Output, expected: Tensor, rtol: float | None, atol: float | None) -> Wrong | None:
    got, drift = output.value, None
    if got.is_floating_point() or expected.is_floating_point():
        tolerance = tolerance_of(got, expected) if rtol is None else rtol
        got, expected = got.double(), expected.double()
        wrong = _differs(got, expected, tolerance, atol)
        # Rounding errors average out. A scale that is 1% off does not, though it is within two steps of bfloat16.
        if (
            not wrong.any()
            and rtol is None
            and atol is None
            and abs(mean := _mean_error(got, expected)) > tolerance / 2
        ):
            wrong, drift = _differs(got, expected, tolerance / 2, 0.0), mean
    else:
        got, expected = got.long(), expected.long()
        wrong = got != expected
    if not wrong.any():
        return None
    index = tuple(map(int, np.unravel_index(int(wrong.flatten().byte().argmax()), wrong.shape)))
    return Wrong(output.name, index, got[index].item(), expected[index].item(), int(wrong.sum()), wrong.numel(), drift)


def _differs(got: Tensor, expected: Tensor, rtol: float, atol: float | None) -> Tensor:
    floor = rtol * _typical_size(expected) if atol is None else atol
    close = expected.isfinite() & ((got - expected).abs() <= floor + rtol * expected.abs())
    return ~(close | (got == expected) | (got.isnan() & expected.isnan()))


def _mean_error(got: Tensor, expected: Tensor) -> float:
    """The mean relative error of the larger elements, with its sign. It is 0 if they are too few to average."""
    larger = expected.isfinite() & (expected != 0) & (expected.abs() >= _typical_size(expected))
    return float((got[larger] / expected[larger]).mean() - 1) if larger.sum() >= _FEWEST_TO_AVERAGE else 0.0


def _typical_size(expected: Tensor) -> Tensor:
    """A sum that cancels to nearly zero has the rounding error of its terms, which its neighbours' sizes reflect."""
    sizes = expected.abs().where(expected.isfinite() & (expected != 0), torch.nan)
    if expected.ndim == 0 or expected.shape[-1] < _SHORTEST_ROW:
        return sizes.nanmedian().nan_to_num()
    return sizes.nanmedian(-1, keepdim=True).values.nan_to_num()


def with_its_store(wrong: Wrong, tensor: Tensor, seen: Observed) -> Wrong:
    if tensor.untyped_storage().data_ptr() not in seen.storages:
        return wrong
    offset = sum(at * stride for at, stride in zip(wrong.index, tensor.stride(), strict=True))
    if not (stores := seen.stores_to(tensor.data_ptr() + offset * tensor.itemsize)):
        return replace(wrong, stored=False)
    last = stores[-1]
    programs = len({each.program for each in stores if each.kernel == last.kernel})
    return replace(
        wrong,
        stored=True,
        kernel=last.kernel,
        program=last.program,
        n_programs=programs,
        file=last.source.file,
        line=last.source.line,
    )


def may_hide_unwritten(expected: Tensor) -> bool:
    """Whether an element that still holds the first mark would pass."""
    if expected.is_floating_point():
        return bool(expected.float().isnan().any())
    return bool(expected.any() if expected.dtype == torch.bool else ((expected.long() & 0xFF) == 0xFF).any())
