"""Chooses the sizes to try. Failure need not grow with size, so no passing size rules out another.

A missing mask spares multiples of the block, `<=` for `<` fails only at multiples of the step, Triton widens an
argument at 2^31, and wrappers change kernels by size.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

# Up to this many sizes, all are tried. Sampling a large range takes about as many runs.
FEW = 100
# This many sizes at the start are all tried, so smaller constants need no sizes of their own.
_FIRST_FEW = 8
# A number that fewer runs show is taken to be computed from the size.
_RUNS_WITH_A_CONSTANT = 4
_MOST_SIZES_FROM_CONSTANTS = 24
# Each takes a bisection.
_MOST_SWITCHES = 3
# Two variants that take turns more often than this depend on a remainder of the size, and not on a threshold.
_MOST_ALTERNATIONS = 2
# More than this between two neighbouring sizes means a kernel that is compiled for its size, and no switch.
_MOST_VARIANTS = 4
_STEPS_BELOW = (1, 2, 3, 4, 16, 64)
_MOST_PERIODS = 8


@dataclass(frozen=True)
class Answer:
    fails: bool
    # Equal for two sizes that run the same code. None if the run says nothing about that.
    variant: str | None
    # The integers that the run's code and launches show, those most likely to matter first.
    numbers: tuple[int, ...] = ()


def search(
    sizes: range,
    probe: Callable[[int], Answer],
    short_of_time: Callable[[], bool] = lambda: False,
    also: Iterable[int] = (),
    *,
    is_brief: bool = False,
) -> None:
    """Call `probe` at most once for a size. The smallest size that failed is the result.

    Once time is short, only the coarse sample, the sizes in `also` and the bisections below a failure are finished.
    A brief search adds only the first few sizes and the last but one to those.
    """
    _Search(sizes, probe).run(short_of_time, also, is_brief)


class _Search:
    """Works on places, which are indices into the range, so that a range with a step is searched like any other."""

    def __init__(self, sizes: range, probe: Callable[[int], Answer]) -> None:
        self.sizes, self.probe = sizes, probe
        self.answers: dict[int, Answer] = {}
        self.first_failing = len(sizes)

    def run(self, short_of_time: Callable[[], bool], also: Iterable[int], is_brief: bool) -> None:
        self._try_each(self._coarse())
        self._try_each(self._places(also))
        # One of the last two sizes is the largest odd one, at which every autotune configuration is audited.
        optional = (*range(_FIRST_FEW), len(self.sizes) - 2) if is_brief else self._thorough()
        self._try_each(itertools.takewhile(lambda place: not short_of_time(), filter(self._is_open, optional)))

    def _thorough(self) -> Iterator[int]:
        yield from self._fine()
        yield from itertools.islice(filter(self._is_open, self._near_constants()), _MOST_SIZES_FROM_CONSTANTS)
        for low, high in self._switches()[-_MOST_SWITCHES:]:
            yield from self._bisect_switch(low, high)
        if self.first_failing <= FEW:
            yield from range(self.first_failing)

    def _is_open(self, place: int) -> bool:
        return 0 <= place < self.first_failing and place not in self.answers

    def _ask(self, place: int) -> Answer:
        if place not in self.answers:
            self.answers[place] = self.probe(self.sizes[place])
            if self.answers[place].fails:
                self.first_failing = min(self.first_failing, place)
        return self.answers[place]

    def _try_each(self, places: Iterable[int]) -> None:
        for place in places:
            if self._is_open(place) and self._ask(place).fails:
                self._descend()

    def _descend(self) -> None:
        """Bisect below a failure, and again whenever a size that is related to the result fails too."""
        period: int | None = 1
        while period:
            # Taking away powers of two, largest first, keeps the failing size's alignment for longest.
            for power in reversed(range((self.first_failing // period).bit_length())):
                if self.first_failing >= period << power:
                    self._ask(self.first_failing - (period << power))
            found = self.first_failing
            period = next((it for it in self._periods(found) if it <= found and self._ask(found - it).fails), None)

    def _periods(self, place: int) -> list[int]:
        """The distances at which a failure at this place is likely to repeat."""
        size = self.sizes[place]
        # Unlike `_constants`, this takes every number of one run, since few sizes may have been tried so far.
        numbers = [it for it in self.answers[place].numbers if _FIRST_FEW < it <= size + 1]
        divisors = [number for number in numbers if size % number in (0, 1, number - 1)]
        # If a product of the size must be a multiple of the tile, the period is only a factor of the tile.
        shares = [size // prime for prime in (2, 3, 5) if size % prime == 0 and size > 0]
        periods = [it // math.gcd(it, self.sizes.step) for it in (*divisors[:_MOST_PERIODS], *shares)]
        return [*_STEPS_BELOW, *periods]

    def _places(self, values: Iterable[int]) -> list[int]:
        """A value that the range steps over counts as the next size."""
        return sorted({-((self.sizes.start - value) // self.sizes.step) for value in values})

    def _multiples(self, number: int, low: int, high: int) -> range:
        """The places from `low` to `high` whose size is a positive multiple of `number`."""
        common = math.gcd(number, self.sizes.step)
        if self.sizes.start % common:
            return range(0)
        period, low = number // common, max(low, *self._places([1]))
        first = -self.sizes.start // common * pow(self.sizes.step // common, -1, period)
        return range(low + (first - low) % period, high + 1, period)

    def _powers(self, every: int = 1) -> list[int]:
        return [2**power for power in range(0, max(self.sizes[-1], 1).bit_length(), every)]

    def _coarse(self) -> Iterator[int]:
        """Reach the far end soon, in case time runs out."""
        yield from (0, 1)
        yield from self._places(power + 1 for power in self._powers(every=4))
        yield len(self.sizes) - 1

    def _fine(self) -> list[int]:
        count, first, last = len(self.sizes), self.sizes[0], self.sizes[-1]
        values = [power + shift for power in self._powers() for shift in (0, 1)]
        # Halfway to the next power of two, and odd.
        values += [power + power // 2 - 1 for power in self._powers()]
        values += [10**digits for digits in range(len(str(last)))]
        # Triton and wrappers specialise on alignment, so each alignment gets a size, even if the range starts above it.
        values += [first + (power - first) % (2 * power) for power in self._powers() if power < first]
        values += [last - last % alignment for alignment in (16, 1024)]
        spread = [count * eighth // 8 for eighth in range(1, 8)]
        return sorted({*range(_FIRST_FEW), *self._places(values), *spread, count - 2})

    def _constants(self) -> dict[int, list[int]]:
        """Each number that several runs show, with the places of those runs."""
        places: dict[int, list[int]] = {}
        for place, answer in sorted(self.answers.items()):
            for number in answer.numbers:
                places.setdefault(number, []).append(place)
        return {it: seen for it, seen in places.items() if it > _FIRST_FEW and len(seen) >= _RUNS_WITH_A_CONSTANT}

    def _near_constants(self) -> Iterator[int]:
        """A constant may be a tile, a modulus or a threshold. Each gets its best size before any gets another."""
        candidates = []
        for number, seen in self._constants().items():
            multiples = self._multiples(number, seen[0], min(seen[-1], self.first_failing - 1))
            if multiples:
                first, last = multiples[0], multiples[-1]
                candidates.append([first, first + 1, first - 1, last, *multiples[1:3], last + 1, last - 1])
            else:
                candidates.append([place + shift for place in self._places([number]) for shift in (0, -1)])
        return (place for turn in itertools.zip_longest(*candidates) for place in turn if place is not None)

    def _switches(self) -> list[tuple[int, int]]:
        """Where the code changes between two sizes, the last size before the change is the likeliest to fail."""
        known = [(place, it.variant) for place, it in sorted(self.answers.items()) if it.variant is not None]
        changes = {
            (low, high): frozenset((old, new)) for (low, old), (high, new) in itertools.pairwise(known) if old != new
        }
        times = Counter(changes.values())
        return [
            (low, high)
            for (low, high), pair in changes.items()
            if low + 1 < high <= self.first_failing and times[pair] <= _MOST_ALTERNATIONS
        ]

    def _bisect_switch(self, low: int, high: int) -> Iterator[int]:
        variants = {self.answers[low].variant, self.answers[high].variant}
        # The old code may itself come in several variants, such as one for aligned sizes.
        old = {it.variant for place, it in self.answers.items() if place <= low}
        old -= {it.variant for place, it in self.answers.items() if place >= high}
        old.add(self.answers[low].variant)
        while high - low > 1 and len(variants) <= _MOST_VARIANTS and (middle := (low + high) // 2) < self.first_failing:
            yield middle
            variants.add(self.answers[middle].variant)
            low, high = (middle, high) if self.answers[middle].variant in old else (low, middle)
