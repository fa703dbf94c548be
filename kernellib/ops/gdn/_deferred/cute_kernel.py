"""Deferred decode on tensor cores. A block takes a whole head, since it owns the head's ring.

The present state is `decay * stored + weights @ keys`, over the ring's entries, and it is never built. Its product with
a vector x is `decay * (stored.x) + weights @ (keys.x)`, and from those sums the tokens go on as in `GdnDecodeMma`.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Int64, const_expr

from kernellib.ops._checks import check_grid
from kernellib.ops._hopper import ptx
from kernellib.ops._launch.cute_launch import architecture, compile_kernel, layout
from kernellib.ops._launch.operation import Plan
from kernellib.ops.gdn import _cute_plan
from kernellib.ops.gdn import _mma_state as state
from kernellib.ops.gdn import _mma_tokens as tokens
from kernellib.ops.gdn._cute_common import (
    HEAD_SIZE,
    WARP,
    Indices,
    Inputs,
    clamp,
    find_slots,
    skipped_output,
    wait_for_previous_kernel,
)
from kernellib.ops.gdn._deferred import cute_ring as ring
from kernellib.ops.gdn._deferred.arguments import ENTRIES, Options, Tensors
from kernellib.ops.gdn._deferred.cute_ring import Ring, head_of, load_keys
from kernellib.ops.gdn._mma_state import GROUPS, Place, Staging, store_updated
from kernellib.ops.gdn._mma_tokens import store_outputs, tabulate

# An SM's share of an H200's memory rate is 18. A turn is a little shorter than its load, so that none leaves a gap.
BYTES_PER_CYCLE = 20


@dataclass(frozen=True)
class GdnDeferred:
    staging: Staging
    normalise: bool
    first_slot: int
    early_launch: bool
    # The card's SMs, if the first wave is staggered.
    processors: int | None

    @cute.jit
    def __call__(
        self,
        mSlots: cute.Tensor,
        mAccepted: cute.Tensor | None,
        mPool: cute.Tensor,
        mKeys: cute.Tensor,
        mUpdates: cute.Tensor,
        mDecays: cute.Tensor,
        mCounts: cute.Tensor,
        mQ: cute.Tensor,
        mK: cute.Tensor,
        mV: cute.Tensor,
        mA: cute.Tensor,
        mB: cute.Tensor,
        mALog: cute.Tensor,
        mDtBias: cute.Tensor,
        mOutput: cute.Tensor,
        scale: Float32,
        stream: Any,
    ) -> None:
        inputs, mRing = Inputs(mQ, mK, mV, mA, mB, mALog, mDtBias), Ring(mKeys, mUpdates, mDecays, mCounts)
        self.kernel(inputs, mPool, mRing, mSlots, mAccepted, mOutput, scale).launch(
            grid=(mV.shape[0] * mV.shape[2], 1, 1),
            block=(HEAD_SIZE, 1, 1),
            smem=self.staging.shared_bytes,
            min_blocks_per_mp=self.staging.resident,
            stream=stream,
            use_pdl=self.early_launch,
        )

    @cute.kernel
    def kernel(
        self,
        inputs: Inputs,
        mPool: cute.Tensor,
        mRing: Ring,
        mSlots: cute.Tensor,
        mAccepted: cute.Tensor | None,
        mOutput: cute.Tensor,
        scale: Float32,
    ) -> None:
        place = state.find_place(mOutput.shape[2])
        if const_expr(self.early_launch):
            wait_for_previous_kernel()
        slot, _, live = find_slots(mPool, Indices(mSlots), place.request, self.first_slot, Int64)
        accepted = count_accepted(mAccepted, place.request)
        if const_expr(self.processors is not None):
            self.wait_for_turn(self.processors)
        if live:
            head_at = mPool[slot, place.head, None, None].iterator.toint()
            self.advance(place, inputs, head_at, head_of(mRing, slot, place.head), accepted, mOutput, scale)
        else:
            store_outputs(place, mOutput, [skipped_output(slot, self.first_slot)] * self.staging.tokens)

    @cute.jit
    def wait_for_turn(self, processors: cutlass.Constexpr) -> None:
        """The blocks that start together on an SM take turns at loading.

        Otherwise their states all arrive at once, and the memory is idle while they all compute. The later blocks
        inherit the spacing. With 1,024 bf16 heads, a step takes 13.0 us against 14.2 (H200).
        """
        staging, turn = self.staging, ptx.divide(cute.arch.block_idx()[0], processors)[0]
        if (turn < staging.resident) & (cute.arch.grid_dim()[0] > processors * staging.resident):
            ptx.pause(turn * (HEAD_SIZE * staging.row_bytes // BYTES_PER_CYCLE))

    @cute.jit
    def advance(
        self,
        place: Place,
        inputs: Inputs,
        head_at: Int64,
        gRing: Ring,
        accepted: Int32,
        mOutput: cute.Tensor,
        scale: Float32,
    ) -> None:
        staging, n_tokens, shuffle = self.staging, mOutput.shape[1], cute.arch.shuffle_sync
        # The ring's loads wait for the counts, so those go ahead of the state.
        counts = [gRing.counts[0], gRing.counts[1]]
        loaded = tokens.start_loads(staging, place, inputs)
        state.start_copies(staging, place, head_at)
        count = ring.count_entries(counts, accepted)
        own_decay, stored_updates = ring.start_loads(staging, place, gRing, count)
        own_fade, decay = ring.later_decays(place, own_decay)
        fades = [shuffle(own_fade, first + place.group) for first in (0, GROUPS)]
        ptx.wait_for_copies()
        cute.arch.sync_threads()

        octets = tokens.load_octets(staging, place)
        if place.row < WARP:
            tabulate(staging, place, octets, octets, 0, 2 * staging.tokens, [1.0, 1.0])
        elif place.row < 2 * WARP:
            tabulate(staging, place, octets, load_keys(staging, place), 2 * staging.tokens, ENTRIES, fades)
        sums = [decay * each for each in state.state_times(staging, place, octets)]
        cute.arch.sync_threads()

        updates = ring.widen(staging, stored_updates)
        steps = tokens.recur(staging, loaded, ring.add_entries(staging, sums, updates), n_tokens, self.normalise)
        store_outputs(place, mOutput, [scale * each for each in steps.outputs])
        is_full = count + n_tokens > ENTRIES
        ring.append(staging, place, gRing, steps, ptx.select(is_full, Int32(0), count), Int32(n_tokens))
        if is_full:
            # This is the state as it was before the call, whose tokens may yet be rejected.
            weights = [update * shuffle(own_fade, entry) for entry, update in enumerate(updates)]
            store_updated(staging, place, head_at, decay, weights, load_keys(staging, place))


def count_accepted(mAccepted: cute.Tensor | None, request: Int32) -> Int32:
    return Int32(ENTRIES) if mAccepted is None else clamp(mAccepted[request], ENTRIES)


def compile_for(call: Tensors, kernel: GdnDeferred) -> Plan:
    free = 1 if call.q.shape[1] == 1 else 2
    layouts = (
        *(layout(tensor, 1) for tensor in call[:7]),
        *(layout(tensor, free) for tensor in (call.q, call.k, call.v, call.a, call.b)),
        *(layout(tensor, 0) for tensor in (call.A_log, call.dt_bias)),
        layout(call.output, free),
    )
    return compile_kernel(kernel, layouts, (Float32,))


def plan(call: Tensors, options: Options) -> Plan:
    batch, n_tokens, heads, _ = call.v.shape
    check_grid("v", batch * heads)
    arch = architecture(call.q.device)
    staging = Staging(arch, call.pool.itemsize, _cute_plan.room_for(n_tokens), ENTRIES)
    # The length of a turn has been measured on Hopper alone.
    processors = torch.cuda.get_device_properties(call.q.device).multi_processor_count if arch == 90 else None
    compiled = compile_for(call, GdnDeferred(staging, options.normalise, options.first_slot, arch >= 90, processors))
    return lambda *tensors: compiled(*tensors, options.scale)
