"""Attention over the compressed cache on Hopper: one block to an SM, in which some warps copy and the others compute.

A call is three kernels, each of which may start before the one before it ends: `rotate_queries`, the attention, and
`merge_blocks`. `tiling.py` says which slots a warp takes, and `_hopper/schedule.py` which tokens a block takes.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr, range_constexpr

from kernellib.ops._hopper import merge, pipeline, ptx, results, schedule
from kernellib.ops._hopper.ptx import WARP
from kernellib.ops._hopper.results import Place, Queries, Results
from kernellib.ops._hopper.schedule import Segment, Share
from kernellib.ops._hopper.vectors import QUAD, packed
from kernellib.ops.turboquant._cute import fields, rotation, scores, softmax, tiles
from kernellib.ops.turboquant._cute.tiling import COLUMNS, QUERIES, Tiling

# Registers change hands between sets of four warps.
COPYING_WARPS = 4
# A warp's tiles between two calls of `softmax._settle`, at most.
SETTLE_EVERY = 16


class Tensors(NamedTuple):
    mRotated: cute.Tensor
    mCache: cute.Tensor
    mTable: cute.Tensor
    mLengths: cute.Tensor
    mCentroids: cute.Tensor | None


@dataclass(frozen=True)
class Lengths:
    tensors: Tensors

    @property
    def batch(self) -> Int32:
        return self.tensors.mLengths.shape[0]

    def load(self, request: Int32) -> Any:
        """Past the batch, it is the last request's."""
        return self.tensors.mLengths[cutlass.min(request, self.batch - 1)]

    def judge(self, length: Any) -> tuple[Int32, Int32]:
        """The tokens and the fault. A length that is negative, or that the table has no room for, counts as 0."""
        capacity = self.tensors.mTable.shape[1] * self.tensors.mCache.shape[1]
        tokens = ptx.select(length <= capacity, Int32(ptx.clamp(length, 0, capacity)), Int32(0))
        return tokens, Int32(length > capacity) * pipeline.TOO_LARGE

    def tokens(self, request: Int32) -> Int32:
        return self.judge(self.load(request))[0]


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

    @property
    def threads(self) -> int:
        return WARP * (self.tiling.warps + (COPYING_WARPS if self.registers else self.ring.copiers))

    # Shared memory holds the table of centroids, the ring, and a part for each warp and query head, in that order.

    @property
    def ring_offset(self) -> int:
        return 0 if self.tiling.slot.key_fp8 else fields.TABLE_BYTES

    @property
    def parts_offset(self) -> int:
        return self.ring_offset + self.ring.nbytes

    @property
    def part_bytes(self) -> int:
        return merge.part_bytes(self.tiling.slot.head_size)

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
        mScratch: cute.Tensor,
        scale: Float32,
        blocks: Int32,
        log2_ways: Int32,
        stream: Any,
    ) -> None:
        scratch, batch = self.tiling.scratch, mLengths.shape[0]
        tensors = Tensors(packed(mRotated), mCache, mTable, mLengths, mCentroids)
        written = Results(mOutput, mLse, *results.carve(scratch, mScratch, blocks, batch), batch, Float32(math.log(2)))
        rotation.launch(mQuery, mRotation, tensors.mRotated, stream)
        self.kernel(tensors, written, scale).launch(
            grid=(blocks, self.tiling.teams, 1),
            block=(self.threads, 1, 1),
            smem=self.shared_bytes,
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )
        results.launch_merge(scratch, written, log2_ways, stream, yields_early=False)

    @cute.kernel
    def kernel(self, tensors: Tensors, written: Results, scale: Float32) -> None:
        warp = cute.arch.make_warp_uniform(ptx.divide(cute.arch.thread_idx()[0], WARP)[0])
        share = schedule.find_share(Lengths(tensors), self.ring.stage_tokens)
        pipeline.set_up(self.ring, ptx.shared_memory() + self.ring_offset)
        if warp >= self.tiling.warps:
            if const_expr(self.registers is not None):
                ptx.set_registers("dec", self.registers[0])  # type: ignore[index]
            copier = warp - (self.threads // WARP - self.ring.copiers)
            if copier >= 0:
                self.copy(tensors, written, share, copier)
        else:
            if const_expr(self.registers is not None):
                ptx.set_registers("inc", self.registers[1])  # type: ignore[index]
            self.compute(tensors, written, share, warp, scale)
            # Any earlier, and the next kernel's blocks would crowd onto the few SMs that have no block of this one.
            cute.arch.griddepcontrol_launch_dependents()

    @cute.jit
    def copy(self, tensors: Tensors, written: Results, share: Share, copier: Int32) -> None:
        ring, ring_at, team = self.ring, ptx.shared_memory() + self.ring_offset, cute.arch.block_idx()[1]
        results.clear_note(written)
        band_at = ptx.divide(team, self.tiling.bands)[1] * self.tiling.row_bytes
        position, turn, ahead = share.position, Int32(0), Lengths(tensors).load(share.first_request)
        for request in range(share.first_request, share.end_request):
            tokens = Lengths(tensors).judge(ahead)[0]
            ahead = Lengths(tensors).load(request + 1)
            segment = schedule.cut_segment(share, position, request, tokens, ring.stage_tokens)
            position += segment.extent
            if segment.first < segment.end:
                turn = pipeline.fill(ring, ring_at, turn, segment, tensors.mCache, tensors.mTable, band_at, copier)
                results.take_note(self.tiling.scratch, written, share, segment, Queries(request, Int32(1)))

    @cute.jit
    def compute(self, tensors: Tensors, written: Results, share: Share, warp: Int32, scale: Float32) -> None:
        """A load queues behind the SM's copies, for microseconds. So a length is loaded a request ahead."""
        tiling, ring = self.tiling, self.ring
        position, turn, ahead = share.position, Int32(0), Lengths(tensors).load(share.first_request)
        if const_expr(not tiling.slot.key_fp8):
            fields.fill_table(ptx.shared_memory(), tensors.mCentroids, tiling.slot.key_bits, WARP * tiling.warps)
            ptx.meet(WARP * tiling.warps)
        cute.arch.griddepcontrol_wait()  # For the rotated queries. The copies are already under way.
        for request in range(share.first_request, share.end_request):
            tokens, fault = Lengths(tensors).judge(ahead)
            ahead = Lengths(tensors).load(request + 1)
            segment = schedule.cut_segment(share, position, request, tokens, ring.stage_tokens)
            position += segment.extent
            if segment.first < segment.end:
                turn, fault = self.attend(segment, turn, fault, warp, tensors.mRotated, scale)
                self.merge_warps(written, segment, fault)

    @cute.jit
    def attend(
        self, segment: Segment, turn: Int32, fault: Int32, warp: Int32, mRotated: cute.Tensor, scale: Float32
    ) -> tuple[Int32, Int32]:
        """One warp's tiles of a segment. It leaves its parts in shared memory. Returns the next turn and the fault."""
        tiling, ring, ring_at = self.tiling, self.ring, ptx.shared_memory() + self.ring_offset
        own_queries = [octet * QUERIES + (cute.arch.lane_idx() >> 2) for octet in range(tiling.octets)]
        heads = [self.find_head(warp & (COLUMNS - 1), query) for query in own_queries]
        reader = tiles.locate(tiling, ring_at, warp, heads[0][0])
        gQueries = [mRotated[segment.request, head[1] * tiling.group + head[2], None] for head in heads]
        queries = [scores.load_queries(gQuery, reader.keys, scale) for gQuery in gQueries]
        running = softmax.start(tiling.slot.head_size, tiling.octets)

        end = schedule.end_of_tokens(segment, ring.stage_tokens)
        for stage in cutlass.range(segment.first, end, unroll=1):
            # Take the warp's slots into registers, and hand the stage back at once.
            loaded = tiles.load(tiling, reader, pipeline.wait_until_full(ring, ring_at, turn))
            pipeline.release(ring, ring_at, turn)
            turn += 1

            scored = [scores.score_tile(queries, reader, tile, self.norm_correction) for tile in loaded]
            tokens_left = segment.length - stage * ring.stage_tokens
            if tokens_left < ring.stage_tokens:
                scored = tiles.mask(tiling, reader, tokens_left, scored)
            softmax.keep_in_range(running, scored, reader.values, turn & (SETTLE_EVERY // tiling.tiles - 1) == 0)
            for at in range_constexpr(tiling.tiles):
                softmax.add_tile(running, scored[at], reader.values)
        if segment.first < end:
            fault = pipeline.read_fault(ring, ring_at, turn - 1)

        ptx.meet(WARP * tiling.warps)  # The last segment's parts have been read.
        rows_at = ptx.shared_memory() + self.parts_offset + warp * tiling.queries * self.part_bytes
        softmax.write_parts(running, reader.values, rows_at, tiling.queries)
        return turn, fault

    def find_head(self, column: Int32, query: Int32) -> tuple[Int32, Int32, Int32, Any]:
        """For one of the block's columns and queries: the row's token, the KV head, the place in its group, and whether
        the group has such a query."""
        tiling = self.tiling
        query_set, band = ptx.divide(cute.arch.block_idx()[1], tiling.bands)
        token, kv_head = ptx.divide(band * COLUMNS + column, tiling.kv_heads)
        in_group = query_set * tiling.queries + query
        return token, kv_head, cutlass.min(in_group, tiling.group - 1), in_group < tiling.group

    @cute.jit
    def merge_warps(self, written: Results, segment: Segment, fault: Int32) -> None:
        """Merge the parts of the warps that share a KV head, and write them as the segment's."""
        tiling, head_size = self.tiling, self.tiling.slot.head_size
        rows, quads = tiling.kept_columns * tiling.queries, head_size // QUAD
        ptx.meet(WARP * tiling.warps)
        for first in cutlass.range(0, rows * quads, WARP * tiling.warps, unroll=2):
            row, quad = ptx.divide(first + cute.arch.thread_idx()[0], quads)
            copy, kv_head, in_group, exists = self.find_head(*ptx.divide(row, tiling.queries))
            if (row < rows) & exists:
                row_at = ptx.shared_memory() + self.parts_offset + row * self.part_bytes
                others = range(0, tiling.warps * tiling.queries, rows)
                parts = [merge.read_shared(row_at + other * self.part_bytes, quad, head_size) for other in others]
                place, queries = Place(copy, kv_head, in_group, quad), Queries(segment.request, Int32(1))
                results.write(tiling.scratch, written, segment, queries, place, merge.combine(parts), fault)
