"""An exchange: each block of the cluster writes a message into the shared memory of every block, and waits for all.

A barrier in the receiving block counts the bytes that arrive, so an exchange takes one trip between SMs. Two mailboxes
take turns, and two are enough: a block starts exchange n + 2 only after it has all the messages of n + 1, and a warp's
part of those is sent only after it has read the messages of n.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, range_constexpr

from kernellib.ops._hopper import ptx
from kernellib.ops.sampling._cute.tiling import BARRIER_BYTES, MESSAGE_BYTES, QUAD_BYTES, THREADS, WARP, WARPS, Tiling

HALF_WORD = 0xFFFF


class Seat(NamedTuple):
    """A thread's place in its cluster."""

    block: Int32
    thread: Int32
    lane: Int32
    rTurn: cute.Tensor  # One register, which counts the exchanges so far.


def number_in_cluster(seat: Seat) -> Int32:
    return seat.block * THREADS + seat.thread


@cute.jit
def set_up(tiling: cutlass.Constexpr, block: Int32) -> Seat:
    """Every thread must call `cluster_wait` before its first exchange, so that all the barriers exist."""
    thread = cute.arch.thread_idx()[0]
    if thread < 2:
        ptx.init_barrier(ptx.shared_memory() + tiling.barriers_at + BARRIER_BYTES * thread, 1)
    cute.arch.sync_warp()
    cute.arch.cluster_arrive_relaxed()
    rTurn = cute.make_rmem_tensor(1, Int32)
    rTurn[0] = Int32(0)
    return Seat(block, thread, thread & (WARP - 1), rTurn)


def _mailbox_and_barrier(tiling: Tiling, seat: Seat) -> tuple[Int32, Int32]:
    side, start = seat.rTurn[0] & 1, ptx.shared_memory()
    return start + tiling.mailboxes_at + side * tiling.mailbox_bytes, start + tiling.barriers_at + side * BARRIER_BYTES


@cute.jit
def _receive(seat: Seat, barrier: Int32, nbytes: cutlass.Constexpr) -> None:
    if seat.thread == 0:
        ptx.expect_bytes(barrier, nbytes)
    ptx.wait(barrier, (seat.rTurn[0] >> 1) & 1)
    cute.arch.sync_warp()
    seat.rTurn[0] += 1


@cute.jit
def share_records(tiling: cutlass.Constexpr, seat: Seat, record: Sequence[Int32]) -> list[tuple[Boolean, list[Int32]]]:
    """Each warp gives four words, and gets those of every warp, spread over its lanes.

    A lane gets up to four records, each with a flag that is false if the record only repeats the last one.
    """
    mailbox, barrier = _mailbox_and_barrier(tiling, seat)
    if seat.lane < tiling.blocks:
        ptx.send(seat.lane, mailbox + (number_in_cluster(seat) >> 5) * QUAD_BYTES, record, barrier)
    count = tiling.blocks * WARPS
    _receive(seat, barrier, count * QUAD_BYTES)
    places = [first + seat.lane for first in range(0, count, WARP)]
    return [
        (place < count, ptx.load_words(mailbox + cutlass.min(place, count - 1) * QUAD_BYTES, 4)) for place in places
    ]


@cute.jit
def add_histograms(tiling: cutlass.Constexpr, seat: Seat) -> list[Int32]:
    """Returns the whole cluster's counts of the four bins from `4 * lane` on."""
    mailbox, barrier = _mailbox_and_barrier(tiling, seat)
    own_bins = mailbox + seat.lane * 8
    cute.arch.sync_threads()
    if seat.thread < WARP:
        # A block has at most 16,384 tokens, so two counts fit a word.
        counts = ptx.load_words(ptx.shared_memory() + tiling.histogram_at + seat.lane * QUAD_BYTES, 4)
        pairs = [ptx.add_shifted(counts[0], counts[1], 16), ptx.add_shifted(counts[2], counts[3], 16)]
        for block in range_constexpr(tiling.blocks):
            ptx.send(Int32(block), own_bins + seat.block * MESSAGE_BYTES, pairs, barrier)
    _receive(seat, barrier, tiling.blocks * MESSAGE_BYTES)
    messages = [ptx.load_words(own_bins + block * MESSAGE_BYTES, 2) for block in range(tiling.blocks)]
    return [sum((each[word] >> bits) & HALF_WORD for each in messages) for word in (0, 1) for bits in (0, 16)]
