"""Requests in a shuffled cache, and what torch's attention makes of them."""

import math
from dataclasses import dataclass

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from kernellib.ops.paged_decode import BatchDecodeWithPagedKVCacheWrapper
from tests.ops.backends import CPU, CUTE_GPU, TRITON_GPU

every_backend = pytest.mark.parametrize(("backend", "device"), [*CPU, TRITON_GPU, CUTE_GPU])
# For calls that the Hopper kernel does not take.
without_cute = pytest.mark.parametrize(("backend", "device"), [*CPU, TRITON_GPU])
every_kernel = pytest.mark.parametrize(("backend", "device"), [CPU[1], TRITON_GPU, CUTE_GPU])
# The relative L2 error of an output row. The softmax weights and the output are each rounded to the dtype.
TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 8e-3}


def int32(values, device="cpu"):
    return torch.as_tensor(values, dtype=torch.int32, device=device)


def new_wrapper(device="cpu", layout="NHD", graph_batch=None, graph_pages=4096):
    # A workspace of NaN shows any read of a slot that nothing wrote.
    workspace = torch.full((2**22 if device == "cuda" else 2**18,), math.nan, device=device)
    if graph_batch is None:
        return BatchDecodeWithPagedKVCacheWrapper(workspace, layout)
    buffers = [int32([-7] * size, device) for size in (graph_batch + 1, graph_pages, graph_batch)]
    return BatchDecodeWithPagedKVCacheWrapper(workspace, layout, True, False, *buffers)


@dataclass
class Requests:
    """Every place in the cache that holds no token holds NaN."""

    lengths: list
    kv_heads: int = 2
    group: int = 4
    head_size: int = 128
    page_size: int = 16
    dtype: torch.dtype = torch.float16
    device: str = "cpu"

    def __post_init__(self):
        torch.manual_seed(0)
        size, like = self.page_size, {"dtype": self.dtype, "device": self.device}
        counts = [-(-length // size) for length in self.lengths]
        self.indptr = int32([0, *counts]).cumsum(0).int()
        self.indices = torch.randperm(sum(counts) + 2)[2:].int()
        self.last_page_len = int32([length and (length - 1) % size + 1 for length in self.lengths])
        self.q = torch.randn(len(counts), self.kv_heads * self.group, self.head_size, **like)
        self.cache = torch.full((sum(counts) + 2, 2, size, self.kv_heads, self.head_size), math.nan, **like)
        self.tokens = [torch.randn(length, 2, self.kv_heads, self.head_size, **like) for length in self.lengths]
        for start, tokens in zip(self.indptr, self.tokens, strict=False):
            at = torch.arange(len(tokens))
            self.cache[self.indices[start + at // size].long(), :, at % size] = tokens

    def plan(self, wrapper=None, **changes):
        wrapper = wrapper or new_wrapper(self.device)
        table = {"indptr": self.indptr, "indices": self.indices, "last_page_len": self.last_page_len}
        heads = {"num_qo_heads": self.kv_heads * self.group, "num_kv_heads": self.kv_heads}
        sizes = {"head_dim": self.head_size, "page_size": self.page_size, "q_data_type": self.dtype}
        wrapper.plan(**table | heads | sizes | changes)
        return wrapper

    def expected(self, window_left=-1, logits_soft_cap=None, sm_scale=None):
        """The output and the log-sum-exp in base 2, in float64, from the tokens as they were before paging."""
        output = torch.zeros_like(self.q, dtype=torch.float64)
        lse = torch.full_like(output[..., 0], -math.inf)
        scale = self.head_size**-0.5 if sm_scale is None else sm_scale
        for request, tokens in enumerate(self.tokens):
            if len(tokens):
                kept = tokens if window_left < 0 else tokens[-window_left - 1 :]
                keys, values = kept.double().permute(1, 2, 0, 3)
                query = self.q[request].double().view(self.kv_heads, self.group, -1)
                scores = query @ keys.mT * scale
                capped = logits_soft_cap * (scores / logits_soft_cap).tanh() if logits_soft_cap else scores
                attended = scaled_dot_product_attention(query, keys, values, capped - scores, scale=scale)
                output[request], lse[request] = attended.flatten(0, 1), capped.logsumexp(-1).flatten() / math.log(2)
        return output, lse


def assert_rows_close(output, expected):
    errors = (output.double() - expected).norm(dim=-1)
    assert (errors <= TOLERANCES[output.dtype] * expected.norm(dim=-1)).all(), errors / expected.norm(dim=-1)


def assert_attends(results, expected):
    assert_rows_close(results[0], expected[0])
    assert results[1].dtype == torch.float32
    torch.testing.assert_close(results[1].double(), expected[1], atol=1e-3, rtol=1e-5)
