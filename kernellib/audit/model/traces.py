"""What the threads of a program do at a fault's counterexample, as plain data for pictures."""

from dataclasses import dataclass

from kernellib.audit.model.findings import LaneTrace, Race
from kernellib.audit.model.records import SourceLine


@dataclass(frozen=True)
class Vector:
    """The bytes that one thread touches with one instruction, counted from the start of the view."""

    thread: int
    offset_bytes: int
    nbytes: int
    # The address must be a multiple of `alignment`, and `remainder` is what it leaves.
    alignment: int
    remainder: int


@dataclass(frozen=True)
class WitnessTrace:
    """One access in the witness's program and iteration. Threads are numbered along x first, then y and z."""

    lanes: LaneTrace
    # Those of the threads that are not masked.
    vectors: tuple[Vector, ...]
    thread: int
    block: tuple[int, int, int]
    is_shared: bool
    # Whether it is an asynchronous copy's access to shared memory.
    is_copy: bool
    # The threads whose address or mask depends on data that the witness does not give. They have no lanes.
    n_left_out: int


@dataclass(frozen=True)
class RaceTrace:
    race: Race
    first: WitnessTrace
    second: WitnessTrace


@dataclass(frozen=True)
class BarrierTrace:
    source: SourceLine
    program: tuple[int, int, int]
    iterations: tuple[int, ...]
    # Whether each thread comes to the barrier, or None if that depends on data that the witness does not give.
    arrives: tuple[bool | None, ...]
