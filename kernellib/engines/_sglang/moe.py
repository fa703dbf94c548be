"""SGLang's routers. Their caller, `select_experts`, gives padded rows the expert id -1 afterwards."""

from typing import Any

from torch import Tensor

from kernellib.engines._comparing import Comparison, note_routes
from kernellib.engines._sites import Site
from kernellib.ops import moe

TOPK, HANDOFF = "sglang.srt.layers.moe.topk", "sglang.srt.layers.moe.route_quant_handoff"
Routes = tuple[Tensor, Tensor]


def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    correction_bias: Tensor | None = None,
    scoring_func: str = "softmax",
    routed_scaling_factor: float | None = None,
    apply_routed_scaling_factor_on_output: bool | None = False,
    num_fused_shared_experts: int = 0,
    packed_out: Tensor | None = None,
    num_token_non_padded: Tensor | None = None,
) -> Routes:
    if packed_out is not None:
        raise ValueError("packed_out is not supported")
    scale = _scale(num_fused_shared_experts, routed_scaling_factor, apply_routed_scaling_factor_on_output)
    if scoring_func == "softmax":
        # Under softmax, SGLang's kernel takes neither.
        correction_bias, scale = None, 1.0
    return moe.fused_topk_bias(
        hidden_states, gating_output, scoring_func, correction_bias, topk, renormalize, routed_scaling_factor=scale
    )


def grouped_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int | None = None,
    topk_group: int | None = None,
    num_fused_shared_experts: int = 0,
    routed_scaling_factor: float | None = None,
    apply_routed_scaling_factor_on_output: bool | None = False,
    scoring_func: str = "softmax",
) -> Routes:
    scale = _scale(num_fused_shared_experts, routed_scaling_factor, apply_routed_scaling_factor_on_output)
    groups = (num_expert_group or 1, topk_group or 1)
    return moe.grouped_topk(hidden_states, gating_output, topk, renormalize, *groups, scoring_func, scale)


def biased_grouped_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    correction_bias: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int | None = None,
    topk_group: int | None = None,
    num_fused_shared_experts: int = 0,
    routed_scaling_factor: float | None = None,
    apply_routed_scaling_factor_on_output: bool | None = False,
    dp_pad_rows: Any = None,
) -> Routes:
    """`dp_pad_rows` stays unmarked, so that the caller masks those rows."""
    from sglang.srt.layers.moe import route_quant_handoff

    if route_quant_handoff._handoff.request_x is not None:
        raise ValueError("this model fuses routing with quantising its activations")
    scale = _scale(num_fused_shared_experts, routed_scaling_factor, apply_routed_scaling_factor_on_output)
    groups = (num_expert_group or 1, topk_group or 1)
    return moe.grouped_topk(hidden_states, gating_output, topk, renormalize, *groups, "sigmoid", scale, correction_bias)


def _scale(shared_experts: int, factor: float | None, is_applied: bool | None) -> float:
    if shared_experts:
        raise ValueError("fused shared experts are not supported; --disable-shared-experts-fusion switches to ours")
    return factor if is_applied and factor is not None else 1.0


def verify(
    comparison: Comparison, hidden_states: Tensor, gating_output: Tensor, *arguments: Any, **call: Any
) -> Routes:
    # SGLang's kernel would mark these rows as masked, although our result is the one that is returned.
    call.pop("dp_pad_rows", None)
    ours, theirs = comparison.run_both((hidden_states, gating_output, *arguments), call)
    note_routes(comparison, gating_output, ours.result, theirs.result)
    return ours.result


SITES = (
    Site(
        "moe",
        (TOPK,),
        "fused_topk",
        fused_topk,
        verify,
        """hidden_states gating_output topk renormalize correction_bias scoring_func routed_scaling_factor
        apply_routed_scaling_factor_on_output num_fused_shared_experts packed_out num_token_non_padded""",
    ),
    Site(
        "moe",
        (TOPK,),
        "grouped_topk",
        grouped_topk,
        verify,
        """hidden_states gating_output topk renormalize num_expert_group topk_group num_fused_shared_experts
        routed_scaling_factor apply_routed_scaling_factor_on_output scoring_func""",
        f"{TOPK}:grouped_topk_gpu",
    ),
    Site(
        "moe",
        (TOPK,),
        "biased_grouped_topk",
        biased_grouped_topk,
        verify,
        """hidden_states gating_output correction_bias topk renormalize num_expert_group topk_group
        num_fused_shared_experts routed_scaling_factor apply_routed_scaling_factor_on_output dp_pad_rows""",
        f"{TOPK}:biased_grouped_topk_gpu",
        needs={HANDOFF: "_handoff request_x"},
    ),
    Site(
        "moe",
        (TOPK,),
        "biased_topk_jit_kernel_impl",
        lacking="SGLang's router for sigmoid and sqrtsoftplus without groups also packs and masks its ids",
    ),
)
