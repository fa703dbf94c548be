"""A run, as every back end receives it, and what makes it valid."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernellib.ops._checks import TensorChecks, check_indices_below, check_last_stride, check_writable

AXES = {"NHD": "pages page_size num_kv_heads head_dim", "HND": "pages num_kv_heads page_size head_dim"}


class Tensors(NamedTuple):
    q: Tensor
    keys: Tensor
    values: Tensor
    indices: Tensor
    spans: Tensor
    shares: Tensor
    segments: Tensor
    merges: Tensor
    partial: Tensor
    out: Tensor
    lse: Tensor | None


class Options(NamedTuple):
    layout: str
    heads: int
    kv_heads: int
    head_size: int
    page_size: int
    is_bf16: bool
    soft_cap: float
    scale: float
    value_scale: float
    may_split: bool


def check_call(call: Tensors, options: Options) -> None:
    dtypes = [torch.bfloat16 if options.is_bf16 else torch.float16]
    checks = TensorChecks()
    checks.require("float_workspace_buffer", call.partial, "slots heads row", [torch.float32])
    checks.sizes |= {
        "batch": len(call.spans),
        "num_qo_heads": options.heads,
        "num_kv_heads": options.kv_heads,
        "head_dim": options.head_size,
        "page_size": options.page_size,
    }
    if call.q.dtype not in dtypes:
        raise ValueError(f"q has dtype {call.q.dtype}; expected {dtypes[0]}, the q_data_type that was planned")
    checks.require("q", call.q, "batch num_qo_heads head_dim", dtypes)
    for part, cache in [("K", call.keys), ("V", call.values)]:
        checks.require(f"paged_kv_cache's {part}", cache, AXES[options.layout], dtypes)
        check_last_stride(f"paged_kv_cache's {part}", cache)
    checks.require("out", call.out, "batch num_qo_heads head_dim", dtypes)
    check_writable("out", call.out)
    if call.lse is not None:
        checks.require("lse", call.lse, "batch num_qo_heads", [torch.float32])
        check_writable("lse", call.lse)


def check_pages(call: Tensors, options: Options) -> None:
    """The pages on the device now. Under a CUDA graph the buffer is the caller's, who may have changed it."""
    in_use = torch.zeros_like(call.indices, dtype=torch.bool)
    for pages_at, _, length in call.spans.tolist():
        in_use[pages_at : pages_at - length // -options.page_size] = True
    check_indices_below("indices", call.indices.where(in_use, -1), len(call.keys), "pages")


def token_major(cache: Tensor, layout: str) -> Tensor:
    """A view of either layout as [pages, page_size, Hk, D]."""
    return cache if layout == "NHD" else cache.transpose(1, 2)
