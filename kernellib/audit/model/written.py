"""What has been written of one storage, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernellib.audit.model import regions
from kernellib.audit.model.regions import Region, TooManyBoxesError

NOTE_BYTES = 4
_MOST_FORMULAS = 32


class Form(NamedTuple):
    """`constant + sum(coefficient * node)`, where each node is given by its place in a formula."""

    constant: int
    terms: tuple[tuple[int, int], ...]


class Node(NamedTuple):
    op: str
    args: tuple[Form, ...]
    low: int
    high: int
    data: object


class Source(NamedTuple):
    """Integers that are known only by their range. `tensor` is their name in the launch at hand, if it has them."""

    tensor: str
    # Whether a counterexample may choose them.
    is_free: bool


@dataclass(frozen=True)
class Formula:
    """A store whose bytes depend on such integers, as when a split of a short sequence writes nothing."""

    nodes: tuple[Node, ...]
    offset: Form
    nbytes: Form
    live: Form
    sources: tuple[Source, ...]


class Notes(NamedTuple):
    """Integers of `NOTE_BYTES` that the latest launch has left in a storage of floats, from the byte `start` on."""

    start: int
    data: bytes


@dataclass(frozen=True)
class Written:
    """Bytes counted from the start of a storage. `possibly` includes `surely` and the bytes of the formulas."""

    surely: Region = ()
    possibly: Region = ()
    formulas: tuple[Formula, ...] = ()
    # The bytes that may have been written in a way that no formula describes.
    perhaps: Region = ()
    # Any further write drops them.
    notes: Notes | None = None

    @staticmethod
    def exactly(region: Region) -> "Written":
        return Written(region, region)

    @staticmethod
    def within(region: Region) -> "Written":
        return Written(possibly=region, perhaps=region)

    def without_formulas(self) -> "Written":
        return Written(self.surely, self.possibly, (), self.possibly) if self.formulas else self


def together(parts: Sequence[Written]) -> Written:
    found = Written(
        regions.at_most([box for it in parts for box in it.surely]),
        regions.at_least([box for it in parts for box in it.possibly]),
        tuple(formula for it in parts for formula in it.formulas),
        regions.at_least([box for it in parts for box in it.perhaps]),
    )
    is_short = len(found.formulas) <= _MOST_FORMULAS
    # Boxes that are too many to be kept as sure must not pass for unwritten.
    lost = regions.left_over(tuple(box for it in parts for box in it.surely), found.surely)
    found = Written(found.surely, found.possibly, found.formulas, (*found.perhaps, *lost))
    return found if is_short else found.without_formulas()


def by_each(choices: Sequence[Written]) -> Written:
    """What is written whichever of these happens. A byte that one of them certainly skips counts as unwritten."""
    first, *others = dict.fromkeys(choices)
    if not others:
        return first
    surely, possibly = first.surely, first.possibly
    for other in others:
        try:
            surely = regions.intersection(surely, other.surely)
            possibly = regions.intersection(possibly, other.possibly)
        except TooManyBoxesError:
            surely = ()
    # With nothing at all, the storage would pass for one that is yet to be used, and so for an input.
    possibly = possibly or next((it.possibly for it in choices if it.possibly), ())
    return Written(surely, possibly, (), possibly)
