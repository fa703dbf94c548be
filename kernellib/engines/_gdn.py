"""What the two engines' packed GDN decode has in common."""

from typing import Any

from kernellib.engines._comparing import Comparison, Region, slots_of

PACKED = "fused_recurrent_gated_delta_rule_packed_decode"
PACKED_PARAMETERS = "mixed_qkv a b A_log dt_bias scale initial_state out ssm_state_indices use_qk_l2norm_in_kernel"


def verify_packed(first_live_slot: int, comparison: Comparison, *arguments: Any, **keywords: Any) -> Any:
    call = dict(zip(PACKED_PARAMETERS.split(), arguments, strict=False)) | keywords
    slots = call["ssm_state_indices"]
    ours, theirs = comparison.run_both((), call, [Region(call["out"]), slots_of(call["initial_state"], slots)])
    comparison.note_values("output", ours.written[0], theirs.written[0], slots >= first_live_slot)
    comparison.note_values("state", ours.written[1], theirs.written[1])
    return ours.result
