"""What is known of a register in all the threads of a cluster: what it may hold, and which threads hold the same.

Each thread's value has a name, a 64-bit hash of how it was computed. Two threads with one name have one value, even
if it is a float. Every array here has an element for each thread, or one for them all.
"""

import hashlib
from collections.abc import Hashable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from kernellib.audit.ptx.syntax import Instruction

WHOLE = 64
MOST_CHOICES = 256
_ONE = np.uint64(1)


class NotInStepError(Exception):
    """The proof does not succeed. That says nothing against the kernel."""

    def __init__(self, reason: str, instruction: Instruction | None = None) -> None:
        super().__init__(reason)
        self.instruction = instruction


class SuspicionError(NotInStepError):
    """It fails at what may be a mistake, and not at something that it does not model."""


class Value(NamedTuple):
    # The lowest `exact` bits of a thread's value are those of one of these rows.
    choices: np.ndarray
    exact: np.ndarray
    names: np.ndarray

    def is_known(self) -> np.ndarray:
        return (self.exact == WHOLE) & (self.choices == self.choices[0]).all(axis=0)

    def exact_in(self, threads: np.ndarray) -> int:
        return int(self.exact[0] if len(self.exact) == 1 else self.exact[threads].min())

    def is_known_in(self, threads: np.ndarray) -> bool:
        return bool((self.is_known() | ~threads).all())

    def of(self, sources: np.ndarray) -> "Value":
        """Each thread gets the value of its source."""
        return Value(*(it if it.shape[-1] == 1 else it[..., sources] for it in self))


@cache
def name_of(*description: Hashable) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(repr(description).encode()).digest()[:8], np.uint64)


def mixed(names: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """A name for a sequence of names. The constants are those of SplitMix64."""
    for other in others:
        names = names * np.uint64(0x9E3779B97F4A7C15) + other
        names = (names ^ names >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        names = (names ^ names >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        names = names ^ names >> np.uint64(31)
    return names


def unknown(names: np.ndarray) -> Value:
    return Value(np.zeros((1, 1), np.uint64), np.zeros(1, np.int64), names)


def known(numbers: np.ndarray | Sequence[int]) -> Value:
    numbers = np.asarray(numbers, np.uint64)
    return Value(numbers[None], np.array([WHOLE]), mixed(name_of("number"), numbers))


def one_of(choices: np.ndarray, exact: int, names: np.ndarray) -> Value:
    rows = list({row.tobytes(): row for row in choices & _low_bits(np.array([exact]))}.values())
    if exact <= 0 or len(rows) > MOST_CHOICES:
        return unknown(names)
    return known(rows[0]) if exact >= WHOLE and len(rows) == 1 else Value(np.array(rows), np.array([exact]), names)


def where(condition: np.ndarray, chosen: Value, otherwise: Value) -> Value:
    n_rows = max(len(chosen.choices), len(otherwise.choices))
    rows = [it.choices[np.arange(n_rows) % len(it.choices)] for it in (chosen, otherwise)]
    return Value(
        np.where(condition, *rows),
        np.where(condition, chosen.exact, otherwise.exact),
        np.where(condition, chosen.names, otherwise.names),
    )


def either(condition: Value, chosen: Value, otherwise: Value) -> Value:
    """For a condition that is not known."""
    names, choices = mixed(name_of("either"), condition.names, chosen.names, otherwise.names), _rows(chosen, otherwise)
    if len(choices) > MOST_CHOICES:
        return unknown(names)
    return Value(choices, np.minimum(chosen.exact, otherwise.exact), names)


def merged(first: Value, second: Value) -> Value:
    """What holds on both of two ways. A thread's name becomes the number of the first thread that is like it."""
    names = mixed(first.names, second.names)
    _, firsts, classes = np.unique(names, return_index=True, return_inverse=True)
    names = firsts[classes].astype(np.uint64) if len(firsts) > 1 else np.zeros(1, np.uint64)
    exact = np.minimum(first.exact, second.exact)
    if np.array_equal(first.choices, second.choices):
        return Value(first.choices, exact, names)
    # A counter keeps the low bits in which its values agree, and those say which stage and parity it stands for.
    rows = _rows(first, second)
    differing = np.bitwise_or.reduce(rows ^ rows[0], axis=0)
    lowest = np.frexp((differing & ~(differing - _ONE)).astype(float))[1] - 1
    exact = np.where(differing == 0, exact, np.minimum(exact, lowest))
    return Value(rows[:1] & _low_bits(exact), exact, names)


def renamed(value: Value, origin: np.ndarray) -> Value:
    """Undo the numbering of `merged`, with names that no other value has."""
    return known(value.choices[0]) if value.is_known().all() else value._replace(names=mixed(origin, value.names))


def says_as_much(value: Value, other: Value) -> bool:
    """For a value from `merged`, and one of the two that it was merged from."""
    has_the_choices = len(value.choices) == len(other.choices)
    return has_the_choices and bool((value.exact == other.exact).all() and (value.names == other.names).all())


def _rows(*values: Value) -> np.ndarray:
    width = max(it.choices.shape[1] for it in values)
    return np.concatenate([np.broadcast_to(it.choices, (len(it.choices), width)) for it in values])


def _low_bits(count: np.ndarray) -> np.ndarray:
    return (_ONE << np.clip(count, 0, WHOLE).astype(np.uint64)) - _ONE
