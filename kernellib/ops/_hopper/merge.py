"""Merge the parts of a softmax-weighted sum: first those of a block's warps, then those of a request's segments.

In shared and in global memory alike, a part is a row of fp32 numbers: the D weighted sums, the peak that the weights
are relative to (in log2 units), the total of the weights, and padding.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr

from kernellib.ops._hopper import ptx
from kernellib.ops._hopper.pipeline import NEGATIVE, SOUND, TOO_LARGE
from kernellib.ops._hopper.schedule import Segment
from kernellib.ops._hopper.vectors import QUAD, load_vector, store_vector

NO_PEAK = -1e38  # Finite, so that the difference of two is not NaN.
# The columns of the int32 notes. The first is indexed by segment, and the others by request.
NOTES = 3
FAULT, FIRST_BLOCK, LAST_BLOCK = range(NOTES)
LOG2_THREADS = 8
THREADS = 2**LOG2_THREADS
# A thread hands on its part and its fault as two vectors.
HANDED_BYTES = 32
ROWS_AT_ONCE, WAYS_AT_ONCE = 4, 5
# About as many threads as a card runs at once.
WAVE_THREADS = 2**17
MAX_WAYS = 16


class Part(NamedTuple):
    """Four neighbouring dimensions of one head."""

    peak: Any
    total: Any
    sums: Sequence[Any]


def row_size(head_size: int) -> int:
    return head_size + QUAD


def combine(parts: Sequence[Part]) -> Part:
    """A NaN in any total reaches the result, even at a weight of 0."""
    peak = ptx.largest(*(part.peak for part in parts))
    weights = [ptx.exp2(part.peak - peak) for part in parts]

    def weighted(numbers: Sequence[Any]) -> Float32:
        return sum((weight * number for weight, number in zip(weights, numbers, strict=True)), Float32(0.0))

    sums = [weighted([part.sums[dimension] for part in parts]) for dimension in range(QUAD)]
    return Part(peak, weighted([part.total for part in parts]), sums)


def read_shared(row_at: Int32, quad: Int32, head_size: int) -> Part:
    peak, total = ptx.load_numbers(row_at + 4 * head_size, 2)
    return Part(peak, total, ptx.load_numbers(row_at + 4 * QUAD * quad, QUAD))


@cute.jit
def write_part(gRow: cute.Tensor, quad: Int32, part: Part) -> None:
    store_vector(gRow, quad, part.sums)
    if quad == 0:
        store_vector(gRow, gRow.shape[0] // QUAD - 1, (part.peak, part.total, 0.0, 0.0))


@cute.jit
def note_segment(mNotes: cute.Tensor, segment: Segment, fault: Int32) -> None:
    """For one thread. It tells `merge_segments` which blocks served the request, and what they found."""
    block = cute.arch.block_idx()[0]
    mNotes[block + segment.request, FAULT] = fault
    if segment.first == 0:
        mNotes[segment.request, FIRST_BLOCK] = block
    if segment.end == segment.extent:
        mNotes[segment.request, LAST_BLOCK] = block


def choose_log2_ways(output_elements: int, usual_rows: int) -> int:
    """How many threads share a quad's rows. There are two even for few rows, in case one request has most of them."""
    ways = min(MAX_WAYS, WAVE_THREADS * QUAD // output_elements, max(2, usual_rows // 2))
    return max(ways, 1).bit_length() - 1


def launch(
    mParts: cute.Tensor,
    mNotes: cute.Tensor,
    mLengths: cute.Tensor,
    mOutput: cute.Tensor,
    mLse: cute.Tensor | None,
    capacity: Int32,
    log2_ways: Int32,
    stream: Any,
) -> None:
    batch, heads, head_size = mOutput.shape
    merge_segments(mParts, mNotes, mLengths, mOutput, mLse, capacity, log2_ways).launch(
        grid=(ptx.divide_up(batch * heads * (head_size // QUAD) << log2_ways, THREADS), 1, 1),
        block=(THREADS, 1, 1),
        smem=THREADS * HANDED_BYTES,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def merge_segments(
    mParts: cute.Tensor,
    mNotes: cute.Tensor,
    mLengths: cute.Tensor,
    mOutput: cute.Tensor,
    mLse: cute.Tensor | None,
    capacity: Int32,
    log2_ways: Int32,
) -> None:
    """`mParts` is [segments, copies, heads, row]. 2 ** log2_ways threads of a block share the rows of each quad."""
    batch, heads, head_size = mOutput.shape
    copies, quads, ways = mParts.shape[1], head_size // QUAD, 1 << log2_ways
    thread, block_quads = cute.arch.thread_idx()[0], THREADS >> log2_ways
    way, in_block = thread >> (LOG2_THREADS - log2_ways), thread & (block_quads - 1)
    flat_head, quad = ptx.divide(cute.arch.block_idx()[0] * block_quads + in_block, quads)
    request, head = ptx.divide(cutlass.min(flat_head, batch * heads - 1), heads)
    # The kernel before this one has already waited for whatever wrote the lengths.
    length, last_block = mLengths[request], mNotes.shape[0] - batch - 1
    fault = Int32(length <= 0) * NEGATIVE + Int32(length > capacity) * TOO_LARGE
    cute.arch.griddepcontrol_wait()

    first, end = Int32(0), Int32(0)
    if fault == SOUND:
        blocks = [cutlass.min(cutlass.max(mNotes[request, note], 0), last_block) for note in (FIRST_BLOCK, LAST_BLOCK)]
        first, end = (blocks[0] + request) * copies, (blocks[1] + request + 1) * copies
    merged = Part(Float32(NO_PEAK), Float32(0.0), [Float32(0.0)] * QUAD)
    # In a large batch a thread mostly has one row, and reading it four times would cost 2 us at 256 x 512 (H200).
    first += way
    if (first < end) & (first + ways >= end):
        merged, fault = _read_row(mParts, mNotes, first, end, head, quad)
        first = end
    for start in cutlass.range(first, end, ROWS_AT_ONCE * ways, unroll=1):
        rows = [start + step * ways for step in range(ROWS_AT_ONCE)]
        found = [_read_row(mParts, mNotes, row, end, head, quad) for row in rows]
        merged, fault = _add(merged, fault, found)
    own_at = ptx.shared_memory() + thread * HANDED_BYTES
    ptx.store_vector(own_at, merged.sums)
    ptx.store_vector(own_at + 4 * QUAD, [merged.peak, merged.total, fault.to(Float32), Float32(0.0)])
    cute.arch.sync_threads()

    if (way == 0) & (flat_head < batch * heads):
        if ways == 2:
            merged, fault = _add(merged, fault, [_read_way(own_at, block_quads, Int32(1), ways)])
        for start in cutlass.range(1 + Int32(ways == 2), ways, WAYS_AT_ONCE, unroll=1):
            found = [_read_way(own_at, block_quads, start + step, ways) for step in range(WAYS_AT_ONCE)]
            merged, fault = _add(merged, fault, found)
        inverse = ptx.reciprocal(merged.total)
        output = [_unless_faulty(fault, number * inverse, 0.0) for number in merged.sums]
        store_vector(mOutput[request, head, None], quad, output)
        if const_expr(mLse is not None):  # noqa: SIM102 (one test is made by the compiler, one by the GPU)
            if quad == 0:
                lse = (merged.peak + ptx.log2(merged.total)) * math.log(2)
                mLse[request, head] = _unless_faulty(fault, lse, -math.inf)  # type: ignore[index]


@cute.jit
def _read_row(
    mParts: cute.Tensor, mNotes: cute.Tensor, row: Int32, end: Int32, head: Int32, quad: Int32
) -> tuple[Part, Int32]:
    """A row past the end repeats the last one with a weight of 0, so that no load waits for a branch."""
    segment, copy = ptx.divide(cutlass.min(row, end - 1), mParts.shape[1])
    gRow = mParts[segment, copy, head, None]
    peak, total = load_vector(gRow, gRow.shape[0] // 2 - 2, 2)
    return Part(peak if row < end else Float32(-math.inf), total, load_vector(gRow, quad)), mNotes[segment, FAULT]


def _add(merged: Part, fault: Int32, found: Sequence[tuple[Part, Int32]]) -> tuple[Part, Int32]:
    parts, faults = zip(*found, strict=True)
    return combine([merged, *parts]), cutlass.max(fault, *faults)


def _read_way(own_at: Int32, block_quads: Int32, way: Int32, ways: Int32) -> tuple[Part, Int32]:
    """A way past the end repeats the last one with a weight of 0."""
    other_at = own_at + cutlass.min(way, ways - 1) * block_quads * HANDED_BYTES
    peak, total, fault, _ = ptx.load_numbers(other_at + 4 * QUAD, 4)
    peak = ptx.select(way < ways, peak, Float32(-math.inf))
    return Part(peak, total, ptx.load_numbers(other_at, QUAD)), fault.to(Int32)


@cute.jit
def _unless_faulty(fault: Int32, number: Float32, for_padding: cutlass.Constexpr) -> Float32:
    replacement = Float32(for_padding) if fault == NEGATIVE else Float32(math.nan)
    return number if fault == SOUND else replacement
