"""One form for the lanes of an access, whether the stepper recorded them or the auditor traced them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from kernellib.audit.model.findings import LaneTrace
from kernellib.stepping.access import STATES, Access, Tensor

Lanes = Access | LaneTrace
LIVE, MASKED, MASKED_OUTSIDE, OUTSIDE, WRAPPED = range(len(STATES))


@dataclass(frozen=True, eq=False)
class Tile:
    """The arrays share one shape. `codes` are places in STATES, and a lane covers `width` elements."""

    tensor: Tensor
    operation: str
    line: int
    program: tuple[int, int, int]
    iterations: tuple[int, ...]
    offsets: np.ndarray
    intended_offsets: np.ndarray
    codes: np.ndarray
    width: int = 1
    # Only a trace has these. PTX has no tiles, so the arrays of a trace have the shape that its offsets suggest.
    threads: np.ndarray | None = None
    instructions: np.ndarray | None = None

    def elements(self, offsets: np.ndarray) -> np.ndarray:
        """The offset of each element that the lanes at `offsets` cover, along a new last axis."""
        return offsets[..., None] + np.arange(self.width)


def is_masked(codes: np.ndarray) -> np.ndarray:
    return (codes == MASKED) | (codes == MASKED_OUTSIDE)


def as_tiles(lanes: Lanes | Iterable[Lanes]) -> list[Tile]:
    every = list(lanes) if isinstance(lanes, Iterable) else [lanes]
    for each in every:
        if not isinstance(each, Lanes):
            raise TypeError(
                f"got a {type(each).__name__}; expected an access from kernellib.stepping or a trace from audit.trace"
            )
    return [_from_trace(each) if isinstance(each, LaneTrace) else _from_access(each) for each in every]


def by_tensor(tiles: Iterable[Tile], names: str | Sequence[str] | None = None) -> list[list[Tile]]:
    """The tiles of each tensor and operation, in the order of `names`, or else of their first use."""
    groups: dict[tuple[Tensor, str], list[Tile]] = {}
    for tile in tiles:
        groups.setdefault((tile.tensor, tile.operation), []).append(tile)
    if names is None:
        return list(groups.values())
    names = [names] if isinstance(names, str) else names
    known = list(dict.fromkeys(tensor.name for tensor, _ in groups))
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"no access touches {', '.join(unknown)}; the tensors are {', '.join(known)}")
    return [group for name in names for (tensor, _), group in groups.items() if tensor.name == name]


def _from_access(access: Access) -> Tile:
    return Tile(
        access.tensor,
        access.operation,
        access.source.line,
        access.program,
        (access.iteration,) if access.iteration else (),
        np.atleast_1d(access.offsets),
        np.atleast_1d(access.intended_offsets),
        np.atleast_1d(access.codes),
        access.width,
    )


def _from_trace(trace: LaneTrace) -> Tile:
    shape, strides = (trace.shape, trace.strides) if trace.shape else ((trace.end_offset,), (1,))
    tensor = Tensor(trace.access.tensor, shape, strides, "", trace.itemsize, trace.first_offset, trace.end_offset)
    rows = sorted((it.instruction, it.thread, it.intended_offset, it.offset, it.state) for it in trace.lanes)
    table = np.array([(*numbers, STATES.index(state)) for *numbers, state in rows], dtype=np.int64).reshape(-1, 5)
    instructions, threads, intended, offsets, codes = np.moveaxis(table[_tile_order(table[:, 2], strides)], -1, 0)
    where = (trace.access.operation, trace.access.source.line, trace.program, trace.iterations)
    return Tile(tensor, *where, offsets, intended, codes.astype(np.uint8), 1, threads, instructions)


def _tile_order(offsets: np.ndarray, strides: Sequence[int]) -> np.ndarray:
    """The lanes' numbers, arranged as the tile that they most likely came from.

    In the usual thread layouts, each bit of a lane's number adds a fixed step to its offset. Steps that double, such
    as 1, 2, 4 and 8, form one axis of the tile. Bits with no fixed step, as in a gather, form the first axis.
    """
    numbers = np.arange(len(offsets))
    if len(offsets) < 2 or len(offsets).bit_count() > 1:
        return numbers
    n_bits = len(offsets).bit_length() - 1
    steps = {}
    for bit in range(n_bits):
        differences = np.diff(offsets.reshape(-1, 2, 2**bit), axis=1)
        if differences.min() == differences.max() > 0:
            steps[bit] = int(differences.flat[0])
    axes = []
    rest = [bit for bit in range(n_bits) if bit not in steps]
    while steps:
        axis = [min(steps, key=steps.__getitem__)]
        step, past_a_stride = steps.pop(axis[0]), False
        while doubles := [bit for bit in steps if steps[bit] == 2 * step]:
            step *= 2
            past_a_stride |= step in strides
            # A step of a whole row belongs to the next axis, unless there is one for each of the two.
            if past_a_stride and len(doubles) == 1:
                break
            axis.append(doubles[0])
            del steps[doubles[0]]
        axes.append(axis)
    axes += [rest] if rest else []
    order = [n_bits - 1 - bit for axis in reversed(axes) for bit in reversed(axis)]
    return numbers.reshape((2,) * n_bits).transpose(order).reshape([2 ** len(axis) for axis in reversed(axes)])
