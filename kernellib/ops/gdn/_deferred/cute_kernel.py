"""Deferred decode on tensor cores. A block takes a whole head, since it owns the head's ring.

The present state is `decay * stored + weights @ keys`, over the ring's entries, and it is never built. Its product with
a vector x is `decay * (stored.x) + weights @ (keys.x)`, and from those sums the tokens go on as in `GdnDecodeMma`.
"""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, const_expr, range_constexpr

from kernellib.ops._checks import check_grid
from kernellib.ops._hopper import ptx
from kernellib.ops._launch.cute_launch import architecture, compile_kernel, layout
from kernellib.ops._launch.operation import Plan
from kernellib.ops.gdn import _cute_plan
from kernellib.ops.gdn import _mma_state as state
from kernellib.ops.gdn import _mma_tokens as tokens
from kernellib.ops.gdn._cute_common import (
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
from kernellib.ops.gdn._deferred.cute_ring import Ring, store_tokens
from kernellib.ops.gdn._mma_state import Place, Result, Share


@dataclass(frozen=True)
class GdnDeferred:
    share: Share
    normalise: bool
    first_slot: int
    early_launch: bool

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
            block=(self.share.warps * WARP, 1, 1),
            smem=self.share.shared_bytes,
            min_blocks_per_mp=self.share.resident,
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
        share = self.share
        _, n_tokens, heads, _ = mOutput.shape
        place = state.find_place(share, heads)
        if const_expr(self.early_launch):
            wait_for_previous_kernel()
        slot, _, live = find_slots(mPool, Indices(mSlots), place.request, self.first_slot, Int64)
        accepted = ENTRIES if const_expr(mAccepted is None) else clamp(mAccepted[place.request], ENTRIES)  # type: ignore[index]
        loaded = tokens.load_tokens(share, place, inputs)
        gHead, gRing = mPool[slot, place.head, None, None], ring.head_of(mRing, slot, place.head)
        # The ring's loads wait for the counts, so those go ahead of the state.
        counts = ring.load_counts(gRing, live)
        state.start_copies(share, place, gHead, live)
        count = ring.count_entries(counts, accepted)
        old_keys, old_decays = ring.load_keys(share, place, gRing, count), ring.load_decays(place, gRing, count)
        old_updates = [ring.load_updates(share, place, tile, gRing, count) for tile in range(share.tiles)]

        factors = tokens.prepare(place, loaded, n_tokens, scale, self.normalise)
        overlaps = [state.times_keys(loaded.keys, loaded.queries, keys) for keys in old_keys]
        fades, decay = ring.fade(place, old_decays)
        old_weights = [[ring.faded_weights(share, each[g], fades[g]) for g in range(2)] for each in old_updates]
        is_full = count + n_tokens > ENTRIES
        first_entry, n_new = ptx.select(is_full, Int32(0), count), ptx.select(live, Int32(n_tokens), Int32(0))
        # After a flush the new entries replace old ones, which every lane must have read by then.
        cute.arch.sync_warp()
        for tile in range_constexpr(share.tiles):
            sums = state.times_vectors(share, place, tile, (loaded.keys, loaded.queries))
            with_k, with_q = add_ring(sums, decay, old_weights[tile], overlaps)
            weights, outputs = tokens.recur(place, factors, loaded.values[tile], with_k, with_q)
            tokens.store_outputs(place, tile, mOutput, outputs, live, skipped_output(slot, self.first_slot))
            ring.store_updates(share, place, tile, gRing, weights, first_entry, n_new)
        if is_full:
            flush(share, place, gHead, gRing, count, decay, old_weights)
        cute.arch.sync_threads()
        if live & (place.thread < WARP):
            store_tokens(share, place, gRing, loaded.keys, factors.alphas, first_entry, n_new)


def add_ring(sums: list[Result], decay: Float32, weights: list[Result], overlaps: list[Result]) -> list[Result]:
    """Turn the stored state's sums with each k and each q into the present state's."""
    sums = [[decay * each for each in result] for result in sums]
    for group_weights, products in zip(weights, overlaps, strict=True):
        sums = [state.add_weighted(sums[x], group_weights, products[2 * x : 2 * x + 2]) for x in range(2)]
    return sums


def flush(
    share: Share,
    place: Place,
    gHead: cute.Tensor,
    gRing: Ring,
    count: Int32,
    decay: Float32,
    weights: list[list[Result]],
) -> None:
    """Store the state as it was before this call. The keys are read again, so that other steps need not hold them."""
    columns = [state.by_column(keys) for keys in ring.load_keys(share, place, gRing, count)]
    for tile in range(share.tiles):
        state.store_updated(share, place, tile, gHead, decay, list(zip(weights[tile], columns, strict=True)))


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
    batch, _, heads, _ = call.v.shape
    check_grid("v", batch * heads)
    share, is_hopper = _cute_plan.choose_share(batch * heads, call.pool), architecture(call.q.device) >= 90
    compiled = compile_for(call, GdnDeferred(share, options.normalise, options.first_slot, is_hopper))
    return lambda *tensors: compiled(*tensors, options.scale)
