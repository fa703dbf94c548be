"""Requests behind a block table, and what torch's attention makes of them in float64."""

import itertools
import math
from dataclasses import dataclass

import pytest
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

import kernellib
from kernellib.ops.paged_decode import flash_attn_varlen_func
from tests.ops.paged_decode.calls import assert_rows_close, int32

FP8 = torch.float8_e4m3fn


@dataclass
class Batch:
    """Every place in the cache that holds no token holds NaN, and every unused entry of the table a bad page."""

    lengths: list
    queries: list | None = None
    kv_heads: int = 2
    group: int = 4
    head_size: int = 128
    page_size: int = 16
    dtype: torch.dtype = torch.float16
    cache_dtype: torch.dtype | None = None
    device: str = "cpu"

    def __post_init__(self):
        torch.manual_seed(0)
        self.queries, cache_dtype = self.queries or [1] * len(self.lengths), self.cache_dtype or self.dtype
        self.offsets = [0, *itertools.accumulate(self.queries)]
        size, slot = self.page_size, (self.kv_heads, 2 * self.head_size)
        counts = [-(-length // size) for length in self.lengths]
        self.q = torch.randn(self.offsets[-1], self.kv_heads * self.group, self.head_size).to(self.device, self.dtype)
        self.table = torch.full((len(counts), max(counts, default=0) + 1), 2**30, dtype=torch.int32)
        self.table[torch.arange(self.table.shape[1]) < int32(counts)[:, None]] = torch.randperm(sum(counts)).int() + 1
        self.table = self.table.to(self.device)
        self.tokens = [torch.randn(n, *slot, device=self.device).to(cache_dtype).float() for n in self.lengths]
        cache = torch.full((sum(counts) + 1, size, *slot), math.nan, device=self.device)
        for pages, tokens in zip(self.table, self.tokens, strict=True):
            at = torch.arange(len(tokens), device=self.device)
            cache[pages[at // size].long(), at % size] = tokens
        # As in vLLM, K and V are the halves of the last axis.
        self.keys, self.values = cache.to(cache_dtype).split(self.head_size, -1)

    def arguments(self):
        vectors = {"cu_seqlens_q": int32(self.offsets, self.device), "seqused_k": int32(self.lengths, self.device)}
        tensors = {"q": self.q, "k": self.keys, "v": self.values, "block_table": self.table}
        return tensors | vectors | {"max_seqlen_q": max(self.queries, default=1), "causal": True}

    def attend(self, backend, **changes):
        with kernellib.backend(backend):
            return flash_attn_varlen_func(**self.arguments() | changes, return_softmax_lse=True)

    def scales(self):
        sizes = (len(self.lengths), self.kv_heads)
        return {f"{name}_descale": torch.rand(sizes, device=self.device) + 0.5 for name in "qkv"}

    def sinks(self):
        return {"s_aux": 3 * torch.randn(self.q.shape[1], device=self.device).bfloat16()}

    def expected(self, causal=True, window_size=(-1, -1), softcap=0, softmax_scale=None, s_aux=None, **descales):
        """The output and the log-sum-exp. A sink is one more token, of zeros, whose score comes through the mask."""
        like = {"dtype": torch.float64, "device": self.device}
        output, lse = torch.zeros(self.q.shape, **like), torch.zeros(self.q.shape[1::-1], **like)
        sinks = torch.full(self.q.shape[1:2], -math.inf, **like) if s_aux is None else s_aux.double()
        scale = self.head_size**-0.5 if softmax_scale is None else softmax_scale
        for request, tokens in enumerate(self.tokens):
            rows = slice(*self.offsets[request : request + 2])
            keys, values = tokens.double().repeat_interleave(self.group, 1).split(self.head_size, -1)
            inputs = {"q_descale": self.q[rows].double(), "k_descale": keys, "v_descale": values}
            for name, scales in descales.items():
                inputs[name] = inputs[name] * scales[request].repeat_interleave(self.group)[:, None]
            query, keys, values = (tensor.transpose(0, 1) for tensor in inputs.values())
            seen, diagonal = torch.ones(query.shape[1], len(tokens), **like), len(tokens) - query.shape[1]
            seen = seen.tril(diagonal) if causal or window_size[1] == 0 else seen
            seen = seen.triu(diagonal - window_size[0]) if window_size[0] >= 0 else seen
            plain = query @ keys.mT * scale
            scores = (softcap * (plain / softcap).tanh() if softcap else plain) + seen.log()
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, query.shape[1], 1)], -1)
            keys, values = (pad(tensor, (0, 0, 0, 1)) for tensor in (keys, values))
            attended = scaled_dot_product_attention(query, keys, values, scores - pad(plain, (0, 1)), scale=scale)
            output[rows], lse[:, rows] = attended.nan_to_num().transpose(0, 1), scores.logsumexp(-1)
        return output, lse

    def assert_attends(self, backend, **options):
        assert_same(self.attend(backend, **options), self.expected(**options))


def assert_same(results, expected):
    assert_rows_close(results[0], expected[0])
    assert results[1].dtype == torch.float32
    torch.testing.assert_close(results[1].double(), expected[1].double(), atol=1e-3, rtol=1e-5)


def refuses(message):
    return pytest.raises(ValueError, match=message)
