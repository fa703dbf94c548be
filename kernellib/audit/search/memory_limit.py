"""Finds the largest size whose tensors fit a card's memory."""

import math
from collections.abc import Callable

# A size that fills this share of the memory is near enough to the largest.
_FULL = 0.99
_GROWTH = 16
_MOST_INTERPOLATIONS = 4


def last_fitting_place(count: int, peak_bytes: Callable[[int], int], memory_bytes: float) -> int:
    """An index into a range of `count` sizes, of which the first must fit. `peak_bytes` takes such an index."""

    def interpolate(low: int, high: int) -> int:
        """Memory grows about as a power of the size, which is a straight line between their logarithms."""
        below, goal = max(peak_bytes(low), 1), memory_bytes * (1 + _FULL) / 2
        share = math.log(goal / below) / math.log(peak_bytes(high) / below)
        return min(max(int((low + 1) * ((high + 1) / (low + 1)) ** share) - 1, low + 1), high - 1)

    low, last = 0, count - 1
    while low < last and peak_bytes(high := min(max(low, 1) * _GROWTH, last)) <= memory_bytes:
        low = high
    n_tries = 0
    while low < last and high - low > 1 and peak_bytes(low) < _FULL * memory_bytes:
        n_tries += 1
        middle = interpolate(low, high) if n_tries <= _MOST_INTERPOLATIONS else (low + high) // 2
        low, high = (middle, high) if peak_bytes(middle) <= memory_bytes else (low, middle)
    return low
