"""Top-k routing for mixtures of experts in one launch, with xLLM's and vLLM's names and arguments."""

from kernellib.ops.moe._functions import fused_topk, fused_topk_bias, grouped_topk, moe_fused_topk

__all__ = ["fused_topk", "fused_topk_bias", "grouped_topk", "moe_fused_topk"]
