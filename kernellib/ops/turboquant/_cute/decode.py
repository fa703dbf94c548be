"""Attention over the compressed cache on Hopper: one block to an SM, in which some warps copy and the others compute.

A call is three kernels, each of which may start before the one before it ends: `rotate_queries`, the attention, and
`merge_segments`. `tiling.py` says which slots a warp takes, and `_hopper/schedule.py` which tokens a block takes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr, range_constexpr

from kernellib.ops._hopper import merge, pipeline, ptx, schedule
from kernellib.ops._hopper.ptx import WARP
from kernellib.ops._hopper.schedule import Segment, Share
from kernellib.ops._hopper.vectors import QUAD, packed
from kernellib.ops.turboquant._cute import fields, rotation, scores, softmax, tiles
from kernellib.ops.turboquant._cute.tiling import COLUMNS, QUERIES, Tiling

# Registers change hands between sets of four warps.
COPYING_WARPS = 4
# The stages between two calls of `softmax._settle`, at most.
SETTLE_EVERY = 16


class Tensors(NamedTuple):
    mRotated: cute.Tensor
    mCache: cute.Tensor
    mTable: cute.Tensor
    mLengths: cute.Tensor
    mCentroids: cute.Tensor | None
    mParts: cute.Tensor
    mNotes: cute.Tensor


@dataclass(frozen=True)
class TurboQuantDecode:
    tiling: Tiling
    stages: int
    norm_correction: bool
    # Those of a copying and of a computing thread, where an equal share would be too few for the second.
    registers: tuple[int, int] | None

    @property
    def ring(self) -> pipeline.BulkRing:
        tiling, rows = self.tiling, self.tiling.run_rows
        runs = tiling.stage_rows // rows
        copiers = min(max(runs // 2, 1), COPYING_WARPS)
        return pipeline.BulkRing(
            self.stages, runs * rows * tiling.row_bytes, runs, tiling.warps, rows * tiling.row_tokens, copiers
        )

    # Shared memory holds the table of centroids, the ring, and a part for each warp and query head, in that order.

    @property
    def ring_offset(self) -> int:
        return 0 if self.tiling.slot.key_fp8 else fields.TABLE_BYTES

    @property
    def parts_offset(self) -> int:
        return self.ring_offset + self.ring.nbytes

    @property
    def part_bytes(self) -> int:
        return 4 * merge.row_size(self.tiling.slot.head_size)

    @property
    def shared_bytes(self) -> int:
        return self.parts_offset + self.tiling.warps * self.tiling.queries * self.part_bytes

    @cute.jit
    def __call__(
        self,
        mQuery: cute.Tensor,
        mCache: cute.Tensor,
        mTable: cute.Tensor,
        mLengths: cute.Tensor,
        mRotation: cute.Tensor | None,
        mCentroids: cute.Tensor | None,
        mOutput: cute.Tensor,
        mLse: cute.Tensor | None,
        mRotated: cute.Tensor,
        mParts: cute.Tensor,
        mNotes: cute.Tensor,
        scale: Float32,
        log2_ways: Int32,
        stream: Any,
    ) -> None:
        mRotated, mParts, mNotes = packed(mRotated), packed(mParts), packed(mNotes)
        capacity = mTable.shape[1] * mCache.shape[1]
        rotation.launch(mQuery, mRotation, mRotated, stream)
        self.kernel(Tensors(mRotated, mCache, mTable, mLengths, mCentroids, mParts, mNotes), capacity, scale).launch(
            grid=(mNotes.shape[0] - mQuery.shape[0], self.tiling.teams, 1),
            block=(WARP * (self.tiling.warps + (COPYING_WARPS if self.registers else self.ring.copiers)), 1, 1),
            smem=self.shared_bytes,
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )
        merge.launch(mParts, mNotes, mLengths, mOutput, mLse, capacity, log2_ways, stream)

    @cute.kernel
    def kernel(self, tensors: Tensors, capacity: Int32, scale: Float32) -> None:
        warp = cute.arch.make_warp_uniform(ptx.divide(cute.arch.thread_idx()[0], WARP)[0])
        share = schedule.find_share(tensors.mLengths, capacity, self.ring.stage_tokens)
        pipeline.set_up(self.ring, ptx.shared_memory() + self.ring_offset)
        if warp >= self.tiling.warps:
            if const_expr(self.registers is not None):
                ptx.set_registers("dec", self.registers[0])  # type: ignore[index]
            if warp < self.tiling.warps + self.ring.copiers:
                self.copy(tensors, share, warp - self.tiling.warps, capacity)
        else:
            if const_expr(self.registers is not None):
                ptx.set_registers("inc", self.registers[1])  # type: ignore[index]
            self.compute(tensors, share, warp, capacity, scale)
            # Any earlier, and the next kernel's blocks would crowd onto the few SMs that have no block of this one.
            cute.arch.griddepcontrol_launch_dependents()

    @cute.jit
    def copy(self, tensors: Tensors, share: Share, copier: Int32, capacity: Int32) -> None:
        ring, ring_at, team = self.ring, ptx.shared_memory() + self.ring_offset, cute.arch.block_idx()[1]
        band_at = ptx.divide(team, self.tiling.bands)[1] * self.tiling.row_bytes
        position, turn = share.position, Int32(0)
        for request in range(share.first_request, share.end_request):
            segment = schedule.find_segment(share, position, request, tensors.mLengths, capacity, ring.stage_tokens)
            position += segment.extent
            if segment.first < segment.end:
                turn, fault = pipeline.fill(
                    ring, ring_at, turn, segment, tensors.mCache, tensors.mTable, band_at, copier
                )
                if (team == 0) & (copier == 0) & (cute.arch.lane_idx() == 0):
                    merge.note_segment(tensors.mNotes, segment, fault)

    @cute.jit
    def compute(self, tensors: Tensors, share: Share, warp: Int32, capacity: Int32, scale: Float32) -> None:
        tiling, ring = self.tiling, self.ring
        if const_expr(not tiling.slot.key_fp8):
            fields.fill_table(ptx.shared_memory(), tensors.mCentroids, tiling.slot.key_bits, WARP * tiling.warps)
            ptx.meet(WARP * tiling.warps)
        cute.arch.griddepcontrol_wait()  # For the rotated queries. The copies are already under way.
        position, turn = share.position, Int32(0)
        for request in range(share.first_request, share.end_request):
            segment = schedule.find_segment(share, position, request, tensors.mLengths, capacity, ring.stage_tokens)
            position += segment.extent
            if segment.first < segment.end:
                turn = self.attend(segment, turn, warp, tensors.mRotated, scale)
                self.merge_warps(request, tensors.mParts)

    @cute.jit
    def attend(self, segment: Segment, turn: Int32, warp: Int32, mRotated: cute.Tensor, scale: Float32) -> Int32:
        """One warp's tiles of a segment. It leaves its parts in shared memory, and returns the next turn."""
        tiling, ring, ring_at = self.tiling, self.ring, ptx.shared_memory() + self.ring_offset
        own_queries = [octet * QUERIES + (cute.arch.lane_idx() >> 2) for octet in range(tiling.octets)]
        heads = [self.find_head(warp & (COLUMNS - 1), query) for query in own_queries]
        reader = tiles.locate(tiling, ring_at, warp, heads[0][0])
        queries = [scores.load_queries(mRotated[segment.request, each[1], None], reader.keys, scale) for each in heads]
        running = softmax.start(tiling.slot.head_size, tiling.octets)

        for stage in cutlass.range(segment.first, schedule.end_of_tokens(segment, ring.stage_tokens), unroll=1):
            # Take the warp's slots into registers, and hand the stage back at once.
            offset = pipeline.wait_until_full(ring, ring_at, turn)
            tile = tiles.load(tiling, reader, offset)
            pipeline.release(ring, ring_at, turn)
            turn += 1

            logits = scores.score_tile(queries, reader, tile, self.norm_correction)
            tokens_left = segment.length - stage * ring.stage_tokens
            if tokens_left < ring.stage_tokens:
                logits, tile = tiles.mask(tiling, reader, tokens_left, logits, tile)
            softmax.keep_in_range(running, logits, tile, reader.values, turn & (SETTLE_EVERY - 1) == 0)
            softmax.add_tile(running, logits, tile, reader.values)

        ptx.meet(WARP * tiling.warps)  # The last segment's parts have been read.
        rows_at = ptx.shared_memory() + self.parts_offset + warp * tiling.queries * self.part_bytes
        softmax.write_parts(running, reader.values, rows_at, tiling.queries)
        return turn

    def find_head(self, column: Int32, query: Int32) -> tuple[Int32, Int32, Any]:
        """For one of the block's columns and queries: which of the row's tokens, which head, and whether it exists."""
        tiling = self.tiling
        query_set, band = ptx.divide(cute.arch.block_idx()[1], tiling.bands)
        token, kv_head = ptx.divide(band * COLUMNS + column, tiling.kv_heads)
        in_group = query_set * tiling.queries + query
        return token, kv_head * tiling.group + cutlass.min(in_group, tiling.group - 1), in_group < tiling.group

    @cute.jit
    def merge_warps(self, request: Int32, mParts: cute.Tensor) -> None:
        """Merge the parts of the warps that share a KV head, and write them as the segment's."""
        tiling, head_size = self.tiling, self.tiling.slot.head_size
        rows, quads = tiling.kept_columns * tiling.queries, head_size // QUAD
        ptx.meet(WARP * tiling.warps)
        for first in range_constexpr(0, rows * quads, WARP * tiling.warps):
            row, quad = ptx.divide(first + cute.arch.thread_idx()[0], quads)
            copy, head, exists = self.find_head(*ptx.divide(row, tiling.queries))
            if (row < rows) & exists:
                row_at = ptx.shared_memory() + self.parts_offset + row * self.part_bytes
                others = range(0, tiling.warps * tiling.queries, rows)
                parts = [merge.read_shared(row_at + other * self.part_bytes, quad, head_size) for other in others]
                gRow = mParts[cute.arch.block_idx()[0] + request, copy, head, None]
                merge.write_part(gRow, quad, merge.combine(parts))
