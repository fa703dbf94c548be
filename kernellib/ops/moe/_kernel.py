"""Route some tokens in one program. A few threads share a row, and each keeps a run of its experts in registers.

A tile's sides are powers of two, so each group of experts, and the number of groups, is padded to one. A position in
the padded row is called a place.
"""

import triton
import triton.language as tl

from kernellib.ops._launch.early import wait_for_previous
from kernellib.ops.moe._selection import (
    EXCLUDED,
    FAR,
    NEARBY_PLACES,
    best_anywhere,
    best_nearby,
    keep_best_groups,
    ordered,
    row_max,
)

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _expert_at(place: tl.tensor, EXPERTS: tl.constexpr, GROUPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The expert at a place, and whether there is one."""
    SIZE: tl.constexpr = EXPERTS // GROUPS
    PADDED_SIZE: tl.constexpr = triton.next_power_of_2(SIZE)
    group, member = place // PADDED_SIZE, place % PADDED_SIZE
    return group * SIZE + member, (group < GROUPS) & (member < SIZE)


@triton.jit
def _by_thread(vectors: tl.tensor, ROWS: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    """Regroup the loaded vectors as [row, thread, place within the thread]. No value leaves its thread."""
    LOADS: tl.constexpr = vectors.shape[0] // (ROWS * THREADS)
    VECTOR: tl.constexpr = vectors.shape[1]
    by_thread = vectors.reshape(LOADS, ROWS, THREADS, VECTOR).permute(1, 2, 0, 3)
    return by_thread.reshape(ROWS, THREADS, LOADS * VECTOR)


@triton.jit
def _flat(tile: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Flatten a [row, thread, n] tile in the order of the threads, so that a load or store moves nothing among them."""
    return tl.broadcast_to(tile, like.shape).permute(2, 0, 1).reshape(like.numel)


@triton.jit
def _is_live(row: tl.tensor, n_tokens: tl.tensor, padding_ptr: tl.tensor, padding_stride: tl.tensor) -> tl.tensor:
    live = row < n_tokens
    if padding_ptr is not None:
        live &= tl.load(padding_ptr + row * padding_stride, live, 0) == 0
    return live


@triton.jit
def _scores(logits: tl.tensor, peak: tl.tensor, inverse_total: tl.tensor, SOFTMAX: tl.constexpr) -> tl.tensor:
    scores = tl.exp2((logits - peak) * LOG2_E) * inverse_total if SOFTMAX else 1 / (1 + tl.exp2(logits * -LOG2_E))
    return tl.minimum(tl.maximum(scores, 0.0), 1.0)  # NaN becomes 0.


@triton.jit(do_not_specialize=["n_tokens"])
def moe_topk_kernel(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    padding_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    numbers_ptr: tl.tensor,
    n_tokens: tl.tensor,
    vectors_per_row: tl.tensor,
    expert_stride: tl.tensor,
    bias_stride: tl.tensor,
    padding_stride: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    PER_THREAD: tl.constexpr,
    VECTOR: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    # With 256 experts, an int32 offset wraps from row 8,388,608.
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    LOADS: tl.constexpr = PER_THREAD // VECTOR
    load = tl.arange(0, LOADS * ROWS * THREADS)[:, None]
    row = first_row + load // THREADS % ROWS
    # Counting in whole vectors lets Triton prove that each one is aligned.
    vector_place = load % THREADS * LOADS + load // (ROWS * THREADS)
    vector, exists = _expert_at(vector_place, EXPERTS // VECTOR, GROUPS)
    expert = vector.to(tl.int64) * VECTOR + tl.arange(0, VECTOR)[None, :]
    wait_for_previous(EARLY_LAUNCH)
    live = _is_live(row, n_tokens, padding_ptr, padding_stride)
    row_ptr = logits_ptr + row * vectors_per_row * VECTOR
    logits = tl.load(row_ptr + expert * expert_stride, live & exists, float("-inf"))
    logits = _by_thread(logits, ROWS, THREADS).to(tl.float32)

    peak, inverse_total = 0.0, 1.0
    if SOFTMAX:
        peak = row_max(logits)
        inverse_total = 1 / tl.sum(tl.sum(tl.exp2((logits - peak) * LOG2_E), 2, keep_dims=True), 1, keep_dims=True)
    merits = _scores(logits, peak, inverse_total, SOFTMAX)
    if bias_ptr is None:
        keys = merits.to(tl.int32, bitcast=True)
    else:
        bias = tl.load(bias_ptr + expert * bias_stride, exists, float("-inf"))
        merits = tl.maximum(merits + _by_thread(bias, ROWS, THREADS).to(tl.float32), float("-inf"))
        keys = ordered(merits)
    thread = tl.arange(0, THREADS)[None, :, None]
    _, exists = _expert_at(thread * PER_THREAD + tl.arange(0, PER_THREAD)[None, None, :], EXPERTS, GROUPS)
    keys = tl.where(exists, keys, EXCLUDED)
    if GROUPS > 1:
        keys = keep_best_groups(keys, merits, GROUPS, KEPT_GROUPS, bias_ptr is not None)

    TURNS_PER_THREAD: tl.constexpr = triton.next_power_of_2(triton.cdiv(TOPK, THREADS))
    turns = thread + THREADS * tl.arange(0, TURNS_PER_THREAD)[None, None, :] + tl.zeros([ROWS, 1, 1], tl.int32)
    # The distance and the places pass through floats. The auditor assumes that a float can have any value, so it
    # proves the accesses below for every possible choice, without following the words that wrap on purpose.
    if THREADS * PER_THREAD > NEARBY_PLACES:
        places = best_anywhere(keys, turns, TOPK)
    else:
        places, distance = best_nearby(keys, turns, TOPK)
        if tl.max(distance.to(tl.float32)) >= FAR:
            places = best_anywhere(keys, turns, TOPK)
    places = tl.minimum(places.to(tl.float32), THREADS * PER_THREAD - 1).to(tl.int32)
    ids, exists = _expert_at(places & (THREADS * PER_THREAD - 1), EXPERTS, GROUPS)

    # Read the chosen logits again, from the L1 cache. Subtracting the bias from a merit would lose the low bits.
    row = first_row + tl.arange(0, ROWS)[:, None, None]
    live = _is_live(row, n_tokens, padding_ptr, padding_stride)
    chosen_ptr = logits_ptr + row * vectors_per_row * VECTOR + ids.to(tl.int64) * expert_stride
    chosen = tl.load(_flat(chosen_ptr, turns), _flat(live & exists & (turns < TOPK), turns), float("-inf"))
    chosen = chosen.reshape(TURNS_PER_THREAD, ROWS, THREADS).permute(1, 2, 0).to(tl.float32)
    weights = _scores(chosen, peak, inverse_total, SOFTMAX)
    if RENORMALIZE:
        total = tl.sum(tl.sum(weights, 2, keep_dims=True), 1, keep_dims=True)
        weights /= tl.where(total > 0, total, 1.0)
    output, wanted = _flat(row * TOPK + turns, turns), _flat((row < n_tokens) & (turns < TOPK), turns)
    # Keep the stores narrow. For wider ones, Triton 3.9 would pass everything through shared memory.
    output = tl.max_contiguous(output, 1)
    tl.store(weights_ptr + output, _flat(weights * scale, turns), wanted)
    tl.store(ids_ptr + output, _flat(tl.where(live, ids, -1), turns), wanted)
    if numbers_ptr is not None:
        tl.store(numbers_ptr + output, _flat(turns * n_tokens + row, turns), wanted)
