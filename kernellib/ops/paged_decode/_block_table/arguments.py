"""A call, as every back end receives it, and what makes it valid."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernellib.ops._checks import (
    FLOAT_TYPES,
    HALF_TYPES,
    TensorChecks,
    check_indices_below,
    check_last_stride,
    check_writable,
)
from kernellib.ops.paged_decode._cute.coverage import Call
from kernellib.ops.paged_decode._options import HEAD_SIZES
from kernellib.ops.paged_decode._page_table import MAX_TOKENS

FP8 = torch.float8_e4m3fn
MAX_QUERY_TOKENS = 8
# What each public function calls the keys, the values, the table, the lengths and the sinks.
NAMES = {
    "flash_attn_varlen_func": ("k", "v", "block_table", "seqused_k", "s_aux"),
    "flash_attn_with_kvcache": ("k_cache", "v_cache", "page_table", "cache_seqlens", "sinks"),
}


class TableOptions(NamedTuple):
    function: str
    query_tokens: int  # The most that a request has. Without offsets, each has that many.
    causal: bool
    window_left: int
    soft_cap: float
    scale: float
    may_split: bool


def output_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == FP8 else q.dtype


def check_table_call(call: Call, options: TableOptions) -> None:
    keys, values, table, lengths, sinks = NAMES[options.function]
    checks = TensorChecks()
    checks.require("q", call.q, "total_q nheads headdim", (*HALF_TYPES, FP8))
    checks.require(keys, call.keys, "pages page_size nheads_k headdim", list(dict.fromkeys([call.q.dtype, FP8])))
    checks.require(values, call.values, "pages page_size nheads_k headdim", [call.keys.dtype])
    (total, heads, head_size), (_, page_size, kv_heads, _) = call.q.shape, call.keys.shape
    if head_size not in HEAD_SIZES:
        raise ValueError(f"q has heads of {head_size}; expected 64, 128 or 256")
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"q has {heads} heads; expected a multiple of the {kv_heads} of {keys}")
    if not page_size:
        raise ValueError(f"{keys} has pages of 0 tokens; expected at least 1")
    if call.query_offsets is None:
        checks.sizes["batch"] = total // options.query_tokens
    checks.require(lengths, call.lengths, "batch", [torch.int32])
    checks.require(table, call.table, "batch max_pages", [torch.int32])
    if (capacity := call.table.shape[1] * page_size) > MAX_TOKENS:
        raise ValueError(f"{table} has room for {capacity:,} tokens a request; expected at most {MAX_TOKENS:,}")
    checks.sizes["batch+1"] = len(call.lengths) + 1
    checks.allow("cu_seqlens_q", call.query_offsets, "batch+1", [torch.int32])
    for name in ("q_descale", "k_descale", "v_descale"):
        checks.allow(name, getattr(call, name), "batch nheads_k", [torch.float32])
    checks.allow(sinks, call.sinks, "nheads", FLOAT_TYPES)
    checks.require("out", call.out, "total_q nheads headdim", [output_dtype(call.q)])
    check_writable("out", call.out)
    for name, tensor in [(keys, call.keys), (values, call.values), (table, call.table)]:
        check_last_stride(name, tensor)


def query_offsets(call: Call, options: TableOptions) -> list[int]:
    """This waits for the device."""
    if call.query_offsets is None:
        return list(range(0, len(call.q) + 1, options.query_tokens))
    return call.query_offsets.tolist()


def first_token(length: int, queries: int, window_left: int) -> int:
    """The first that any of a request's queries sees."""
    return 0 if window_left < 0 else max(length - queries - window_left, 0)


def check_table_contents(call: Call, options: TableOptions) -> None:
    _, _, table, lengths, _ = NAMES[options.function]
    page_size, offsets = call.keys.shape[1], query_offsets(call, options)
    in_use = torch.zeros_like(call.table, dtype=torch.bool)
    for request, (length, start, end) in enumerate(zip(call.lengths.tolist(), offsets, offsets[1:], strict=False)):
        if not 0 <= start <= end <= min(start + options.query_tokens, len(call.q)):
            raise ValueError(
                f"cu_seqlens_q gives request {request} the rows from {start} up to {end}; "
                f"expected at most max_seqlen_q = {options.query_tokens} of the {len(call.q)} rows of q"
            )
        if length > (capacity := call.table.shape[1] * page_size):
            raise ValueError(f"{lengths}[{request}] is {length}; expected at most the {capacity} that {table} holds")
        if length > 0 and end > start:
            first = first_token(length, end - start, options.window_left)
            in_use[request, first // page_size : -(-length // page_size)] = True
    check_indices_below(table, call.table.where(in_use, -1), len(call.keys), "pages")
