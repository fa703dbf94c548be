"""Up to eight tokens at once on tensor cores, when the state after each token is not stored.

Token by token, each costs four multiply-adds an element, and with several the kernel is no longer bound by memory. But
a token only ever needs the sums S.k and S.q, and those follow from the first state and the products between the
vectors. So for each tile of 16 rows, a warp:

1. multiplies the tile by all the tokens' k and q (`_mma_state.py`);
2. runs the recurrence on those few numbers, which gives the outputs and a weight w for each row and token
   (`_mma_tokens.py`);
3. adds the outer products of w and k to the decayed tile.
"""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, const_expr, range_constexpr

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
from kernellib.ops.gdn._mma_state import Share, by_column, store_updated


@dataclass(frozen=True)
class GdnDecodeMma:
    share: Share
    normalise: bool
    write_back: bool
    first_slot: int
    index_bits: int
    early_launch: bool

    @property
    def rows(self) -> int:
        return self.share.rows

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
            grid=(mV.shape[0] * mV.shape[2] * (HEAD_SIZE // self.rows), 1, 1),
            block=(self.share.warps * WARP, 1, 1),
            smem=self.share.shared_bytes,
            min_blocks_per_mp=self.share.resident,
            stream=stream,
            use_pdl=self.early_launch,
        )

    @cute.kernel
    def kernel(
        self, inputs: Inputs, mPool: cute.Tensor, indices: Indices, mOutput: cute.Tensor, scale: Float32
    ) -> None:
        share, Index = self.share, Int64 if const_expr(self.index_bits == 64) else Int32
        _, n_tokens, heads, _ = mOutput.shape
        place = state.find_place(share, heads)
        if const_expr(self.early_launch):
            wait_for_previous_kernel()
        read_slot, write_slot, live = find_slots(mPool, indices, place.request, self.first_slot, Index)
        loaded = tokens.load_tokens(share, place, inputs)
        state.start_copies(share, place, mPool[read_slot, place.head, None, None], live)

        factors = tokens.prepare(place, loaded, n_tokens, scale, self.normalise)
        fades, decay = tokens.later_products(place, factors.alphas)
        filler = skipped_output(read_slot, self.first_slot)
        for tile in range_constexpr(share.tiles):
            with_k, with_q = state.times_vectors(share, place, tile, (loaded.keys, loaded.queries))
            weights, outputs = tokens.recur(place, factors, loaded.values[tile], with_k, with_q)
            tokens.store_outputs(place, tile, mOutput, outputs, live, filler)
            if const_expr(self.write_back):
                faded = [weights[at] * fades[at % 2] for at in range(4)]
                if live & (write_slot >= self.first_slot):
                    updates = [(faded, by_column(loaded.keys))]
                    store_updated(share, place, tile, mPool[write_slot, place.head, None, None], decay, updates)
