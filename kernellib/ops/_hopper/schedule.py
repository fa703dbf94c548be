"""Share a batch's tokens evenly among the blocks, from lengths that only the device knows.

The requests' stages are laid end to end, and each block takes an equal stretch of that line. So a long request is
split over many blocks, and a block may serve many short ones. What one block has of one request is a segment. Its
number is the block's plus the request's, which no other segment has, since neither of them falls along the line.
"""

from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cutlass import Int32, range_constexpr

from kernellib.ops._hopper import ptx
from kernellib.ops._hopper.ptx import WARP

# Starting and ending a segment takes time too, so a request takes up at least this many stages of the line. One
# without tokens does too, since a block has to write its zeros.
MIN_STAGES = 2


class Share(NamedTuple):
    """A block's stretch of the line, and a range of requests that covers it, the first of which is at `position`."""

    begin: Int32
    end: Int32
    first_request: Int32
    end_request: Int32
    position: Int32


class Segment(NamedTuple):
    """The stages from `first` up to `end` of a request that takes up `extent`. It is void unless first < end."""

    request: Int32
    length: Int32
    first: Int32
    end: Int32
    extent: Int32


class Lengths(Protocol):
    @property
    def batch(self) -> Int32: ...

    def tokens(self, request: Int32) -> Int32:
        """Those that the request attends to. The number is not negative, whatever the tensors hold."""


def _extent(length: Int32, stage_tokens: int) -> Int32:
    return cutlass.max(ptx.divide_up(length, stage_tokens), MIN_STAGES)


@cute.jit
def find_share(lengths: Lengths, stage_tokens: cutlass.Constexpr) -> Share:
    """Every warp works this out for itself, with each lane adding up a run of requests."""
    batch, lane = lengths.batch, cute.arch.lane_idx()
    per_lane = ptx.divide_up(batch, WARP)
    first = lane * per_lane
    own = Int32(0)
    for step in cutlass.range(per_lane, unroll=4):
        length = lengths.tokens(cutlass.min(first + step, batch - 1))
        own += _extent(length, stage_tokens) if first + step < batch else Int32(0)
    through = own
    for power in range_constexpr(5):
        earlier = cute.arch.shuffle_sync_up(through, 1 << power, mask_and_clamp=0)
        through += earlier if lane >= 1 << power else Int32(0)
    before, total = through - own, ptx.across_warp("max", through)

    quota = ptx.divide_up(total, cute.arch.grid_dim()[0])
    begin = cute.arch.block_idx()[0] * quota
    end = cutlass.min(begin + quota, total)
    first_request = ptx.across_warp("max", first if before <= begin else Int32(0))
    end_request = ptx.across_warp("max", first + per_lane if before < end else Int32(0))
    position = ptx.across_warp("max", before if before <= begin else Int32(0))
    return Share(begin, end, first_request, cutlass.min(end_request, batch), position)


def cut_segment(share: Share, position: Int32, request: Int32, length: Int32, stage_tokens: int) -> Segment:
    """The block's part of the request that starts at `position` of the line."""
    extent = _extent(length, stage_tokens)
    first, end = (cutlass.min(cutlass.max(edge - position, 0), extent) for edge in (share.begin, share.end))
    return Segment(request, length, first, end, extent)


def end_of_tokens(segment: Segment, stage_tokens: int) -> Int32:
    """The segment's stages from here on hold no token."""
    return cutlass.min(segment.end, ptx.divide_up(segment.length, stage_tokens))
