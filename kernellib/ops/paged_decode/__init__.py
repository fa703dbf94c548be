"""Attention of a request's last tokens over a paged KV cache, with FlashAttention 3's and FlashInfer's names."""

from kernellib.ops.paged_decode._block_table.functions import flash_attn_varlen_func, flash_attn_with_kvcache
from kernellib.ops.paged_decode._wrapper import (
    BatchDecodeWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
)

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]
