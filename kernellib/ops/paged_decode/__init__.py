"""Attention of one token a request over a paged KV cache, with FlashInfer's names and arguments."""

from kernellib.ops.paged_decode._wrapper import (
    BatchDecodeWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
)

__all__ = ["BatchDecodeWithPagedKVCacheWrapper", "CUDAGraphBatchDecodeWithPagedKVCacheWrapper"]
