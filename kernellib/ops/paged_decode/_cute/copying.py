"""Fill a stage of the ring with 16-byte asynchronous copies, by one warp.

Unlike a bulk copy, these take any strides and pages of one token, put each chunk where `ldmatrix` wants it, and write
zeros for a token past the length, whose slot in the cache may hold NaN.
"""

import math

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from kernellib.ops._hopper import ptx
from kernellib.ops._hopper.pipeline import NEGATIVE, SOUND, TOO_LARGE
from kernellib.ops._hopper.ptx import WARP
from kernellib.ops.paged_decode._cute.requests import Requests, Span
from kernellib.ops.paged_decode._cute.tiling import CHUNK_BYTES, Tiling

# The lanes that copy neighbouring chunks of a slot, at most.
SLOT_LANES = 8


def look_up_pages(tiling: Tiling, requests: Requests, request: Int32, span: Span, first: Int32) -> list[Int32]:
    """Lane i gets the pages of the stage's tokens i, 32 + i and so on."""
    lane = cute.arch.lane_idx() & (min(tiling.stage_tokens, WARP) - 1)
    return [requests.page(request, span, first + at + lane) for at in range(0, tiling.stage_tokens, WARP)]


def worst_page(pages: list[Int32], n_pages: Int32) -> Int32:
    lowest, highest = (
        ptx.across_warp(name, reduce(*pages, pages[0])) for name, reduce in (("min", cutlass.min), ("max", cutlass.max))
    )
    return ptx.select(highest >= n_pages, Int32(TOO_LARGE), ptx.select(lowest < 0, Int32(NEGATIVE), Int32(SOUND)))


def copy_stage(
    tiling: Tiling,
    mCaches: tuple[cute.Tensor, cute.Tensor],
    first_head: Int32,
    span: Span,
    first: Int32,
    pages: list[Int32],
    stage_at: Int32,
) -> None:
    """Copy the span's tokens from `first` on. The caches are [pages, page_size, Hk, D]."""
    n_pages, page_tokens = mCaches[0].shape[:2]
    lanes = math.gcd(SLOT_LANES, tiling.slot_bytes // CHUNK_BYTES)
    own_token, own_chunk = ptx.divide(cute.arch.lane_idx(), lanes)

    def nbytes(index: Int32 | int, stride: Int64) -> Int64:
        # A page's offset passes 2**31 in any real cache, so both factors are 64-bit.
        return Int64(Uint32(index)) * (stride * tiling.itemsize)

    starts = [
        mCache.iterator.toint() + nbytes(first_head, mCache.stride[2]) + Int64(own_chunk * CHUNK_BYTES)
        for mCache in mCaches
    ]
    for at in range(0, tiling.stage_tokens, WARP // lanes):
        token = first + at + own_token
        page = cute.arch.shuffle_sync(pages[at // WARP], at % WARP + own_token)
        is_live = (token < span.tokens) & (page >= 0) & (page < n_pages)
        position = ptx.divide(span.first + token, page_tokens)[1]
        # The permutation of the chunks repeats every 8 tokens.
        slot_at = stage_at + tiling.chunk_at(at % 8 + own_token, own_chunk) + (at - at % 8) * tiling.slot_bytes
        for half, (mCache, start) in enumerate(zip(mCaches, starts, strict=True)):
            source = start + nbytes(page, mCache.stride[0]) + nbytes(position, mCache.stride[1])
            for head in range(tiling.heads):
                target = slot_at + half * tiling.values_at + head * tiling.stage_tokens * tiling.slot_bytes
                for skipped in range(0, tiling.slot_bytes, lanes * CHUNK_BYTES):
                    ptx.copy_vector(target + skipped, source + nbytes(head, mCache.stride[2]) + skipped, is_live)
