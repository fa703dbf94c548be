"""One load, store or atomic of one program, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np

from kernellib.audit.model.findings import LaneState, Operation
from kernellib.audit.model.records import SourceLine

# `Access.codes` holds places in this tuple. The later a state comes, the graver it is.
STATES: tuple[LaneState, ...] = get_args(LaneState)
FIRST_FAULT = STATES.index("out-of-range")


@dataclass(frozen=True)
class Tensor:
    """A view that was passed to a kernel, under its parameter's name. Strides and offsets count elements."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    itemsize: int
    # The storage spans the offsets `first_offset` to `end_offset - 1`, counted from the start of the view.
    first_offset: int
    end_offset: int

    def locate(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The index of the element at each offset, with the axes last, and whether the view has that element.

        The axis with the largest stride is unbounded, so that an offset before or after the tensor gets a place too.
        """
        rest = np.array(offsets, dtype=np.int64)
        indices = np.zeros((*rest.shape, len(self.shape)), dtype=np.int64)
        moving = [axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis]]
        for axis in sorted(moving or range(len(self.shape))[-1:], key=lambda axis: -self.strides[axis]):
            indices[..., axis], rest = np.divmod(rest, self.strides[axis] or 1)
        return indices, (rest == 0) & ((indices >= 0) & (indices < np.array(self.shape, dtype=np.int64))).all(-1)


@dataclass(frozen=True)
class Wrap:
    """A line on which an integer did not fit its type."""

    source: SourceLine
    # The first lane that wrapped, such as "3,972 * 540,672 = 2,147,549,184, which int32 holds as -2,147,418,112".
    arithmetic: str = field(compare=False)


@dataclass(frozen=True, eq=False)
class Access:
    """The lanes of one load, store or atomic. Each array has the tile's shape, which is () for a scalar."""

    kernel: str
    program: tuple[int, int, int]
    operation: Operation
    tensor: Tensor
    source: SourceLine
    # The text of that line, without its indentation.
    text: str
    # How many accesses this program had already made to this tensor from this line, as in a loop.
    iteration: int
    # Where each lane points, in int64 elements of the tensor from the start of the view.
    offsets: np.ndarray
    # Where exact arithmetic would have pointed. This differs from `offsets` only after a wrap.
    intended_offsets: np.ndarray
    # Each lane's state, as a uint8 place in STATES.
    codes: np.ndarray
    # The elements of the tensor that one lane covers. It is 4 if a uint8 tensor is read through an int32 pointer.
    width: int = 1
    # What each lane loaded or was given to store. Only `record` keeps these.
    values: np.ndarray | None = None
    # Where the wrapped lanes went wrong.
    wraps: tuple[Wrap, ...] = ()

    @property
    def states(self) -> np.ndarray:
        """Each lane's state by name, so that `access.offsets[access.states == "live"]` gives the live offsets."""
        return np.array(STATES)[self.codes]

    @property
    def counts(self) -> dict[LaneState, int]:
        """The number of lanes in each state that occurs."""
        totals = np.bincount(self.codes.ravel(), minlength=len(STATES))
        return {state: int(total) for state, total in zip(STATES, totals, strict=True) if total}

    @property
    def is_fault(self) -> bool:
        """Whether a lane that is not masked wraps or leaves its tensor."""
        return bool((self.codes >= FIRST_FAULT).any())

    def __repr__(self) -> str:
        lanes = ", ".join(f"{count:,} {state}" for state, count in self.counts.items())
        where = f"line {self.source.line} of {self.kernel}, program {self.program}"
        return f"<{self.operation} of {self.tensor.name} on {where}: {lanes}>"


@dataclass(frozen=True, repr=False)
class LaunchAccesses(Sequence[Access]):
    """The accesses of some programs of one launch, in the order in which they were made."""

    kernel: str
    grid: tuple[int, int, int]
    # The programs that were run.
    programs: tuple[tuple[int, int, int], ...]
    tensors: dict[str, Tensor]
    accesses: tuple[Access, ...]

    def __getitem__(self, index: Any) -> Any:
        return self.accesses[index]

    def __len__(self) -> int:
        return len(self.accesses)

    def __repr__(self) -> str:
        return f"<{len(self):,} accesses by {len(self.programs):,} programs of {self.kernel}, grid {self.grid}>"
