"""Write a request's output: at once if one block had all its tokens, and otherwise from a second kernel.

Only a block's first and last segments can be parts of a request, so the scratch memory does not grow with the batch.
Block b leaves a segment that continues a request in slot 2 b, and one that starts a request in slot 2 b + 1. For the
latter it also leaves a note, which is all that `merge_blocks` needs to know.
"""

import math
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr

from kernellib.ops._hopper import merge, ptx
from kernellib.ops._hopper.merge import Part
from kernellib.ops._hopper.pipeline import NEGATIVE, SOUND, TOO_LARGE
from kernellib.ops._hopper.ptx import WARP
from kernellib.ops._hopper.vectors import QUAD, load_vector, load_vectors, store_vector
from kernellib.ops.paged_decode._cute.requests import clamp
from kernellib.ops.paged_decode._cute.tiling import NOTE_SIZE, PART_TAIL, Tiling

THREADS = 256
PIECES_AT_ONCE = 4


class Results(NamedTuple):
    mOutput: cute.Tensor
    mLse: cute.Tensor | None
    mParts: cute.Tensor  # [slots, Hk, rows, D + PART_TAIL]
    # For each request or, if there are fewer of those, for each block: the first query, the number of queries, the
    # first block, and the number of further blocks.
    mNotes: cute.Tensor


def carve(tiling: Tiling, mScratch: cute.Tensor, blocks: Int32) -> tuple[cute.Tensor, cute.Tensor]:
    """The parts and the notes."""
    shape = (tiling.kv_heads, tiling.rows, tiling.head_size + PART_TAIL)
    strides = tuple(math.prod(shape[axis:]) for axis in range(len(shape) + 1))
    parts_at = mScratch.iterator + cute.assume(blocks * NOTE_SIZE, divby=NOTE_SIZE)
    mParts = cute.make_tensor(parts_at, cute.make_layout((2 * blocks, *shape), stride=strides))
    notes_at = cute.recast_ptr(mScratch.iterator, dtype=Int32)
    return mParts, cute.make_tensor(notes_at, cute.make_layout((blocks, NOTE_SIZE), stride=(NOTE_SIZE, 1)))


def write_note(mNotes: cute.Tensor, index: Int32, *numbers: Int32 | int) -> None:
    for column, number in enumerate(numbers):
        mNotes[index, column] = Int32(number)


@cute.jit
def write_part(gRow: cute.Tensor, quad: Int32, part: Part, fault: Int32) -> None:
    store_vector(gRow, quad, part.sums)
    if quad == 0:
        store_vector(gRow, gRow.shape[0] // QUAD - 1, (part.peak, part.total, fault.to(Float32), 0.0))


@cute.jit
def write_output(
    results: Results, query: Int32, head: Int32, quad: Int32, part: Part, fault: Int32, lse_unit: Float32
) -> None:
    # A row that saw no token has a total of 0.
    is_zero = (fault == NEGATIVE) | ((fault == SOUND) & (part.total == 0.0))
    total = ptx.select(fault == TOO_LARGE, Float32(math.nan), part.total)
    inverse = ptx.reciprocal(total)
    output = [ptx.select(is_zero, Float32(0.0), number * inverse) for number in part.sums]
    store_vector(results.mOutput[query, head, None], quad, output)
    if const_expr(results.mLse is not None):  # noqa: SIM102 (one test is made by the compiler, one by the GPU)
        if quad == 0:
            lse = ptx.select(is_zero, Float32(-math.inf), (part.peak + ptx.log2(total)) * lse_unit)
            _write_lse(results.mLse, query, head, lse)


def _write_lse(mLse: cute.Tensor, query: Int32, head: Int32, lse: Float32) -> None:
    mLse[query, head] = lse


def launch_merge(
    tiling: Tiling, results: Results, batch: Int32, lse_unit: Float32, log2_ways: Int32, stream: Any
) -> None:
    quads = tiling.kv_heads * tiling.rows * tiling.head_size // QUAD
    merge_blocks(results, tiling.group, lse_unit, log2_ways).launch(
        grid=(ptx.divide_up(quads << log2_ways, THREADS), cutlass.min(batch, results.mNotes.shape[0]), 1),
        block=(THREADS, 1, 1),
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def merge_blocks(results: Results, group: cutlass.Constexpr, lse_unit: Float32, log2_ways: Int32) -> None:
    """2 ** log2_ways lanes of a warp share the slots of each quad of dimensions."""
    slots, kv_heads, rows, _ = results.mParts.shape
    total_queries, _, head_size = results.mOutput.shape
    warp, lane = ptx.divide(cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0], WARP)
    ways, warp_quads = 1 << log2_ways, WARP >> log2_ways
    way = (lane << log2_ways) >> 5
    flat_row, quad = ptx.divide(warp * warp_quads + (lane & (warp_quads - 1)), head_size // QUAD)
    kv_head, row = ptx.divide(cutlass.min(flat_row, kv_heads * rows - 1), rows)
    token, in_group = ptx.divide(row, group)
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()

    rNote = load_vectors(results.mNotes[cute.arch.block_idx()[1], None], [0], NOTE_SIZE)
    first = clamp(rNote[2], 0, slots // 2 - 1)
    further = clamp(rNote[3], 0, slots // 2 - 1 - first)
    if further > 0:
        merged, fault = Part(Float32(merge.NO_PEAK), Float32(0.0), [Float32(0.0)] * QUAD), Float32(SOUND)
        for start in cutlass.range(way, further + 1, PIECES_AT_ONCE * ways, unroll=1):
            pieces = [start + step * ways for step in range(PIECES_AT_ONCE)]
            found = [_read_piece(results.mParts[None, kv_head, row, None], first, further, at, quad) for at in pieces]
            merged = merge.combine([merged, *[each[0] for each in found]])
            fault = ptx.largest(fault, *[each[1] for each in found])
        for power in cutlass.range(log2_ways, unroll=1):
            theirs = [
                cute.arch.shuffle_sync_bfly(number, WARP // 2 >> power)
                for number in (fault, merged.peak, merged.total, *merged.sums)
            ]
            merged = merge.combine([merged, Part(theirs[1], theirs[2], theirs[3:])])
            fault = ptx.largest(fault, theirs[0])
        query = clamp(rNote[0], 0, total_queries) + token
        if (way == 0) & (flat_row < kv_heads * rows) & (token < rNote[1]) & (query < total_queries):
            write_output(results, query, kv_head * group + in_group, quad, merged, fault.to(Int32), lse_unit)


def _read_piece(gSlots: cute.Tensor, first: Int32, further: Int32, piece: Int32, quad: Int32) -> tuple[Part, Float32]:
    """A piece past the end repeats the last one with a weight of 0, so that no load waits for a branch."""
    gRow = gSlots[cutlass.max(2 * (first + cutlass.min(piece, further)), 2 * first + 1), None]
    peak, total, fault, _ = load_vector(gRow, gRow.shape[0] // QUAD - 1)
    return Part(ptx.select(piece <= further, peak, Float32(-math.inf)), total, load_vector(gRow, quad)), fault
