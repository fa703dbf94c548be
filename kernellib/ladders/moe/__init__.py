"""The routing ladder, at a batch large enough that the count of instructions sets the time."""

import torch
from torch import Tensor

from kernellib.ladders.ladder import Ladder, Rung, against_reference
from kernellib.ladders.moe import _kernels
from kernellib.ops import moe
from kernellib.ops.moe import _tiling

TOKENS, EXPERTS, TOPK = 65_536, _kernels.EXPERTS.value, _kernels.TOPK.value


def make(device: str, small: bool) -> Tensor:
    return torch.randn(4 if small else TOKENS, EXPERTS, dtype=torch.bfloat16, device=device)


def traffic(logits: Tensor) -> dict[str, int]:
    return {"the logits, read": logits.nbytes, "the fp32 weights and int32 ids, written": len(logits) * TOPK * (4 + 4)}


def shipped(logits: Tensor) -> tuple[Tensor, Tensor]:
    return moe.moe_fused_topk(logits, TOPK, renormalize=True)


LADDER = Ladder(
    family="moe",
    problem=f"The top {TOPK} of {EXPERTS} experts under softmax, for {TOKENS:,} tokens in bf16",
    make=make,
    traffic=traffic,
    error=against_reference(shipped),
    tolerance=1e-5,  # The exponentials differ in their last bits.
    rungs=(
        Rung(
            "softmax, then top-k",
            "One launch writes every score in fp32, and a second reads them back and takes the best one k times. "
            "A program has one row, and Triton's default of four warps.",
            _kernels.launch_stepwise,
            (_kernels.softmax, _kernels.route_by_argmax, _kernels.stepwise_kernel, _kernels.launch_stepwise),
        ),
        Rung(
            "keep the scores in registers",
            "One launch does both steps, so the scores never go to memory.",
            _kernels.launch_fused,
            (_kernels.softmax, _kernels.route_by_argmax, _kernels.fused_kernel, _kernels.launch_fused),
        ),
        Rung(
            "a warp for each row",
            "With one warp in place of four, a row's maximum is found with no shared memory and no barrier.",
            _kernels.launch_one_warp,
            (_kernels.softmax, _kernels.route_by_argmax, _kernels.fused_kernel, _kernels.launch_one_warp),
        ),
        Rung(
            "pack the value and its place",
            "One unsigned word holds both, so a plain minimum finds the winner and breaks ties. Each thread "
            "remembers only the last word that it gave up, so the words are never rewritten.",
            _kernels.launch_words,
            (_kernels.softmax, _kernels.route_by_argmax, _kernels.words_kernel, _kernels.launch_words),
        ),
        Rung(
            "32 experts for each thread",
            "Eight threads share a row, so a warp takes four rows, and each step between threads serves all four. "
            "This is the shipped code, which also launches early, and here chooses by the logits alone.",
            shipped,
            (_tiling.share_row,),
        ),
    ),
)
