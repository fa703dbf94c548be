"""How the routing kernel divides a batch among programs, and a row among threads."""

import math

import triton

from kernellib.ops._checks import check_grid
from kernellib.ops._launch.card import planned_card
from kernellib.ops._launch.early import launch_early
from kernellib.ops._launch.operation import VECTOR_BYTES, Plan
from kernellib.ops._launch.triton_launch import bind
from kernellib.ops.moe._arguments import Options, Tensors
from kernellib.ops.moe._kernel import moe_topk_kernel
from kernellib.ops.moe._logit_kernel import logit_topk_kernel

WARP = 32
# From this many tokens on, a warp for each row would queue several warps at each of an H200's 528 schedulers.
LARGE_BATCH = 2048
LARGE_BATCH_WARPS = 4
# A word of the selection has 5 bits for a place within a thread.
MAX_PER_THREAD = 32
# An operation takes about as long in the interpreter whatever its size, so large tiles are quicker there.
INTERPRETED_ROWS = 32


def share_row(tokens: int, places: int) -> tuple[int, int]:
    """The threads that share a row, and the warps of a program."""
    if tokens < LARGE_BATCH:
        # A small batch takes as long as one row does, and a row is quickest when a whole warp shares it.
        return min(WARP, places), 1
    # A large batch is limited by the number of instructions, which is lowest when few threads share a row.
    return max(1, places // MAX_PER_THREAD), LARGE_BATCH_WARPS


def plan(call: Tensors, options: Options, early_launch: bool = True) -> Plan:
    logits, device = call.logits, call.logits.device
    tokens, experts = logits.shape
    groups = options.groups if options.kept_groups < options.groups else 1
    places = triton.next_power_of_2(groups) * triton.next_power_of_2(experts // groups)
    threads, warps = share_row(tokens, places)
    rows = warps * WARP // threads if planned_card(device) else INTERPRETED_ROWS
    vector = 1
    if logits.stride(1) == 1 and logits.data_ptr() % VECTOR_BYTES == 0:
        vector = math.gcd(VECTOR_BYTES // logits.itemsize, places // threads, experts // groups, logits.stride(0))
    programs = triton.cdiv(tokens, rows)
    check_grid("gating_output", programs)
    kernel, scoring = logit_topk_kernel, {}
    if tokens < LARGE_BATCH or logits.itemsize > 2 or groups > 1 or call.bias is not None or not options.softmax:
        kernel, bias_stride = moe_topk_kernel, 1 if call.bias is None else call.bias.stride(0)
        scoring = {"bias_stride": bias_stride, "GROUPS": groups, "KEPT_GROUPS": options.kept_groups}
        scoring["SOFTMAX"] = options.softmax
    return bind(
        kernel,
        device,
        (programs,),
        n_tokens=tokens,
        vectors_per_row=logits.stride(0) // vector,
        expert_stride=logits.stride(1),
        padding_stride=1 if call.is_padding is None else call.is_padding.stride(0),
        scale=options.scale,
        EXPERTS=experts,
        TOPK=call.ids.shape[1],
        RENORMALIZE=options.renormalize,
        ROWS=rows,
        THREADS=threads,
        PER_THREAD=places // threads,
        VECTOR=vector,
        **scoring,
        **launch_early(device, early_launch),
        num_warps=warps,
        num_stages=1,
    )
