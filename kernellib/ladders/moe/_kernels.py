"""The teaching rungs of the routing ladder. They take contiguous logits of 256 experts, and a program has one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernellib.ops.moe._selection import FAR, best_anywhere, best_nearby

EXPERTS, TOPK = tl.constexpr(256), tl.constexpr(8)


@triton.jit
def softmax(logits: tl.tensor) -> tl.tensor:
    powers = tl.exp(logits - tl.max(logits))
    return powers * (1 / tl.sum(powers))


@triton.jit
def route_by_argmax(scores: tl.tensor, weights_ptr: tl.tensor, ids_ptr: tl.tensor) -> None:
    turns = tl.arange(0, TOPK)
    weights, ids = tl.zeros([TOPK], tl.float32), tl.zeros([TOPK], tl.int32)
    for turn in range(TOPK):
        best, expert = tl.max(scores, 0, return_indices=True)
        scores = tl.where(tl.arange(0, EXPERTS) == expert, -1.0, scores)
        weights, ids = tl.where(turns == turn, best, weights), tl.where(turns == turn, expert, ids)
    tl.store(weights_ptr + turns, weights / tl.sum(weights))
    tl.store(ids_ptr + turns, ids)


@triton.jit
def stepwise_kernel(
    logits_ptr: tl.tensor, scores_ptr: tl.tensor, weights_ptr: tl.tensor, ids_ptr: tl.tensor, STEP: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tile = row * EXPERTS + tl.arange(0, EXPERTS)
    if STEP == "score":
        tl.store(scores_ptr + tile, softmax(tl.load(logits_ptr + tile).to(tl.float32)))
    if STEP == "choose":
        route_by_argmax(tl.load(scores_ptr + tile), weights_ptr + row * TOPK, ids_ptr + row * TOPK)


@triton.jit
def fused_kernel(logits_ptr: tl.tensor, weights_ptr: tl.tensor, ids_ptr: tl.tensor) -> None:
    row = tl.program_id(0).to(tl.int64)
    tile = row * EXPERTS + tl.arange(0, EXPERTS)
    scores = softmax(tl.load(logits_ptr + tile).to(tl.float32))
    route_by_argmax(scores, weights_ptr + row * TOPK, ids_ptr + row * TOPK)


@triton.jit
def words_kernel(logits_ptr: tl.tensor, weights_ptr: tl.tensor, ids_ptr: tl.tensor) -> None:
    row = tl.program_id(0).to(tl.int64)
    tile = row * EXPERTS + tl.arange(0, EXPERTS)
    scores = softmax(tl.load(logits_ptr + tile).to(tl.float32))
    keys = scores.to(tl.int32, bitcast=True).reshape(1, 32, EXPERTS // 32)
    turns = tl.arange(0, 32)[None, :, None]
    ids, distance = best_nearby(keys, turns, TOPK)
    if tl.max(distance) >= FAR:
        ids = best_anywhere(keys, turns, TOPK)
    # A softmax over the chosen logits alone gives the renormalised weights.
    chosen = tl.load(logits_ptr + row * EXPERTS + ids, turns < TOPK, float("-inf"))
    tl.store(weights_ptr + row * TOPK + turns, softmax(chosen.to(tl.float32)), turns < TOPK)
    tl.store(ids_ptr + row * TOPK + turns, ids, turns < TOPK)


def outputs_for(logits: Tensor) -> list[Tensor]:
    return [logits.new_empty((len(logits), TOPK.value), dtype=dtype) for dtype in (torch.float32, torch.int32)]


def launch_stepwise(logits: Tensor) -> list[Tensor]:
    outputs = outputs_for(logits)
    scores = torch.empty_like(logits, dtype=torch.float32)
    for step in ("score", "choose"):
        stepwise_kernel[(len(logits),)](logits, scores, *outputs, step, num_warps=4)
    return outputs


def launch_fused(logits: Tensor) -> list[Tensor]:
    outputs = outputs_for(logits)
    fused_kernel[(len(logits),)](logits, *outputs, num_warps=4)
    return outputs


def launch_one_warp(logits: Tensor) -> list[Tensor]:
    outputs = outputs_for(logits)
    fused_kernel[(len(logits),)](logits, *outputs, num_warps=1)
    return outputs


def launch_words(logits: Tensor) -> list[Tensor]:
    outputs = outputs_for(logits)
    words_kernel[(len(logits),)](logits, *outputs, num_warps=1)
    return outputs
