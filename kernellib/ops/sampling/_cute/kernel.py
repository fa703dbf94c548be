"""Sampling on Hopper: a cluster of blocks reads one row, once, and does all the rest in shared memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, const_expr

from kernellib.ops._hopper import ptx
from kernellib.ops.sampling._cute import exchange
from kernellib.ops.sampling._cute.draw import Filters, draw
from kernellib.ops.sampling._cute.exchange import Seat
from kernellib.ops.sampling._cute.numbers import Stream
from kernellib.ops.sampling._cute.row import Row, load_row, overview, tame
from kernellib.ops.sampling._cute.tiling import THREADS, Tiling
from kernellib.ops.sampling._cute.top_k import group_size_for

LOG2_E = 1.4426950408889634
# Temperatures are clamped to this range, so that `(logit - top) * scale` is never zero times infinity.
COLDEST, HOTTEST = 1e-30, 1e30
BLOCKS_PER_SM = 3


class Parameters(NamedTuple):
    """Either the six tensors, each of which may be None, or the six numbers that stand in for those."""

    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    seed: Any
    offset: Any


@dataclass(frozen=True)
class ClusterDraw:
    tiling: Tiling
    order: str
    batch_invariant: bool
    is_aligned: bool  # Whether a quad can be read with one load.

    @cute.jit
    def __call__(
        self,
        mValues: cute.Tensor,
        mTemperature: cute.Tensor | None,
        mTopK: cute.Tensor | None,
        mTopP: cute.Tensor | None,
        mMinP: cute.Tensor | None,
        mIndices: cute.Tensor | None,
        mSeed: cute.Tensor | None,
        mOffset: cute.Tensor | None,
        mTokens: cute.Tensor,
        mValid: cute.Tensor | None,
        temperature: Float32,
        top_k: Int64,
        top_p: Float32,
        min_p: Float32,
        seed: Int64,
        offset: Int64,
        stream: Any,
    ) -> None:
        tensors = Parameters(mTemperature, mTopK, mTopP, mMinP, mSeed, mOffset)
        numbers = Parameters(temperature, top_k, top_p, min_p, seed, offset)
        self.kernel(mValues, mIndices, tensors, numbers, mTokens, mValid).launch(
            grid=(mTokens.shape[0] * self.tiling.blocks, 1, 1),
            block=(THREADS, 1, 1),
            cluster=(self.tiling.blocks, 1, 1),
            smem=self.tiling.shared_bytes,
            min_blocks_per_mp=BLOCKS_PER_SM,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(
        self,
        mValues: cute.Tensor,
        mIndices: cute.Tensor | None,
        tensors: Parameters,
        numbers: Parameters,
        mTokens: cute.Tensor,
        mValid: cute.Tensor | None,
    ) -> None:
        output, block = cute.arch.cluster_idx()[0], cute.arch.block_idx_in_cluster()
        seat = exchange.set_up(self.tiling, block)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        # At 151,936 tokens a row, the row's offset would wrap in int32 from row 14,135.
        index = Int64(output if const_expr(mIndices is None) else mIndices[output])  # type: ignore[index]
        token = Int32(-1)
        if (index >= 0) & (index < mValues.shape[0]):
            given = read_parameters(tensors, numbers, index, output)
            token = self.draw_from(seat, mValues[index, None], given, output)
        else:
            cute.arch.cluster_wait()
        if (block == 0) & (seat.thread == 0):
            mTokens[output] = cutlass.max(token, 0).to(mTokens.element_type)
            if const_expr(mValid is not None):
                mValid[output] = Int32(token >= 0).to(cutlass.Uint8)  # type: ignore[index]

    @cute.jit
    def draw_from(self, seat: Seat, gRow: cute.Tensor, given: Parameters, output: Int32) -> Int32:
        """Returns -1 if the row has nothing to draw."""
        tiling, vocabulary = self.tiling, gRow.shape[0]
        maxima = load_row(tiling, seat, gRow, self.is_aligned)
        cute.arch.cluster_wait()
        is_greedy = ~(given.temperature > 0)
        has_top_k = (given.top_k > 0) & (given.top_k < vocabulary) & tiling.has_top_k
        k = Int32(ptx.select(has_top_k, given.top_k, Int64(0)))
        groups = group_size_for(k, vocabulary) if const_expr(tiling.has_top_k) else Int32(-1)
        top, guess, token = overview(tiling, seat, maxima, groups, is_greedy)
        if top == tiling.nothing:
            token = Int32(-1)
        elif not is_greedy:
            maxima, top = tame(tiling, seat, maxima, top)
            scale = LOG2_E / ptx.smallest(ptx.largest(given.temperature, COLDEST), HOTTEST)
            stream = Stream(given.seed, given.offset, Int32(0) if const_expr(self.batch_invariant) else output)
            filters = Filters(k, ptx.smallest(given.top_p, 1.0), given.min_p)
            token = draw(tiling, self.order, Row(seat, maxima, top, scale, stream), filters, guess)
        return token


def read_parameters(tensors: Parameters, numbers: Parameters, index: Int64, output: Int32) -> Parameters:
    """The filters belong to the row, and the seed and the offset to the output, unless there is one for all."""
    given = []
    for name, mTensor, number in zip(Parameters._fields, tensors, numbers, strict=True):
        if mTensor is not None:
            place = Int64(cutlass.min(output, mTensor.shape[0] - 1)) if name in ("seed", "offset") else index
            number = mTensor[place].to(type(number))
        given.append(number)
    return Parameters(*given)
