"""Write a request's output: at once if one block had all its tokens, and otherwise from a second kernel.

The block that starts a request leaves a note, which is all that `merge_blocks` needs to know. The notes are indexed by
request or, if there are too few for that, by block.
"""

import math
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr

from kernellib.ops._hopper import merge, ptx
from kernellib.ops._hopper.merge import Part
from kernellib.ops._hopper.pipeline import NEGATIVE, SOUND, TOO_LARGE
from kernellib.ops._hopper.ptx import WARP, clamp
from kernellib.ops._hopper.schedule import Segment, Share
from kernellib.ops._hopper.scratch import MAX_WAYS, NOTE_SIZE, Scratch
from kernellib.ops._hopper.vectors import QUAD, load_vectors, store_vector

THREADS = 256
PIECES_AT_ONCE = 4


class Results(NamedTuple):
    mOutput: cute.Tensor
    mLse: cute.Tensor | None
    mParts: cute.Tensor  # [slots, Hk, rows, part]
    mNotes: cute.Tensor
    batch: Int32
    lse_unit: Float32  # What turns a logarithm in base 2 into the caller's.


class Queries(NamedTuple):
    """A request's rows of the output."""

    first: Int32
    number: Int32


def carve(scratch: Scratch, mScratch: cute.Tensor, blocks: Int32, batch: Int32) -> tuple[cute.Tensor, cute.Tensor]:
    """The parts and the notes."""
    shape, notes = scratch.slot_shape, scratch.count_notes(blocks, batch)
    strides = tuple(math.prod(shape[axis:]) for axis in range(len(shape) + 1))
    parts_at = mScratch.iterator + cute.assume(notes * NOTE_SIZE, divby=NOTE_SIZE)
    mParts = cute.make_tensor(parts_at, cute.make_layout((scratch.count_slots(blocks, batch), *shape), stride=strides))
    notes_at = cute.recast_ptr(mScratch.iterator, dtype=Int32)
    return mParts, cute.make_tensor(notes_at, cute.make_layout((notes, NOTE_SIZE), stride=(NOTE_SIZE, 1)))


@cute.jit
def clear_note(results: Results) -> None:
    """Before any segment, since the block may start no request."""
    if _takes_notes() & (results.batch > results.mNotes.shape[0]):
        _write_note(results.mNotes, cute.arch.block_idx()[0], 0, 0, 0, 0)


@cute.jit
def take_note(scratch: cutlass.Constexpr, results: Results, share: Share, segment: Segment, queries: Queries) -> None:
    """A block's later note replaces its earlier one, whose request was whole."""
    if _takes_notes() & (segment.first == 0):
        block, copies = cute.arch.block_idx()[0], scratch.copies
        further = ptx.divide_up(segment.extent - segment.end, cutlass.max(share.end - share.begin, 1))
        index = ptx.select(results.batch > results.mNotes.shape[0], block, segment.request)
        first = block if const_expr(copies == 1) else (block + segment.request) * copies
        _write_note(results.mNotes, index, *queries, first, (further + 1) * copies - 1)


def _takes_notes() -> Any:
    """The block's last thread is a copying one, which has time to spare."""
    return (cute.arch.thread_idx()[0] == cute.arch.block_dim()[0] - 1) & (cute.arch.block_idx()[1] == 0)


def _write_note(mNotes: cute.Tensor, index: Int32, *numbers: Int32 | int) -> None:
    for column, number in enumerate(numbers):
        mNotes[index, column] = Int32(number)


class Place(NamedTuple):
    """Where a thread's part belongs."""

    copy: Int32
    kv_head: Int32
    row: Int32
    quad: Int32


@cute.jit
def write(
    scratch: cutlass.Constexpr,
    results: Results,
    segment: Segment,
    queries: Queries,
    place: Place,
    part: Part,
    fault: Int32,
) -> None:
    """A block's result for a segment is the request's output, or else a part of it."""
    block = cute.arch.block_idx()[0]
    if const_expr(scratch.copies > 1):
        _write_part(results, (block + segment.request) * scratch.copies + place.copy, place, part, fault)
    elif (segment.first > 0) | (segment.end < segment.extent):
        _write_part(results, block + Int32(segment.first == 0) * cute.arch.grid_dim()[0], place, part, fault)
    else:
        _write_output(scratch, results, queries, place, part, fault)


@cute.jit
def _write_part(results: Results, slot: Int32, place: Place, part: Part, fault: Int32) -> None:
    gRow = results.mParts[slot, place.kv_head, place.row, None]
    store_vector(gRow, place.quad, part.sums)
    if place.quad == 0:
        store_vector(gRow, gRow.shape[0] // QUAD - 1, (part.peak, part.total, fault.to(Float32), 0.0))


@cute.jit
def _write_output(
    scratch: cutlass.Constexpr, results: Results, queries: Queries, place: Place, part: Part, fault: Int32
) -> None:
    token, in_group = ptx.divide(place.row, scratch.group)
    query, head = queries.first + token, place.kv_head * scratch.group + in_group
    if (token < queries.number) & (query < results.mOutput.shape[0]):
        # A row that saw no token has a total of 0.
        is_zero = (fault == NEGATIVE) | ((fault == SOUND) & (part.total == 0.0))
        total = ptx.select(fault == TOO_LARGE, Float32(math.nan), part.total)
        inverse = ptx.reciprocal(total)
        output = [ptx.select(is_zero, Float32(0.0), number * inverse) for number in part.sums]
        store_vector(results.mOutput[query, head, None], place.quad, output)
        if const_expr(results.mLse is not None):  # noqa: SIM102 (one test is made by the compiler, one by the GPU)
            if place.quad == 0:
                lse = ptx.select(is_zero, Float32(-math.inf), (part.peak + ptx.log2(total)) * results.lse_unit)
                _write_lse(results.mLse, query, head, lse)


def _write_lse(mLse: cute.Tensor, query: Int32, head: Int32, lse: Float32) -> None:
    mLse[query, head] = lse


def launch_merge(scratch: Scratch, results: Results, log2_ways: Int32, stream: Any, *, yields_early: bool) -> None:
    """With `yields_early`, the kernel after this one may start as soon as this one has.

    Between short calls, that saves paged decode 0.4 us and costs TurboQuant up to 1 us (H200).
    """
    notes = cutlass.min(results.batch, results.mNotes.shape[0])
    merge_blocks(scratch, yields_early, results, log2_ways).launch(
        grid=(notes * _blocks_per_note(scratch, log2_ways), 1, 1), block=(THREADS, 1, 1), stream=stream, use_pdl=True
    )


def _blocks_per_note(scratch: Scratch, log2_ways: Int32) -> Int32:
    return ptx.divide_up(scratch.kv_heads * scratch.rows * scratch.head_size // QUAD << log2_ways, THREADS)


@cute.kernel
def merge_blocks(
    scratch: cutlass.Constexpr, yields_early: cutlass.Constexpr, results: Results, log2_ways: Int32
) -> None:
    """Up to 2 ** log2_ways lanes of a warp share the slots of each quad of dimensions."""
    if const_expr(yields_early):
        cute.arch.griddepcontrol_launch_dependents()
    slots, all_rows, quads = results.mParts.shape[0], scratch.kv_heads * scratch.rows, scratch.head_size // QUAD
    note, block = ptx.divide(cute.arch.block_idx()[0], _blocks_per_note(scratch, log2_ways))
    warp, lane = ptx.divide(block * THREADS + cute.arch.thread_idx()[0], WARP)
    # How far a request's first slot lies beyond the place that the others leave for it.
    lead = results.mNotes.shape[0] if const_expr(scratch.copies == 1) else 0
    cute.arch.griddepcontrol_wait()

    rNote = load_vectors(results.mNotes[note, None], [0], NOTE_SIZE)
    first = clamp(rNote[2], 0, slots - lead - 1)
    further = clamp(rNote[3], 0, slots - lead - 1 - first)
    # A request with few slots leaves some warps idle, since the merge is bound by its instructions.
    needed = sum([Int32(further >= PIECES_AT_ONCE << power) for power in range(MAX_WAYS.bit_length() - 1)])
    log2_ways = cutlass.min(log2_ways, needed)
    ways, warp_quads = 1 << log2_ways, WARP >> log2_ways
    if (further > 0) & (warp * warp_quads < all_rows * quads):
        way = (lane << log2_ways) >> 5
        flat_row, quad = ptx.divide(warp * warp_quads + (lane & (warp_quads - 1)), quads)
        place = Place(Int32(0), *ptx.divide(cutlass.min(flat_row, all_rows - 1), scratch.rows), quad)
        gSlots = results.mParts[None, place.kv_head, place.row, None]
        merged, fault = Part(Float32(merge.NO_PEAK), Float32(0.0), [Float32(0.0)] * QUAD), Float32(SOUND)
        for start in cutlass.range(way, further + 1, PIECES_AT_ONCE * ways, unroll=1):
            pieces = [start + step * ways for step in range(PIECES_AT_ONCE)]
            found = [_read_piece(gSlots, first, lead, further, piece, quad) for piece in pieces]
            merged = merge.combine([merged, *[each[0] for each in found]])
            fault = ptx.largest(fault, *[each[1] for each in found])
        for power in cutlass.range(log2_ways, unroll=1):
            theirs = [
                cute.arch.shuffle_sync_bfly(number, WARP // 2 >> power)
                for number in (fault, merged.peak, merged.total, *merged.sums)
            ]
            merged = merge.combine([merged, Part(theirs[1], theirs[2], theirs[3:])])
            fault = ptx.largest(fault, theirs[0])
        if (way == 0) & (flat_row < all_rows):
            queries = Queries(clamp(rNote[0], 0, results.mOutput.shape[0]), rNote[1])
            _write_output(scratch, results, queries, place, merged, fault.to(Int32))


def _read_piece(
    gSlots: cute.Tensor, first: Int32, lead: Int32 | int, further: Int32, piece: Int32, quad: Int32
) -> tuple[Part, Float32]:
    """A piece past the end is not read, and has a weight of 0."""
    gRow = gSlots[first + ptx.select(piece == 0, Int32(lead), cutlass.min(piece, further)), None]
    (peak, total, fault, _), sums = (
        [ptx.as_number(word) for word in ptx.load_global((gRow.iterator + QUAD * at).toint(), QUAD, piece <= further)]
        for at in (gRow.shape[0] // QUAD - 1, quad)
    )
    return Part(ptx.select(piece <= further, peak, Float32(-math.inf)), total, sums), fault
