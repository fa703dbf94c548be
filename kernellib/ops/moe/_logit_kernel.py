"""Route a large batch by its logits alone, where they are 16-bit and a softmax has no bias and no groups.

Such a batch is limited by instructions. A softmax keeps the order of the logits, so no score is needed to choose. And a
16-bit logit leaves room in its word for the expert's number, so that a turn takes one minimum over the row.
"""

import triton
import triton.language as tl

from kernellib.ops._launch.early import wait_for_previous
from kernellib.ops.moe._kernel import LOG2_E, _by_thread, _flat, _is_live, _scores
from kernellib.ops.moe._selection import row_max

# As an fp32 number, an fp16 or bf16 logit has 13 low bits of zeros.
EXPERT_MASK = tl.constexpr(2**13 - 1)
MAGNITUDE_MASK = tl.constexpr(2**31 - 2**13)
# Further below the best logit than this, scores may round to the same number, and must then be ranked as ties.
NEAR = tl.constexpr(60.0)


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Go between a float's bits and a word that, as an unsigned number, is smaller for a larger float."""
    return bits ^ (~(bits >> 31) & MAGNITUDE_MASK)


@triton.jit
def _logit_of(word: tl.tensor) -> tl.tensor:
    return _flip(word.to(tl.int32, bitcast=True) & ~EXPERT_MASK).to(tl.float32, bitcast=True)


@triton.jit
def best_logits(logits: tl.tensor, experts: tl.tensor, turns: tl.tensor, TOPK: tl.constexpr) -> tl.tuple:
    """The word chosen in each turn, and the first and the last of them. A NaN comes first."""
    # Adding zero turns -0 into 0, with which it ties, and the minimum turns NaN into +inf.
    bits = tl.minimum(logits + 0.0, float("inf")).to(tl.int32, bitcast=True)
    words = (_flip(bits) | experts).to(tl.uint32, bitcast=True)
    first = tl.min(tl.min(words, 2, keep_dims=True), 1, keep_dims=True)
    chosen, last = tl.broadcast_to(first, turns.shape), first
    for turn in range(1, TOPK):
        # Subtracting the floor makes the words already taken wrap to large numbers.
        floor = tl.add(last, 1, sanitize_overflow=False)
        above = tl.min(tl.min(tl.sub(words, floor, sanitize_overflow=False), 2, keep_dims=True), 1, keep_dims=True)
        last = tl.add(above, floor, sanitize_overflow=False)
        chosen = tl.where(turns == turn, last, chosen)
    return chosen, first, last


@triton.jit
def _bounded(ids: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """The ids pass through floats, so that the auditor allows for every choice without following the words."""
    return tl.minimum(ids.to(tl.float32), EXPERTS - 1).to(tl.int32) & (triton.next_power_of_2(EXPERTS) - 1)


@triton.jit
def _total(logits: tl.tensor, peak: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tl.exp2((logits - peak) * LOG2_E), 2, keep_dims=True), 1, keep_dims=True)


@triton.jit(do_not_specialize=["n_tokens"])
def logit_topk_kernel(
    logits_ptr: tl.tensor,
    bias_ptr: None,
    padding_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    numbers_ptr: tl.tensor,
    n_tokens: tl.tensor,
    vectors_per_row: tl.tensor,
    expert_stride: tl.tensor,
    padding_stride: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    PER_THREAD: tl.constexpr,
    VECTOR: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    LOADS: tl.constexpr = PER_THREAD // VECTOR
    load = tl.arange(0, LOADS * ROWS * THREADS)[:, None]
    row, vector = first_row + load // THREADS % ROWS, load % THREADS * LOADS + load // (ROWS * THREADS)
    expert = vector.to(tl.int64) * VECTOR + tl.arange(0, VECTOR)[None, :]
    wait_for_previous(EARLY_LAUNCH)
    wanted = _is_live(row, n_tokens, padding_ptr, padding_stride) & (vector < EXPERTS // VECTOR)
    logits = tl.load(logits_ptr + row * vectors_per_row * VECTOR + expert * expert_stride, wanted, float("-inf"))
    logits = _by_thread(logits, ROWS, THREADS).to(tl.float32)

    thread, row = tl.arange(0, THREADS)[None, :, None], first_row + tl.arange(0, ROWS)[:, None, None]
    experts = thread * PER_THREAD + tl.arange(0, PER_THREAD)[None, None, :]
    TURNS_PER_THREAD: tl.constexpr = triton.next_power_of_2(triton.cdiv(TOPK, THREADS))
    turns = thread + THREADS * tl.arange(0, TURNS_PER_THREAD)[None, None, :] + tl.zeros([ROWS, 1, 1], tl.int32)
    words, first, last = best_logits(logits, experts, turns, TOPK)
    ids, peak = _bounded(words & EXPERT_MASK, EXPERTS), _logit_of(first)
    # Weights that are divided by their own sum do not need the row's.
    weights = _scores(_logit_of(words), peak, 1.0 if RENORMALIZE else 1 / _total(logits, peak), True)
    live = _is_live(row, n_tokens, padding_ptr, padding_stride)
    if tl.min(tl.where(~live | (peak - _logit_of(last) < NEAR), 1.0, 0.0)) == 0:
        # A row has a NaN or an infinity, or too few experts with a score. Rank the scores, as the other kernel does.
        peak = row_max(logits)
        scores = tl.where(experts < EXPERTS, _scores(logits, peak, 1 / _total(logits, peak), True), -1.0)
        for turn in range(TOPK):
            best = row_max(scores)
            best_expert = -row_max(tl.where(scores == best, -experts, -EXPERTS))
            scores = tl.where(experts == best_expert, -1.0, scores)
            ids, weights = tl.where(turns == turn, best_expert, ids), tl.where(turns == turn, best, weights)
        ids = _bounded(ids, EXPERTS)
    weights = tl.where(live & (turns < TOPK), weights, 0.0)
    if RENORMALIZE:
        total = tl.sum(tl.sum(weights, 2, keep_dims=True), 1, keep_dims=True)
        weights /= tl.where(total > 0, total, 1.0)
    output, wanted = (
        tl.max_contiguous(_flat(row * TOPK + turns, turns), 1),
        _flat((row < n_tokens) & (turns < TOPK), turns),
    )
    tl.store(weights_ptr + output, _flat(weights * scale, turns), wanted)
    tl.store(ids_ptr + output, _flat(tl.where(live, ids, -1), turns), wanted)
    if numbers_ptr is not None:
        tl.store(numbers_ptr + output, _flat(turns * n_tokens + row, turns), wanted)
