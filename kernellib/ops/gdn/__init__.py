"""Gated delta rule decode (Qwen3-Next, Qwen3.5), with FlashInfer's and vLLM's names and arguments."""

from kernellib.ops.gdn._deferred.arguments import UpdateRing
from kernellib.ops.gdn._deferred.functions import discard_updates, flush_updates, gated_delta_rule_decode_deferred
from kernellib.ops.gdn._engine_functions import (
    fused_recurrent_gated_delta_rule_packed_decode,
    fused_sigmoid_gating_delta_rule_update,
)
from kernellib.ops.gdn._functions import gated_delta_rule_decode_pretranspose, gated_delta_rule_mtp

__all__ = [
    "UpdateRing",
    "discard_updates",
    "flush_updates",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_sigmoid_gating_delta_rule_update",
    "gated_delta_rule_decode_deferred",
    "gated_delta_rule_decode_pretranspose",
    "gated_delta_rule_mtp",
]
