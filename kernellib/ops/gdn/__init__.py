"""Gated delta rule decode (Qwen3-Next, Qwen3.5), with FlashInfer's names and arguments."""

from kernellib.ops.gdn._functions import gated_delta_rule_decode_pretranspose, gated_delta_rule_mtp

__all__ = ["gated_delta_rule_decode_pretranspose", "gated_delta_rule_mtp"]
