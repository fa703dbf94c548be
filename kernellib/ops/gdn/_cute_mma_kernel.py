"""Up to eight tokens at once on tensor cores, when the state after each token is not stored.

Token by token, each costs four multiply-adds an element, and with several the kernel is no longer bound by memory. But
a token only ever needs the sums S.k and S.q, and those follow from the first state and the products between the
vectors. So a block, which takes a whole head:

1. multiplies the state, and the tokens' k and q, by all those vectors (`_mma_state.py`);
2. runs the recurrence on those few numbers, a row to each thread, which gives the outputs and a weight w for each row
   and token (`_mma_tokens.py`);
3. adds the outer products of w and k to the decayed state.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, const_expr

from kernellib.ops._hopper import ptx
from kernellib.ops.gdn import _mma_state as state
from kernellib.ops.gdn import _mma_tokens as tokens
from kernellib.ops.gdn._cute_common import (
    HEAD_SIZE,
    WARP,
    Indices,
    Inputs,
    find_slots,
    skipped_output,
    wait_for_previous_kernel,
)
from kernellib.ops.gdn._mma_state import Place, Staging, store_updated
from kernellib.ops.gdn._mma_tokens import load_keys, store_outputs, tabulate


@dataclass(frozen=True)
class GdnDecodeMma:
    staging: Staging
    normalise: bool
    write_back: bool
    first_slot: int
    index_bits: int
    early_launch: bool
    rows: ClassVar[int] = HEAD_SIZE

    @cute.jit
    def __call__(
        self,
        mQ: cute.Tensor,
        mK: cute.Tensor,
        mV: cute.Tensor,
        mA: cute.Tensor,
        mB: cute.Tensor,
        mALog: cute.Tensor,
        mDtBias: cute.Tensor,
        mPool: cute.Tensor,
        mReadSlots: cute.Tensor | None,
        mWriteSlots: cute.Tensor | None,
        mTokenSlots: None,
        mSteps: None,
        mOutput: cute.Tensor,
        mStepRows: None,
        mStarts: None,
        mAccepted: None,
        scale: Float32,
        stream: Any,
    ) -> None:
        inputs = Inputs(mQ, mK, mV, mA, mB, mALog, mDtBias)
        self.kernel(inputs, mPool, Indices(mReadSlots, mWriteSlots), mOutput, scale).launch(
            grid=(mV.shape[0] * mV.shape[2], 1, 1),
            block=(HEAD_SIZE, 1, 1),
            smem=self.staging.shared_bytes,
            min_blocks_per_mp=self.staging.resident,
            stream=stream,
            use_pdl=self.early_launch,
        )

    @cute.kernel
    def kernel(
        self, inputs: Inputs, mPool: cute.Tensor, indices: Indices, mOutput: cute.Tensor, scale: Float32
    ) -> None:
        Index = Int64 if const_expr(self.index_bits == 64) else Int32
        place = state.find_place(mOutput.shape[2])
        if const_expr(self.early_launch):
            wait_for_previous_kernel()
        read_slot, write_slot, live = find_slots(mPool, indices, place.request, self.first_slot, Index)
        if live:
            source, target = [mPool[slot, place.head, None, None].iterator.toint() for slot in (read_slot, write_slot)]
            self.advance(place, inputs, source, target, write_slot >= self.first_slot, mOutput, scale)
        else:
            store_outputs(place, mOutput, [skipped_output(read_slot, self.first_slot)] * self.staging.tokens)

    @cute.jit
    def advance(
        self,
        place: Place,
        inputs: Inputs,
        source: Int64,
        target: Int64,
        is_stored: Boolean,
        mOutput: cute.Tensor,
        scale: Float32,
    ) -> None:
        staging = self.staging
        loaded = tokens.start_loads(staging, place, inputs)
        state.start_copies(staging, place, source)
        ptx.wait_for_copies()
        cute.arch.sync_threads()

        octets = tokens.load_octets(staging, place)
        if place.row < WARP:
            tabulate(staging, place, octets, octets, 0, 2 * staging.tokens, [1.0, 1.0])
        sums = state.state_times(staging, place, octets)
        cute.arch.sync_threads()

        steps = tokens.recur(staging, loaded, sums, mOutput.shape[1], self.normalise)
        store_outputs(place, mOutput, [scale * each for each in steps.outputs])
        if const_expr(self.write_back):
            decay, weights = tokens.fade(steps)
            if is_stored:
                store_updated(staging, place, target, decay, weights, [load_keys(staging, place)])
