"""Loads, stores and atomics. The interpreter follows raw addresses, so every lane is checked before it gets there."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from kernellib.audit.model.findings import Operation
from kernellib.ops._launch.interpreter import widened
from kernellib.stepping._arguments import Region
from kernellib.stepping._host import Host
from kernellib.stepping._integers import exact, intended, origin
from kernellib.stepping._program import Program
from kernellib.stepping.access import STATES

_LIVE, _MASKED, _MASKED_OUTSIDE, _OUTSIDE, _WRAPPED = (
    np.uint8(STATES.index(state)) for state in ("live", "masked", "masked-out-of-range", "out-of-range", "wrapped")
)


class Memory:
    def __init__(self, program: Program, host: Host, regions: list[Region]) -> None:
        self._program, self._host, self._regions = program, host, regions

    def guards(self, builder: Any) -> dict[str, Callable[..., Any]]:
        """Replacements for the builder's methods. Block pointers and tensor descriptors end up in these too."""
        guards: dict[str, Callable[..., Any]] = {
            "create_masked_load": self._load,
            "create_masked_store": self._store,
            "create_atomic_rmw": partial(self._atomic, builder),
            "create_atomic_cas": self._compare_and_swap,
        }
        return {name: partial(guard, getattr(builder, name)) for name, guard in guards.items()}

    def _load(self, real: Any, pointers: Any, mask: Any, *rest: Any, **options: Any) -> Any:
        allowed, report = self._check("load", pointers, mask)
        result = real(pointers, allowed, *rest, **options)
        report(result)
        return result

    def _store(self, real: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> None:
        allowed, report = self._check("store", pointers, mask)
        real(pointers, values, allowed, *rest)
        report(values)

    def _atomic(self, builder: Any, real: Any, kind: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        allowed, report = self._check("atomic", pointers, mask)
        report(values)
        if not values.dtype.scalar.is_bf16():
            return real(kind, pointers, values, allowed, *rest)
        # The interpreter has no atomics on bf16, where Triton offers only addition.
        before = np.zeros(pointers.data.shape, dtype=np.uint16)
        for lane in zip(*np.nonzero(allowed.data), strict=True):
            element = ctypes.c_uint16.from_address(int(pointers.data[lane]))
            before[lane] = element.value
            terms = (TensorHandle(np.array([each[lane]]), tl.bfloat16) for each in (before, values.data))
            element.value = builder.create_fadd(*terms).data.item()
        return TensorHandle(before, tl.bfloat16)

    def _compare_and_swap(self, real: Any, pointers: Any, expected: Any, values: Any, *rest: Any) -> Any:
        allowed, report = self._check("atomic", pointers, TensorHandle(np.ones(pointers.data.shape, bool), tl.int1))
        report(values)
        # This operation takes no mask, so it is given only the lanes that may run.
        lanes = allowed.data
        chosen = (
            TensorHandle(np.broadcast_to(it.data, lanes.shape)[lanes], it.dtype) for it in (pointers, expected, values)
        )
        before = np.zeros(lanes.shape, dtype=expected.data.dtype)
        before[lanes] = real(*chosen, *rest).data
        return TensorHandle(before, expected.dtype.scalar)

    def _check(self, operation: Operation, pointers: Any, mask: Any) -> tuple[Any, Callable[[Any], None]]:
        """The mask of the lanes that may run, and a function that reports the access once its values are known."""
        addresses = pointers.data.view(np.int64)
        lane_bytes = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        # A tensor descriptor passes its mask as a bare array.
        mask = TensorHandle(mask, tl.int1) if isinstance(mask, np.ndarray) else mask
        enabled = np.broadcast_to(mask.data, addresses.shape).astype(bool)
        wraps = {wrap for known in (exact(pointers), exact(mask)) if known for wrap in known.wraps}
        allowed, found = np.zeros(addresses.shape, dtype=bool), []
        for region, own in self._owners(pointers, enabled):
            live = enabled & own
            inside = _within(addresses, lane_bytes, region.storage_range)
            runs = live & inside
            if wraps or self._program.keeps_accesses or (runs != live).any():
                codes = np.where(live, np.where(inside, _LIVE, _OUTSIDE), np.where(inside, _MASKED, _MASKED_OUTSIDE))
                meant = addresses
                if wraps:
                    meant, meant_live = intended(pointers), intended(mask).astype(bool) & own
                    # A lane that hits the tensor when exact arithmetic would miss it has dropped high bits on purpose.
                    moved = (meant != addresses) & (_within(meant, lane_bytes, region.storage_range) | ~inside)
                    wrapped = (live & moved) | (live != meant_live)
                    codes[wrapped] = _WRAPPED
                    runs &= ~wrapped | _within(addresses, lane_bytes, region.view_range)
                found.append((region, codes, meant))
            if operation != "load":
                self._host.before_write(region.storage, addresses[runs], lane_bytes)
            allowed |= runs

        def report(values: Any) -> None:
            shape = () if addresses.shape == (1,) else addresses.shape
            for region, codes, meant in found:
                offsets = region.offsets(addresses).reshape(shape)
                kept = np.broadcast_to(widened(values).data, addresses.shape) if self._program.keeps_values else None
                self._program.accessed(
                    operation=operation,
                    tensor=region.tensor,
                    offsets=offsets,
                    intended_offsets=offsets if meant is addresses else region.offsets(meant).reshape(shape),
                    codes=codes.reshape(shape),
                    width=max(1, lane_bytes // region.tensor.itemsize),
                    values=None if kept is None else kept.reshape(shape),
                    wraps=tuple(sorted(wraps, key=lambda wrap: wrap.source.line)) if _WRAPPED in codes else (),
                )

        return TensorHandle(allowed, tl.int1), report

    def _owners(self, pointers: Any, enabled: np.ndarray) -> list[tuple[Region, Any]]:
        """Each tensor that the lanes aim at, with the mask of its lanes."""
        if region := origin(pointers):
            return [(region, True)]
        # The pointers were read from memory, or chosen among several tensors. Each belongs to the nearest tensor.
        others = enumerate(self._host.addressed.values())
        regions = self._regions + [Region.of(f"tensor {place} by address", view) for place, view in others]
        if not regions:
            raise ValueError("this pointer was made from an integer, and the launch has no tensor that it could be in")
        addresses = intended(pointers)
        distances = [
            np.maximum(it.view_range[0] - addresses, addresses + 1 - it.view_range[1]).clip(0) for it in regions
        ]
        nearest = np.argmin(distances, axis=0)
        places = np.unique(nearest[enabled]) if enabled.any() else nearest.ravel()[:1]
        return [(regions[place], (nearest == place) | (len(places) == 1)) for place in places]


def _within(addresses: np.ndarray, lane_bytes: int, span: tuple[int, int]) -> np.ndarray:
    return (addresses >= span[0]) & (addresses <= span[1] - lane_bytes)
