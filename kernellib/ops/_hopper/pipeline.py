"""A ring of stages in shared memory, which a few warps fill from a paged cache while the others read it.

A stage is a fixed number of a request's tokens. Every place in the ring has two barriers: `full` counts the copies
that have arrived, and `empty` the threads that have read. A turn is the number of stages that the block has been
through, and it gives the place and the barriers' parity.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from kernellib.ops._hopper import ptx
from kernellib.ops._hopper.ptx import WARP
from kernellib.ops._hopper.schedule import Segment, end_of_tokens

# What can be wrong with a request's pages, in rising order.
SOUND, NEGATIVE, TOO_LARGE = 0, 1, 2
# A place has its two barriers and then two words for faults, which the laps take in turn.
EMPTY_AT, FAULTS_AT, PLACE_BYTES = 8, 16, 32


@dataclass(frozen=True)
class Ring:
    stages: int
    stage_bytes: int
    arrivals: int  # That make a stage full.
    readers: int  # Warps.

    @property
    def barriers_at(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def nbytes(self) -> int:
        return self.barriers_at + PLACE_BYTES * self.stages


@dataclass(frozen=True)
class BulkRing(Ring):
    """Its stages are copied in runs, each of which lies within one page, by one bulk copy and one arrival a run."""

    run_tokens: int
    copiers: int  # Warps, which share the runs, since each issues its copies one after the other.

    @property
    def runs(self) -> int:
        """In a stage; a power of two, up to a warp's lanes."""
        return self.arrivals

    @property
    def run_bytes(self) -> int:
        return self.stage_bytes // self.runs

    @property
    def stage_tokens(self) -> int:
        return self.runs * self.run_tokens


def _place(ring: Ring, ring_at: Int32, turn: Any) -> tuple[Int32, Int32, Int32, Int32]:
    """A turn's offset in the ring, its `full` and `empty` barriers, and their parity."""
    lap, place = ptx.divide(turn, ring.stages)
    full = ring_at + ring.barriers_at + PLACE_BYTES * place
    return place * ring.stage_bytes, full, full + EMPTY_AT, lap & 1


@cute.jit
def set_up(ring: cutlass.Constexpr, ring_at: Int32) -> None:
    """For the whole block."""
    thread = cute.arch.thread_idx()[0]
    if thread < ring.stages:
        _, full, empty, _ = _place(ring, ring_at, thread)
        ptx.init_barrier(full, ring.arrivals)
        ptx.init_barrier(empty, ring.readers * WARP)
    cute.arch.sync_threads()


def wait_until_full(ring: Ring, ring_at: Int32, turn: Int32) -> Int32:
    """Returns the stage's offset in the ring."""
    offset, full, _, parity = _place(ring, ring_at, turn)
    ptx.wait(full, parity)
    return offset


def wait_until_empty(ring: Ring, ring_at: Int32, turn: Int32) -> tuple[Int32, Int32]:
    """Returns the stage's offset in the ring, and the barrier on which its copies arrive."""
    offset, full, empty, parity = _place(ring, ring_at, turn)
    ptx.wait(empty, parity ^ 1)
    return offset, full


def report_fault(ring: Ring, ring_at: Int32, turn: Int32, fault: Int32) -> None:
    """For one thread, before it arrives."""
    ptx.store_low_bits(_fault_at(ring, ring_at, turn), fault, 32)


def read_fault(ring: Ring, ring_at: Int32, turn: Int32) -> Int32:
    """The word outlasts its stage by a lap."""
    return ptx.load_word(_fault_at(ring, ring_at, turn))


def _fault_at(ring: Ring, ring_at: Int32, turn: Int32) -> Int32:
    _, full, _, parity = _place(ring, ring_at, turn)
    return full + FAULTS_AT + 4 * parity


def release(ring: Ring, ring_at: Int32, turn: Int32) -> None:
    ptx.arrive(_place(ring, ring_at, turn)[2])


@cute.jit
def fill(
    ring: cutlass.Constexpr,
    ring_at: Int32,
    turn: Int32,
    segment: Segment,
    mCache: cute.Tensor,
    mTable: cute.Tensor,
    skipped_bytes: Int32,
    copier: Int32,
) -> Int32:
    """Copy a segment from a uint8 cache [pages, tokens, ...] into a `BulkRing`, without a run's first `skipped_bytes`.

    Returns the next turn. A lane looks after one run at a time, so the warp reads the table for several stages at once,
    and a round ahead. A stage's fault is the worst so far. Every stage is filled whole: a run that is past the length
    comes from the request's last page, and one in a bad page from the nearest page that exists.
    """
    lane = cute.arch.lane_idx()
    n_pages, page_tokens = mCache.shape[:2]
    own_stage, own_run = ptx.divide(lane, ring.runs)
    round_stages = WARP // ring.runs
    end = end_of_tokens(segment, ring.stage_tokens)
    fault = Int32(SOUND)
    next_page = _page(mTable, segment, segment.first * ring.stage_tokens + lane * ring.run_tokens, page_tokens)
    for first in range(segment.first, end, round_stages):
        token = first * ring.stage_tokens + lane * ring.run_tokens
        page = next_page
        next_page = _page(mTable, segment, token + WARP * ring.run_tokens, page_tokens)
        fault = cutlass.max(
            fault, ptx.across_warp("max", Int32(page < 0) * NEGATIVE + Int32(page >= n_pages) * TOO_LARGE)
        )
        # A page's offset passes 2**31 in any real cache, so both factors are 64-bit.
        in_page = Int64(ptx.divide(token, page_tokens)[1]) * mCache.stride[1] + Int64(skipped_bytes)
        offset = Int64(ptx.clamp(page, 0, n_pages - 1)) * mCache.stride[0] + in_page
        for stage in cutlass.range(cutlass.min(round_stages, end - first), unroll=1):
            own_turn = turn + (first - segment.first) + stage
            stage_at, full = wait_until_empty(ring, ring_at, own_turn)
            if (own_stage == stage) & (own_run & (ring.copiers - 1) == copier):
                if own_run == 0:
                    report_fault(ring, ring_at, own_turn, fault)
                target = ring_at + stage_at + own_run * ring.run_bytes
                ptx.arrive_with_copy(full, target, mCache.iterator.toint() + offset, ring.run_bytes)
            cute.arch.sync_warp()
    return turn + cutlass.max(end - segment.first, 0)


def _page(mTable: cute.Tensor, segment: Segment, token: Int32, page_tokens: int) -> Any:
    """A token past the length gets the last page, so that no entry beyond it is read."""
    kept = cutlass.max(cutlass.min(token, segment.length - 1), 0)
    return mTable[segment.request, ptx.divide(kept, page_tokens)[0]]
