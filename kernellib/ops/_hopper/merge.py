"""Merge the parts of a softmax-weighted sum. A part has the same form in shared memory as in `scratch.py`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32

from kernellib.ops._hopper import ptx
from kernellib.ops._hopper.scratch import PART_TAIL
from kernellib.ops._hopper.vectors import QUAD

NO_PEAK = -1e38  # Finite, so that the difference of two is not NaN.


class Part(NamedTuple):
    """Four neighbouring dimensions of one head."""

    peak: Any
    total: Any
    sums: Sequence[Any]


def part_bytes(head_size: int) -> int:
    return 4 * (head_size + PART_TAIL)


def combine(parts: Sequence[Part]) -> Part:
    """A NaN in any total reaches the result, even at a weight of 0."""
    peak = ptx.largest(*(part.peak for part in parts))
    weights = [ptx.exp2(part.peak - peak) for part in parts]

    def weighted(numbers: Sequence[Any]) -> Float32:
        return sum((weight * number for weight, number in zip(weights, numbers, strict=True)), Float32(0.0))

    sums = [weighted([part.sums[dimension] for part in parts]) for dimension in range(QUAD)]
    return Part(peak, weighted([part.total for part in parts]), sums)


def read_shared(row_at: Int32, quad: Int32, head_size: int) -> Part:
    peak, total = ptx.load_numbers(row_at + 4 * head_size, 2)
    return Part(peak, total, ptx.load_numbers(row_at + 4 * QUAD * quad, QUAD))
