"""How the routing kernel divides a batch among programs, and a row among threads."""

import math

import triton

from kernellib.ops._checks import check_grid
from kernellib.ops._launch.early import launch_early
from kernellib.ops._launch.operation import VECTOR_BYTES, Plan
from kernellib.ops._launch.triton_launch import bind
from kernellib.ops.moe._arguments import Options, Tensors
from kernellib.ops.moe._kernel import moe_topk_kernel

WARP = 32
# From here on a warp for each row would leave several waiting at each of an H200's 528 schedulers.
LARGE_BATCH = 2048
LARGE_BATCH_WARPS = 4
# The most that the place bits of a word can tell apart.
MAX_PER_LANE = 32
# The interpreter pays for each operation, whatever its size.
INTERPRETED_ROWS = 32


def plan(call: Tensors, options: Options, early_launch: bool = True) -> Plan:
    """A small batch waits for one row's chain of steps, and a large one for the count of instructions."""
    logits, device = call.logits, call.logits.device
    tokens, experts = logits.shape
    groups = options.groups if options.kept_groups < options.groups else 1
    places = triton.next_power_of_2(groups) * triton.next_power_of_2(experts // groups)
    if tokens < LARGE_BATCH:
        lanes, warps = min(WARP, places), 1
    else:
        lanes, warps = max(1, places // MAX_PER_LANE), LARGE_BATCH_WARPS
    rows = INTERPRETED_ROWS if device.type == "cpu" else warps * WARP // lanes
    vector = 1
    if logits.stride(1) == 1 and logits.data_ptr() % VECTOR_BYTES == 0:
        vector = math.gcd(VECTOR_BYTES // logits.itemsize, places // lanes, experts // groups, logits.stride(0))
    programs = triton.cdiv(tokens, rows)
    check_grid("gating_output", programs)
    return bind(
        moe_topk_kernel,
        device,
        (programs,),
        n_tokens=tokens,
        vectors_per_row=logits.stride(0) // vector,
        expert_stride=logits.stride(1),
        bias_stride=1 if call.bias is None else call.bias.stride(0),
        padding_stride=1 if call.is_padding is None else call.is_padding.stride(0),
        scale=options.scale,
        EXPERTS=experts,
        TOPK=call.ids.shape[1],
        GROUPS=groups,
        KEPT_GROUPS=options.kept_groups,
        SOFTMAX=options.softmax,
        RENORMALIZE=options.renormalize,
        ROWS=rows,
        LANES=lanes,
        PER_LANE=places // lanes,
        VECTOR=vector,
        **launch_early(device, early_launch),
        num_warps=warps,
        num_stages=1,
    )
