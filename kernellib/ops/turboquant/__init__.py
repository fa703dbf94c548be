"""A KV cache compressed with TurboQuant, byte-compatible with vLLM's, with its names and arguments."""

from kernellib.ops.turboquant._functions import triton_turboquant_decode_attention, triton_turboquant_store
from kernellib.ops.turboquant._preset import TurboQuant

__all__ = ["TurboQuant", "triton_turboquant_decode_attention", "triton_turboquant_store"]
