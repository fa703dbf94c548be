"""vLLM's three routers. A row that pads a CUDA graph's batch gets the expert id -1, so that the experts skip it."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from kernellib.engines._comparing import Comparison, note_routes
from kernellib.engines._sites import Site
from kernellib.ops import moe

ROUTERS = "vllm.model_executor.layers.fused_moe.router"
BASE, GROUPED = f"{ROUTERS}.base_router", f"{ROUTERS}.grouped_topk_router"


@functools.cache
def _padding_mask() -> Callable[[int], Tensor | None]:
    from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

    return get_moe_padding_mask


def with_padding(route: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM's ungrouped routers find the padded rows in the forward context, and ours are given them."""

    def route_live_rows(hidden_states: Tensor, gating_output: Tensor, *arguments: Any, **keywords: Any) -> Any:
        is_padding = _padding_mask()(gating_output.shape[0])
        return route(hidden_states, gating_output, *arguments, **keywords, is_padding=is_padding)

    return route_live_rows


def verify(comparison: Comparison, hidden_states: Tensor, gating_output: Tensor, *arguments: Any, **call: Any) -> Any:
    ours, theirs = comparison.run_both((hidden_states, gating_output, *arguments), call)
    note_routes(comparison, gating_output, ours.result, theirs.result)
    return ours.result


SITES = (
    Site(
        "moe",
        (f"{ROUTERS}.fused_topk_router", GROUPED),
        "fused_topk",
        with_padding(moe.fused_topk),
        verify,
        "hidden_states gating_output topk renormalize indices_type scoring_func",
        needs={BASE: "get_moe_padding_mask"},
    ),
    Site(
        "moe",
        (f"{ROUTERS}.fused_topk_bias_router", GROUPED),
        "fused_topk_bias",
        with_padding(moe.fused_topk_bias),
        verify,
        """hidden_states gating_output scoring_func e_score_correction_bias topk renormalize indices_type input_tokens
        hash_indices_table routed_scaling_factor bias_vl image_sentinel_lo""",
        needs={BASE: "get_moe_padding_mask"},
    ),
    Site(
        "moe",
        (GROUPED,),
        "grouped_topk",
        moe.grouped_topk,
        verify,
        """hidden_states gating_output topk renormalize num_expert_group topk_group scoring_func routed_scaling_factor
        e_score_correction_bias is_padding""",
    ),
)
