"""GDN decode's ladder, at a batch small enough that latency matters as well as bandwidth."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kernellib.ladders.gdn import _kernels
from kernellib.ladders.gdn._kernels import Call
from kernellib.ladders.ladder import Ladder, Rung, against_reference
from kernellib.ops import gdn
from kernellib.ops._launch.cute_launch import architecture
from kernellib.ops.gdn import _cute_common, _cute_plan
from kernellib.ops.gdn._arguments import Options, Tensors
from kernellib.ops.gdn._cute_common import HEAD_SIZE
from kernellib.ops.gdn._cute_kernel import GdnDecode

BATCH, HEADS = 8, 32


def make(device: str, small: bool, batch: int = BATCH) -> Call:
    batch, heads = (min(batch, 2), 2) if small else (batch, HEADS)
    per_token = partial(torch.randn, batch, 1, dtype=torch.bfloat16, device=device)
    return Call(
        q=per_token(heads // 2, HEAD_SIZE),
        k=per_token(heads // 2, HEAD_SIZE),
        v=per_token(heads, HEAD_SIZE),
        a=per_token(heads),
        b=per_token(heads),
        A_log=torch.rand(heads, device=device).log(),
        dt_bias=torch.randn(heads, device=device),
        pool=torch.randn(batch, heads, HEAD_SIZE, HEAD_SIZE, device=device),
        slots=torch.randperm(batch, dtype=torch.int32, device=device),
        output=per_token(heads, HEAD_SIZE),
    )


def traffic(call: Call) -> dict[str, int]:
    return {
        "each request's state, read": call.pool.nbytes,
        "each request's state, written": call.pool.nbytes,
        "q, k, v, the gates' inputs and the output": sum(each.nbytes for each in (*call[:5], call.output)),
    }


def cute_without_early_launch(call: Call) -> list[Tensor]:
    tensors = Tensors(*call[:-1], None, None, None, call.output)
    options = Options(HEAD_SIZE**-0.5, normalise=True, write_back=True)
    kernel = _cute_plan.choose_kernel(tensors, options, architecture(call.q.device))
    _cute_plan.compile_for(tensors, replace(kernel, early_launch=False))(*tensors, options.scale)
    return [call.output, call.pool]


def shipped(call: Call) -> list[Tensor]:
    gdn.gated_delta_rule_decode_pretranspose(
        call.q,
        call.k,
        call.v,
        None,
        call.A_log,
        call.a,
        call.dt_bias,
        call.b,
        output=call.output,
        initial_state=call.pool,
        initial_state_indices=call.slots,
    )
    return [call.output, call.pool]


LADDER = Ladder(
    family="gdn",
    problem=f"One token for each of {BATCH} requests, with {HEADS} heads and an fp32 state",
    make=make,
    traffic=traffic,
    error=against_reference(shipped),
    tolerance=1e-2,  # Outputs are rounded to bf16.
    rungs=(
        Rung(
            "a launch for each step",
            "A program takes a whole head, and each line of the maths is a launch, as it would be in torch. "
            "The state is read three times and written twice.",
            _kernels.launch_stepwise,
            (_kernels.prepare, _kernels.stepwise_kernel, _kernels.launch_stepwise),
        ),
        Rung(
            "keep the state in registers",
            "One launch does all three steps, so the state is read once and written once.",
            _kernels.launch_fused,
            (_kernels.prepare, _kernels.fused_kernel, _kernels.launch_fused),
        ),
        Rung(
            "small tiles",
            "No row of a state depends on another, so one warp can take 8. With 16 times as many programs, some "
            "read while others compute or write. This is the tiling of the library's Triton kernel.",
            _kernels.launch_small_tiles,
            (_kernels.prepare, _kernels.fused_kernel, _kernels.launch_small_tiles),
        ),
        Rung(
            "shorten the chain of waits",
            "In CuTe DSL, the token is prepared while the state's reads are in flight, and both sums are taken over "
            "the old state, so that neither waits for the other.",
            cute_without_early_launch,
            (GdnDecode.advance,),
            needs_gpu=True,
        ),
        Rung(
            "launch early",
            "The card places this kernel's blocks while the previous kernel finishes, and each block waits just before "
            "its first access. This is the shipped kernel.",
            shipped,
            (_cute_common.wait_for_previous_kernel,),
            needs_gpu=True,
        ),
    ),
)
