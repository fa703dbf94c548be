"""Chooses the sizes to try. Failure need not grow with size, so no passing size rules out another.

A missing mask spares multiples of the block, Triton widens an argument at 2^31, and wrappers change kernels by size.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

# Up to this many sizes, all are tried.
_FEW = 48
# Each takes a bisection.
_MOST_SWITCHES = 3
# More than this between two neighbouring sizes means a kernel that is compiled for its size, and no switch.
_MOST_VARIANTS = 4
_STEPS_BELOW = (1, 2, 3, 4, 16, 64)


@dataclass(frozen=True)
class Answer:
    fails: bool
    # Equal for two sizes that run the same code. None if the run says nothing about that.
    variant: str | None


def search(
    sizes: range, probe: Callable[[int], Answer], hurried: Callable[[], bool] = lambda: False, also: Iterable[int] = ()
) -> None:
    """Call `probe` at most once for a size. The smallest size that failed is the result.

    Once `hurried` says so, only the coarse pass, the sizes in `also` and the bisections are finished.
    """
    _Search(sizes, probe).run(hurried, also)


class _Search:
    """Works on positions in the range, so that a step needs no thought."""

    def __init__(self, sizes: range, probe: Callable[[int], Answer]) -> None:
        self.sizes, self.probe = sizes, probe
        self.answers: dict[int, Answer] = {}
        self.first_failing = len(sizes)

    def run(self, hurried: Callable[[], bool], also: Iterable[int]) -> None:
        self._try_each(self._coarse())
        self._try_each(self._places(also))
        self._try_each(itertools.takewhile(lambda place: not hurried(), self._thorough()))

    def _thorough(self) -> Iterator[int]:
        yield from self._fine()
        for low, high in self._switches()[-_MOST_SWITCHES:]:
            yield from self._bisect_switch(low, high)
        if self.first_failing <= _FEW:
            yield from range(self.first_failing)

    def _ask(self, place: int) -> Answer:
        if place not in self.answers:
            self.answers[place] = self.probe(self.sizes[place])
            if self.answers[place].fails:
                self.first_failing = min(self.first_failing, place)
        return self.answers[place]

    def _try_each(self, places: Iterable[int]) -> None:
        for place in places:
            if 0 <= place < self.first_failing and self._ask(place).fails:
                self._descend()

    def _descend(self) -> None:
        """Bisect by taking away powers of two, largest first, which keeps the failing size's alignment longest."""
        while True:
            for power in reversed(range(self.first_failing.bit_length())):
                if self.first_failing >= 2**power:
                    self._ask(self.first_failing - 2**power)
            found = self.first_failing
            if not any(self._ask(found - steps).fails for steps in _STEPS_BELOW if steps <= found):
                return

    def _places(self, values: Iterable[int]) -> list[int]:
        return sorted({-((self.sizes.start - value) // self.sizes.step) for value in values})

    def _powers(self, every: int = 1) -> list[int]:
        return [2**power for power in range(0, max(self.sizes[-1], 1).bit_length(), every)]

    def _coarse(self) -> Iterator[int]:
        """Reach the far end soon, in case time runs out."""
        yield from (0, 1)
        yield from self._places(power + 1 for power in self._powers(every=4))
        yield len(self.sizes) - 1

    def _fine(self) -> list[int]:
        count, last = len(self.sizes), self.sizes[-1]
        values = [power + shift for power in self._powers() for shift in (0, 1)]
        # Halfway to the next power of two, and odd.
        values += [power + power // 2 - 1 for power in self._powers()]
        values += [10**digits for digits in range(len(str(last)))]
        # A narrow range far from zero holds no power of two.
        values += [last - last % alignment for alignment in (16, 1024)]
        spread = [count * eighth // 8 for eighth in range(1, 8)]
        return sorted({*range(8), *self._places(values), *spread, count - 2})

    def _switches(self) -> list[tuple[int, int]]:
        """Where the code changes between two sizes, the last size before the change is the likeliest to fail."""
        known = [
            (place, answer.variant) for place, answer in sorted(self.answers.items()) if answer.variant is not None
        ]
        brackets = [
            (low, high) for (low, old), (high, new) in itertools.pairwise(known) if old != new and high - low > 1
        ]
        return [(low, high) for low, high in brackets if high <= self.first_failing]

    def _bisect_switch(self, low: int, high: int) -> Iterator[int]:
        variants = {self.answers[low].variant, self.answers[high].variant}
        while high - low > 1 and len(variants) <= _MOST_VARIANTS and (middle := (low + high) // 2) < self.first_failing:
            yield middle
            variants.add(self.answers[middle].variant)
            if self.answers[middle].variant == self.answers[low].variant:
                low = middle
            else:
                high = middle
