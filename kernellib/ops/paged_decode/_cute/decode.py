"""Attention over pages on Hopper: one block to an SM, in which four warps copy and the others compute.

`_hopper/schedule.py` says which tokens a block takes, and `tiling.py` which of them a warp takes. The copying warps
take the ring's stages in turn, so that each looks up its pages while the others' copies are under way. A call is this
kernel and `merge_blocks`, each of which may start before the kernel before it ends.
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
from kernellib.ops._hopper.vectors import QUAD
from kernellib.ops.paged_decode._cute import copying, fragments, softmax
from kernellib.ops.paged_decode._cute.requests import Requests, Span
from kernellib.ops.paged_decode._cute.softmax import LOG2_E, Octet
from kernellib.ops.paged_decode._cute.tiling import OCTET, TILE, Tiling

COPIERS = 4


class Inputs(NamedTuple):
    mQuery: cute.Tensor
    mKeys: cute.Tensor
    mValues: cute.Tensor
    mTable: cute.Tensor
    mLengths: cute.Tensor
    mOffsets: cute.Tensor | None
    mQueryScales: cute.Tensor | None
    mKeyScales: cute.Tensor | None
    mValueScales: cute.Tensor | None
    mSinks: cute.Tensor | None


class Numbers(NamedTuple):
    scale: Float32
    value_scale: Float32
    soft_cap: Float32
    window: Int32


class Piece(NamedTuple):
    """A segment, with all that the block knows of it."""

    span: Span
    segment: Segment
    stages: Int32  # Those that hold a token.
    turn: Int32  # Of the first of them.
    share: Share

    @property
    def queries(self) -> Queries:
        return Queries(self.span.query_at, self.span.queries)


@dataclass(frozen=True)
class PagedDecode:
    tiling: Tiling
    kind: str  # Of the operands of `mma`.
    causal: bool
    has_soft_cap: bool

    @property
    def ring(self) -> pipeline.Ring:
        """A stage is full after the copies of each lane of one warp, and the word that says what its pages lack."""
        return pipeline.Ring(self.tiling.stages, 2 * self.tiling.values_at, WARP + 1, self.tiling.warps)

    @property
    def copiers(self) -> int:
        """With more than stages, a copier could be two laps ahead, and mistake a barrier's parity."""
        return min(COPIERS, self.ring.stages)

    # Shared memory holds the ring, and then a part for each warp and row.

    def part_at(self, warp: Any, row: Any) -> Int32:
        return ptx.shared_memory() + self.ring.nbytes + (warp * self.tiling.warp_rows + row) * self.tiling.part_bytes

    @property
    def shared_bytes(self) -> int:
        return self.ring.nbytes + self.tiling.parts_bytes

    @cute.jit
    def __call__(
        self,
        mQuery: cute.Tensor,
        mKeys: cute.Tensor,
        mValues: cute.Tensor,
        mTable: cute.Tensor,
        mLengths: cute.Tensor,
        mOffsets: cute.Tensor | None,
        mQueryScales: cute.Tensor | None,
        mKeyScales: cute.Tensor | None,
        mValueScales: cute.Tensor | None,
        mSinks: cute.Tensor | None,
        mOutput: cute.Tensor,
        mLse: cute.Tensor | None,
        mScratch: cute.Tensor,
        scale: Float32,
        value_scale: Float32,
        soft_cap: Float32,
        lse_unit: Float32,
        window: Int32,
        blocks: Int32,
        log2_ways: Int32,
        stream: Any,
    ) -> None:
        scales = (mQueryScales, mKeyScales, mValueScales)
        inputs = Inputs(mQuery, mKeys, mValues, mTable, mLengths, mOffsets, *scales, mSinks)
        scratch, batch = self.tiling.scratch, mLengths.shape[0]
        written = Results(mOutput, mLse, *results.carve(scratch, mScratch, blocks, batch), batch, lse_unit)
        self.kernel(inputs, written, Numbers(scale, value_scale, soft_cap, window)).launch(
            grid=(blocks, self.tiling.teams, 1),
            block=(WARP * (self.tiling.warps + self.copiers), 1, 1),
            smem=self.shared_bytes,
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )
        results.launch_merge(scratch, written, log2_ways, stream, yields_early=True)

    @cute.kernel
    def kernel(self, inputs: Inputs, written: Results, numbers: Numbers) -> None:
        warp = cute.arch.make_warp_uniform(ptx.divide(cute.arch.thread_idx()[0], WARP)[0])
        pipeline.set_up(self.ring, ptx.shared_memory())
        cute.arch.griddepcontrol_wait()
        share = schedule.find_share(self.requests(inputs, numbers), self.tiling.stage_tokens)
        if warp >= self.tiling.warps:
            results.clear_note(written)
            self.for_each_segment(self.copy, inputs, written, numbers, share, warp - self.tiling.warps)
            cute.arch.griddepcontrol_launch_dependents()
            ptx.wait_for_copies()
        else:
            self.for_each_segment(self.compute, inputs, written, numbers, share, warp)
            cute.arch.griddepcontrol_launch_dependents()

    def requests(self, inputs: Inputs, numbers: Numbers) -> Requests:
        sizes = (inputs.mQuery.shape[0], numbers.window, self.tiling.query_tokens, inputs.mKeys.shape[1])
        return Requests(inputs.mTable, inputs.mLengths, inputs.mOffsets, *sizes)

    def team(self) -> tuple[Int32, Int32]:
        """The block's first KV head and first row."""
        band, row_team = ptx.divide(cute.arch.block_idx()[1], self.tiling.row_teams)
        return band * self.tiling.heads, row_team * self.tiling.block_rows

    @cute.jit
    def for_each_segment(
        self, work: cutlass.Constexpr, inputs: Inputs, written: Results, numbers: Numbers, share: Share, warp: Int32
    ) -> None:
        """A load queues behind the SM's copies, for microseconds. So a request's numbers are loaded a request ahead."""
        stage_tokens = self.tiling.stage_tokens
        position, turn = share.position, Int32(0)
        ahead = self.requests(inputs, numbers).load(share.first_request)
        for request in range(share.first_request, share.end_request):
            span = self.requests(inputs, numbers).span(request, ahead)
            ahead = self.requests(inputs, numbers).load(request + 1)
            segment = schedule.cut_segment(share, position, request, span.tokens, stage_tokens)
            stages = cutlass.max(schedule.end_of_tokens(segment, stage_tokens) - segment.first, 0)
            if segment.first < segment.end:
                work(inputs, written, numbers, Piece(span, segment, stages, turn, share), warp)
                turn += stages
            position += segment.extent

    @cute.jit
    def copy(self, inputs: Inputs, written: Results, numbers: Numbers, piece: Piece, copier: Int32) -> None:
        tiling, ring_at, caches = self.tiling, ptx.shared_memory(), (inputs.mKeys, inputs.mValues)
        skipped = ptx.divide(copier + self.copiers - ptx.divide(piece.turn, self.copiers)[1], self.copiers)[1]
        for stage in cutlass.range(skipped, piece.stages, self.copiers, unroll=1):
            first = (piece.segment.first + stage) * tiling.stage_tokens
            pages = copying.look_up_pages(
                tiling, self.requests(inputs, numbers), piece.segment.request, piece.span, first
            )
            offset, full = pipeline.wait_until_empty(self.ring, ring_at, piece.turn + stage)
            copying.copy_stage(tiling, caches, self.team()[0], piece.span, first, pages, ring_at + offset)
            ptx.arrive_after_copies(full)
            fault = copying.worst_page(pages, inputs.mKeys.shape[0])
            if cute.arch.lane_idx() == 0:
                pipeline.report_fault(self.ring, ring_at, piece.turn + stage, fault)
                ptx.arrive(full)
            cute.arch.sync_warp()
        results.take_note(tiling.scratch, written, piece.share, piece.segment, piece.queries)

    @cute.jit
    def compute(self, inputs: Inputs, written: Results, numbers: Numbers, piece: Piece, warp: Int32) -> None:
        tiling, ring, ring_at = self.tiling, self.ring, ptx.shared_memory()
        layer, in_layer = ptx.divide(warp, tiling.heads * tiling.slices)
        head, own_slice = ptx.divide(in_layer, tiling.slices)
        kv_head, first_row = self.team()[0] + head, self.team()[1] + own_slice * tiling.warp_rows
        # One warp of one block counts a row's sink.
        has_sink = (layer == 0) & (piece.segment.first == 0)
        octets = [
            self.load_octet(inputs, numbers, piece, kv_head, first_row + OCTET * at, has_sink)
            for at in range(tiling.octets)
        ]
        value_scale = numbers.value_scale * _descale(inputs.mValueScales, piece.segment.request, kv_head)
        tile_at = ring_at + (head * tiling.layers + layer) * TILE * tiling.slot_bytes
        last = None if const_expr(self.causal) else piece.span.tokens - 1
        fault = piece.span.fault

        for stage in cutlass.range(piece.stages, unroll=1):
            offset = pipeline.wait_until_full(ring, ring_at, piece.turn + stage)
            key_words = fragments.load_tile(tiling, tile_at + offset, transposed=False)
            scores = softmax.score(tiling, self.kind, octets, key_words)
            value_words = fragments.load_tile(tiling, tile_at + offset + tiling.values_at, transposed=True)
            fault = cutlass.max(fault, pipeline.read_fault(ring, ring_at, piece.turn + stage))
            pipeline.release(ring, ring_at, piece.turn + stage)

            if const_expr(self.has_soft_cap):
                scores = [[softmax.cap(number, numbers.soft_cap) for number in four] for four in scores]
            token = (piece.segment.first + stage) * tiling.stage_tokens + layer * TILE + (cute.arch.lane_idx() >> 2)
            scores = [softmax.mask(octets[at], scores[at], token, last, numbers.window) for at in range(tiling.octets)]
            softmax.keep_in_range(octets, scores)
            softmax.add_tile(tiling, self.kind, octets, scores, value_words)

        ptx.meet(WARP * tiling.warps)  # The last segment's parts have been read.
        for at in range_constexpr(tiling.octets):
            rows = min(OCTET, tiling.warp_rows - OCTET * at)
            softmax.write_parts(tiling, octets[at], value_scale, self.part_at(warp, OCTET * at), rows)
        ptx.meet(WARP * tiling.warps)
        self.merge_warps(written, piece, fault)

    def load_octet(
        self, inputs: Inputs, numbers: Numbers, piece: Piece, kv_head: Int32, first_row: Int32, has_sink: Any
    ) -> Octet:
        """A row that the request lacks repeats another, and its result is dropped."""
        tiling, span, lane = self.tiling, piece.span, cute.arch.lane_idx()

        def locate(column: Int32) -> tuple[Int32, Int32]:
            token, in_group = ptx.divide(cutlass.min(first_row + column, tiling.rows - 1), tiling.group)
            return token, kv_head * tiling.group + in_group

        token, head = locate(lane >> 2)
        query_at = cutlass.min(span.query_at + token, inputs.mQuery.shape[0] - 1)
        factor = numbers.scale * (ptx.reciprocal(numbers.soft_cap) if self.has_soft_cap else LOG2_E)
        for mScales in (inputs.mQueryScales, inputs.mKeyScales):
            factor *= _descale(mScales, piece.segment.request, kv_head)
        columns = [2 * (lane & 3) + own for own in range(2)]
        sinks = [Float32(-math.inf)] * 2
        if inputs.mSinks is not None:
            found = [inputs.mSinks[locate(column)[1]].to(Float32) * LOG2_E for column in columns]
            sinks = [ptx.select(has_sink, sink, Float32(-math.inf)) for sink in found]
        query, unit = fragments.load_query(tiling, inputs.mQuery[query_at, head, None])
        factors = [factor if unit is None else factor * cute.arch.shuffle_sync(unit, 4 * column) for column in columns]
        own_tokens = [span.tokens - span.queries + locate(column)[0] for column in columns]
        return Octet(query, factors, own_tokens, sinks, *softmax.start(tiling.head_size))

    @cute.jit
    def merge_warps(self, written: Results, piece: Piece, fault: Int32) -> None:
        """Merge the parts of the layers."""
        tiling = self.tiling
        quads, layer_warps = tiling.head_size // QUAD, tiling.heads * tiling.slices
        thread, threads = cute.arch.thread_idx()[0], WARP * tiling.warps
        for first in cutlass.range(0, tiling.heads * tiling.block_rows * quads, threads, unroll=2):
            flat_row, quad = ptx.divide(first + thread, quads)
            head, in_block = ptx.divide(flat_row, tiling.block_rows)
            kv_head, row = self.team()[0] + head, self.team()[1] + in_block
            if (head < tiling.heads) & (row < tiling.rows):
                places = [self.part_at(layer * layer_warps, flat_row) for layer in range(tiling.layers)]
                part = merge.combine([merge.read_shared(place, quad, tiling.head_size) for place in places])
                place = Place(Int32(0), kv_head, row, quad)
                results.write(tiling.scratch, written, piece.segment, piece.queries, place, part, fault)


def _descale(mScales: cute.Tensor | None, request: Int32, kv_head: Int32) -> Any:
    return 1.0 if mScales is None else mScales[request, kv_head]
